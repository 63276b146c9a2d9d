"""Compiling the step for each shape of chunk, and running an execution of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from xlatrain.backends.protocols import Program
from xlatrain.compiled.capture.checks import Unsafe
from xlatrain.compiled.function import CompiledFunction
from xlatrain.compiled.state import NamedState, PackedState
from xlatrain.compiled.transforms.loops import LoopStyle, scan
from xlatrain.data.loading.chunks import Chunk, pad_rows
from xlatrain.data.loading.table import Table
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import Purpose, derive
from xlatrain.training.objectives.reductions import UNTRIED, Reduction
from xlatrain.training.step.batches import Batch, DeviceChunk, StepScalars
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.executions import loop_bounds
from xlatrain.training.step.forward import Forward
from xlatrain.training.step.train_step import (
    HostInputs,
    StepResult,
)
from xlatrain.training.step.update import Update
from xlatrain.trees import map_tensors
from xlatrain.worker.identity import Worker

# One step inside a trace: (state, its batches, its scalars, the table) -> (state, result).
TracedStep = Callable[[NamedState, Batch, StepScalars, Table | None], tuple[NamedState, StepResult]]

NOT_PRIMED = Unsafe(
    "its first step differs from the rest",
    "Start its state from values that do not depend on the first gradient, such as zeros.",
)
_CORES_DIFFER = (
    "The cores trace different steps, so each runs its own, one at a time, which is slower. Look "
    "for code in the step that depends on the core."
)
_HOSTS_DIFFER = (
    "The hosts trace different steps, and under spmd and fsdp they must run one program. Look for "
    "code in the step that depends on the host."
)
_SLOW_CONVOLUTIONS = (
    "On the CPU device, convolutions are several times slower inside the loops of "
    "steps_per_execution and accumulate."
)


@dataclass(frozen=True)
class Fused:
    """Many whole steps as one program."""

    program: Program
    style: LoopStyle

    def __call__(self, state: PackedState, *inputs: Any) -> tuple[PackedState, StepResult]:
        changes, result = self.program(state.changing(), state.only("frozen"), *inputs)
        return state.updated(changes), result


@dataclass(frozen=True)
class Execution:
    """The rows of a chunk that all cores have agreed to run next."""

    chunk: DeviceChunk
    rows: range
    first_step: int
    # None for one step that the host drives.
    fused: Fused | None

    @property
    def ends_epoch(self) -> bool:
        return self.chunk.ends_epoch and self.rows.stop == self.chunk.steps


@dataclass(eq=False)
class CompiledStep(ABC):
    """A run's step: fused wherever all cores can run one program, else driven by the host."""

    worker: Worker
    recipe: Recipe
    forward: Forward
    update: Update
    compiler: StepCompiler
    table: Table | None
    reduction: Reduction = UNTRIED
    # The function that runs the model.
    main: CompiledFunction = field(init=False)

    def __post_init__(self) -> None:
        self.backend, self.placement = self.worker.backend, self.forward.model.placement
        # A caller that drives the run gives each step its own.
        self.seed = self.recipe.seed
        # Once a schedule has changed: the first step of the chunk whose scalars follow it, or -1.
        self._rescheduled: int | None = None

    @property
    @abstractmethod
    def is_retraced(self) -> bool: ...

    @abstractmethod
    def trace(self, state: PackedState, chunk: DeviceChunk) -> TracedStep | None:
        """Capture the step for this chunk's batches; None if it cannot be replayed."""

    @abstractmethod
    def run_from_host(
        self, state: PackedState, inputs: HostInputs
    ) -> tuple[PackedState, StepResult]: ...

    def __call__(self, state: PackedState, execution: Execution) -> tuple[PackedState, StepResult]:
        chunk, rows, fused = execution.chunk, execution.rows, execution.fused
        with self.worker.clock.waiting_for("device" if fused else "host"):
            if fused is None:
                inputs = self.host_inputs(chunk, rows.start, execution.first_step)
                return self.run_from_host(state, inputs)
            if self._rescheduled not in (None, first := execution.first_step - rows.start):
                scalars = self._padded_scalars(first, chunk.steps, chunk.rows)
                chunk.scalars, self._rescheduled = self.backend.upload(scalars), first
            bounds = loop_bounds(self.backend, rows.start, rows.stop)
            return fused(state, chunk.parts[0], chunk.scalars, self.table, bounds)

    def scalars(self, first: int, count: int) -> StepScalars:
        """The seeds and scheduled values of `count` steps from step `first` on, on the host."""
        seed, replica = self.seed, self.worker.replica
        steps, rounds = range(first, first + count), range(self.recipe.accumulate)
        return StepScalars(
            torch.arange(first, first + count),
            torch.tensor(
                [[derive(seed, Purpose.STEP, s, replica, r) for r in rounds] for s in steps]
            ),
            torch.tensor([derive(seed, Purpose.STEP, step, -1) for step in steps]),
            torch.from_numpy(self.update.scheduled(np.arange(first, first + count))).float(),
        )

    def with_scalars(self, chunks: Iterator[Chunk], first: int) -> Iterator[Chunk]:
        """Add the seeds and learning rates to chunks that begin at step `first`."""
        for chunk in chunks:
            rows = len(chunk.parts[0]["indices"])
            yield replace(chunk, extras=self._padded_scalars(first, chunk.steps, rows))
            first += chunk.steps

    def reschedule(self) -> None:
        """Note that a schedule has changed. Chunks are sent ahead, so theirs are out of date."""
        self._rescheduled = -1

    def _padded_scalars(self, first: int, count: int, rows: int) -> StepScalars:
        return map_tensors(lambda column: pad_rows(column, rows), self.scalars(first, count))

    def host_inputs(self, chunk: DeviceChunk, row: int, step: int) -> HostInputs:
        scalars = map_tensors(lambda column: column[0], self.scalars(step, 1))
        scheduled = self.update.scheduled(np.array([step]))[0]
        return HostInputs(chunk.batches(row), chunk.batch_signatures, scalars, scheduled)

    def fused(self, state: PackedState, chunk: DeviceChunk, steps: int) -> Fused | None:
        """The program for `steps` steps of this chunk, if all cores have compiled the same one."""
        unrolled = self.compiler.executions.unrolls(steps, chunk.rows)
        agree = partial(self._agree_on_program, state, chunk, unrolled)
        return self.main.find_shared((chunk.signature, unrolled), agree)

    def _agree_on_program(
        self, state: PackedState, chunk: DeviceChunk, unrolled: bool
    ) -> Fused | None:
        worker, fused = self.worker, self._compile_with_shared_kernels(state, chunk, unrolled)
        with worker.long_phase("compiling"):
            fingerprints = set(worker.all_gather(fused and fused.program.fingerprint))
        if len(fingerprints) == 1:
            return fused
        if self.placement.mesh:
            raise InputError(_HOSTS_DIFFER)
        if None not in fingerprints:
            worker.notice(_CORES_DIFFER)
        return None

    def _compile_with_shared_kernels(
        self, state: PackedState, chunk: DeviceChunk, unrolled: bool
    ) -> Fused | None:
        """Compile, and do so again until all cores have given up the same kernels."""
        worker, build = self.worker, partial(self.compile, state, chunk, unrolled)
        while True:
            fused = self.main.or_without_kernels(build) if len(chunk.parts) == 1 else None
            with worker.long_phase("compiling"):
                if not self.forward.attention.agree(worker.all_gather):
                    return fused
            self.main.forget()

    def compile(self, state: PackedState, chunk: DeviceChunk, unrolled: bool) -> Fused | None:
        packing, one_step = self.compiler.packing, self.trace(state, chunk)
        if one_step is None:
            return None
        graph = self.main.graphs[chunk.batch_signatures[0]]
        style = self.compiler.executions.style(graph, unrolled)
        loops = self.recipe.accumulate > 1 or (chunk.rows > 1 and style is LoopStyle.WHILE)
        if loops and graph.is_slow_in_a_loop:
            self.worker.notice(_SLOW_CONVOLUTIONS)

        def steps(
            state: PackedState,
            frozen: PackedState,
            batches: Batch,
            scalars: StepScalars,
            table: Table | None,
            bounds: torch.Tensor,
        ) -> tuple[PackedState, StepResult]:
            def body(
                named: NamedState, row: tuple[Batch, StepScalars]
            ) -> tuple[NamedState, StepResult]:
                named, result = one_step(named.updated(packing.unpack(frozen)), *row, table)
                return named.changing(), result

            named, rows = packing.unpack(state), (batches, scalars)
            named, results = scan(self.backend, body, named, rows, bounds, style)
            return packing.pack(named), results

        examples = (
            state.changing(),
            state.only("frozen"),
            chunk.parts[0],
            chunk.scalars,
            self.table,
            loop_bounds(self.backend, 0, 1),
        )
        return Fused(self.compiler.program(steps, *examples, donate=True), style)

    def count_flops(self, chunk: DeviceChunk) -> int:
        """The FLOPs of one of the chunk's steps on one replica; 0 for a step that has no graph."""
        graphs = self.main.graphs
        return sum(graphs[s].count_flops() for s in chunk.batch_signatures if s in graphs)
