"""The training step: gradients, all-reduce and update, as one program wherever all cores can."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch.utils._pytree import tree_map

from xlatrain.backends.xla.collectives import optimizer_step
from xlatrain.backends.xla.loops import is_slow_in_a_loop
from xlatrain.backends.xla.program import Program
from xlatrain.backends.xla.transfer import download, upload
from xlatrain.compiled.safety.checks import Unsafe
from xlatrain.data.feed.chunks import Chunk, pad_rows
from xlatrain.errors import InputError
from xlatrain.training.extras import round_seed, shared_seed, step_extras
from xlatrain.training.fused import (
    FusedSteps,
    add,
    gradient_shapes,
    of_model,
    of_optimizer,
    reduce_dtype_of,
    to_reduce,
)
from xlatrain.training.layout import State
from xlatrain.training.replica import Replica
from xlatrain.training.stage import Stage
from xlatrain.training.update import Update
from xlatrain.training.windows import DeviceChunk, window
from xlatrain.trees import Named, Signature, Tree, map_tensors, signature_of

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
_NOT_PRIMED = Unsafe(
    "its first step differs from the rest",
    "Start its state from values that do not depend on the first gradient, such as zeros.",
)


class Step:
    def __init__(self, replica: Replica, update: Update, table: Tree) -> None:
        self._recipe, self._worker, self._layout = replica.recipe, replica.worker, replica.layout
        self._update, self._table = update, table
        self._reduce_dtype = reduce_dtype_of(self._recipe)
        self._trainable = {n: w for n, w in replica.host.named_parameters() if w.requires_grad}
        self.gradients = replica.stage("The training step", replica.forward.gradients, leads=True)
        self.update = Stage(
            "The optimizer",
            update,
            update.python_state,
            self._layout,
            self._worker,
            self._recipe.capture,
        )
        if not update.is_primed and not self.update.is_retraced:
            self.update.give_up(_NOT_PRIMED)
        self._fused: dict[tuple[Signature, bool], Program | None] = {}
        self._helpers: dict[tuple[str, Signature], Program] = {}

    @property
    def is_retraced(self) -> bool:
        return self.gradients.is_retraced or self.update.is_retraced

    def with_extras(self, chunk: Chunk, first: int) -> Chunk:
        steps = np.arange(first, first + chunk.steps)
        extras = step_extras(self._recipe, self._update, steps, self._worker.replica)
        rows = len(chunk.parts[0]["indices"])
        return replace(chunk, extras=map_tensors(lambda column: pad_rows(column, rows), extras))

    def fused(self, state: State, chunk: DeviceChunk, steps: int) -> Program | None:
        """The program for `steps` steps of this chunk. All cores call this, with one form."""
        unroll = self._recipe.unroll and steps == chunk.rows
        key = chunk.form, unroll
        if self._worker.hardware.rehearsal:
            return None
        if key not in self._fused:
            program = self._compile(state, chunk, unroll) if len(chunk.parts) == 1 else None
            with self._worker.long_phase("compiling"):
                keys = self._worker.exchange(program and program.graph.fingerprint)
            self._fused[key] = program if len(set(keys)) == 1 else None
            if self._worker.hardware.is_spmd and len(set(keys)) > 1:
                raise InputError(_HOSTS_DIFFER)
            if None not in keys and len(set(keys)) > 1:
                self._worker.notice(_CORES_DIFFER)
        return self._fused[key]

    def replay(
        self, program: Program, state: State, chunk: DeviceChunk, start: int, stop: int
    ) -> tuple[State, Tree]:
        return program(state, chunk.parts[0], chunk.extras, self._table, window(start, stop))

    def runs_singly(self, chunk: DeviceChunk) -> bool:
        """Whether a captured chunk's steps are taken one at a time, with no loop."""
        if self._recipe.steps_per_execution == 1:
            return True
        is_ours_to_choose = self._recipe.steps_per_execution == "auto" and not self._recipe.unroll
        return is_ours_to_choose and is_slow_in_a_loop(self.gradients.graphs[chunk.batch_forms[0]])

    def _compile(self, state: State, chunk: DeviceChunk, unroll: bool) -> Program | None:
        def first_batch() -> Tree:
            return chunk.batches(0)[0], self._table, upload(torch.tensor(0))

        gradients = self.gradients.graph(chunk.batch_forms[0], of_model(state), first_batch)
        if gradients is None:
            return None
        used = list(gradient_shapes(gradients))
        update = self.update.graph(tuple(used), of_optimizer(state), lambda: self._trial(used))
        if update is None:
            return None

        one_row = self.runs_singly(chunk)
        loops = self._recipe.accumulate > 1 or (chunk.rows > 1 and not (unroll or one_row))
        if loops and is_slow_in_a_loop(gradients):
            self._worker.notice(_SLOW_CONVOLUTIONS)
        steps = FusedSteps(gradients, update, self._layout, self._reduce_dtype, unroll, one_row)
        arguments = (state, chunk.parts[0], chunk.extras, self._table, window(0, 1))
        with self._worker.long_phase("compiling"):
            return Program(steps, *arguments, donate=True)

    def in_stages(
        self, state: State, chunk: DeviceChunk, row: int, step: int
    ) -> tuple[State, Tree]:
        """One step, for cores whose graphs may differ. Only a fixed program runs the all-reduce."""
        total: Tree = None
        bad_indices: list[Tree] = []
        counter = upload(torch.tensor(step))
        for i, (form, batch) in enumerate(zip(chunk.batch_forms, chunk.batches(row), strict=True)):
            seed = round_seed(self._recipe, step, self._worker.replica, i)
            changed, result = self.gradients(
                form, seed, of_model(state), batch, self._table, counter
            )
            state = state | changed
            bad_indices.append(result.pop("bad_indices"))
            total = result if total is None else self._helper(_add_results, total, result)

        # A parameter that any core used gets the others' zeros; one that none used is left alone.
        mine = list(total["gradients"]), list(total["sums"])
        everyones = self._worker.exchange(mine)
        named = {name for names, _ in everyones for name in names}
        used = [name for name in self._trainable if name in named]
        metrics = list({name: None for _, names in everyones for name in names})
        complete = {
            "gradients": self._filled(total["gradients"], {n: self._trainable[n] for n in used}),
            "sums": self._filled(total["sums"], dict.fromkeys(metrics, torch.zeros(2))),
        }
        mean = self._helper(self._reduce, complete, together=True)
        if self._worker.hardware.rehearsal:
            mean = upload(
                tree_map(lambda *t: sum(t) / len(t), *self._worker.exchange(download(mean)))
            )

        scheduled = self._update.scheduled(np.array([step]))[0]
        arguments = mean["gradients"], mean["weight"], upload(torch.from_numpy(scheduled).float())
        seed = shared_seed(self._recipe, step)
        changed, _ = self.update(
            tuple(used), seed, of_optimizer(state), *arguments, on_host=scheduled
        )
        return state | changed, {"sums": mean["sums"], "bad_indices": bad_indices}

    def _reduce(self, total: Tree) -> Tree:
        mean = optimizer_step(to_reduce(**total, dtype=self._reduce_dtype), lambda mean: mean)
        return mean | {"weight": mean["sums"]["loss"][1]}

    def _helper(
        self, function: Callable[..., Tree], *arguments: Tree, together: bool = False
    ) -> Tree:
        key = function.__name__, signature_of(arguments)
        if key not in self._helpers:
            with self._worker.long_phase("compiling"):
                self._helpers[key] = Program(function, *arguments)
                if together:
                    self._worker.exchange(None)
        return self._helpers[key](*arguments)

    def _trial(self, used: list[str]) -> Tree:
        """Arguments on which to try the update out."""
        ones = {n: torch.ones_like(self._trainable[n], dtype=self._reduce_dtype) for n in used}
        scheduled = torch.from_numpy(self._update.scheduled(np.array([0]))[0]).float()
        return self._layout.placement.upload(ones), *upload((torch.tensor(1.0), scheduled))

    def _filled(self, found: Named, wanted: Named) -> Named:
        zeros = {name: torch.zeros_like(t) for name, t in wanted.items() if name not in found}
        zeros = self._layout.placement.upload(zeros)
        return {name: found[name] if name in found else zeros[name] for name in wanted}


def _add_results(first: Tree, second: Tree) -> Tree:
    return {kind: add(first[kind], second[kind]) for kind in first}
