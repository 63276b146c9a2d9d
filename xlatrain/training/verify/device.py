"""Runs the run's own step on the device with fixed randomness, and records its gradients."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from xlatrain.compiled.asserts import Asserts, raise_if_failed
from xlatrain.compiled.function import CompiledFunction
from xlatrain.compiled.state import NamedState, PackedState
from xlatrain.compiled.transforms.placement import Placement
from xlatrain.data.loading.base import BatchSource
from xlatrain.data.loading.table import take
from xlatrain.training.progress import too_few_examples
from xlatrain.training.step.batches import DeviceChunk, to_device
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import BatchResult, Forward
from xlatrain.training.step.own_step import OwnStep, StepOptimizer
from xlatrain.training.step.standard_step import StandardStep
from xlatrain.training.step.train_step import HostInputs, SplitParts, train_step
from xlatrain.training.step.update import Update
from xlatrain.training.verify.fixed_randomness import FixedRandomness
from xlatrain.training.verify.plain import DeviceStep
from xlatrain.trees import Named
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job

# On the host: the loss's total and normalizer, each optimizer step's gradients, and the asserts.
_Seen = tuple[torch.Tensor, list[Named], Asserts]


def run_on_device(
    worker: Worker,
    job: Job,
    forward: Forward,
    update: Update,
    compiler: StepCompiler,
    feed: BatchSource,
    initial: NamedState,
) -> tuple[list[DeviceStep], bool]:
    """Take the job's steps. Also says whether a run would replay them."""
    backend, packing = worker.backend, compiler.packing
    watched = _WatchedOwnStep if job.recipe.step else _WatchedStep
    step = watched(worker, job.recipe, forward, update, compiler, feed.table)
    state, table = packing.upload(initial), backend.download(feed.table)
    steps, rows = [], _rows(worker, job, feed, packing.placement)
    for number, (chunk, row) in enumerate(itertools.islice(rows, job.steps)):
        inputs = step.host_inputs(chunk, row, number)
        state, (sums, gradients, asserts) = step.watch(state, inputs)
        raise_if_failed(asserts)
        batch = backend.download(inputs.batches[0])
        if table is not None:
            batch["examples"] = take(table, batch["indices"])
        total, normalizer = sums.tolist()
        weights = packing.download(state.only("weights")).weights
        steps.append(DeviceStep(batch, total / (normalizer or 1), gradients, weights))
    return steps, not step.is_retraced


def _rows(
    worker: Worker, job: Job, feed: BatchSource, placement: Placement
) -> Iterator[tuple[DeviceChunk, int]]:
    for epoch in itertools.count():
        chunk, chunks = None, feed.epoch(epoch, 0, job.steps)
        for chunk in to_device(chunks, feed, placement, worker.clock):
            yield from ((chunk, row) for row in range(chunk.steps))
        if chunk is None:
            raise too_few_examples("run out, with", job.batch_size)


class _WatchedParts(SplitParts):
    """Keeps what the forward and backward pass gave."""

    result: BatchResult

    def forward_backward(self, state: PackedState, batch: int) -> tuple[PackedState, BatchResult]:
        changes, self.result = super().forward_backward(state, batch)
        return changes, self.result


class _WatchedStep(StandardStep):
    def __post_init__(self) -> None:
        super().__post_init__()
        fixed = self.compiler.function("The training step", self._with_fixed_randomness)
        model, dtype = self.forward.model, self.recipe.reduce_dtype
        self._parts = _WatchedParts(self.worker, model, dtype, fixed, self.optimizer, self.table)

    def watch(self, state: PackedState, inputs: HostInputs) -> tuple[PackedState, _Seen]:
        backend = self.backend
        # The verdict is the real step's, and the comparison then goes the same way.
        given = inputs.batches[0], self.table, backend.upload(inputs.scalars.number)
        self.main.graph(inputs.signatures[0], state.of_model(), partial(tuple, given))
        self._parts.inputs = inputs
        state, _ = train_step(self._parts, state)
        result = backend.download(self._parts.result)
        assert result.sums and result.gradients
        sums = result.sums["loss"]
        gradients = {name: g / (float(sums[1]) or 1) for name, g in result.gradients.items()}
        return state, (sums, [gradients] * len(self.update.optimizers), result.asserts)

    def _with_fixed_randomness(self, *arguments: Any) -> tuple[NamedState, BatchResult]:
        with FixedRandomness():
            return self.forward.gradients(*arguments)


class _WatchedOptimizer(StepOptimizer):
    """Adds the gradients of each `step()` to `seen`."""

    def __init__(self, seen: list[Named], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seen = seen

    def step(self) -> None:
        weights = self._optimizer.weights.items()
        self._seen.append({name: w.grad.clone() for name, w in weights if w.grad is not None})
        super().step()


class _WatchedOwnStep(OwnStep):
    _fixed: CompiledFunction | None = None

    def watch(self, state: PackedState, inputs: HostInputs) -> tuple[PackedState, _Seen]:
        signature, arguments = inputs.signatures[0], self._arguments(inputs)
        self.main.graph(signature, state, lambda: arguments)
        if self._fixed is None:
            mode = False if self.is_retraced else "auto"
            self._fixed = self.compiler.function("The step", self._watched, self.reaches, mode=mode)
            self._fixed.allows_collectives = True
        changes, seen = self._fixed(signature, 0, state, *arguments, on_host=inputs.scheduled)
        return state.updated(changes), self.backend.download(seen)

    def _watched(self, *arguments: Any, **options: Any) -> tuple[NamedState, _Seen]:
        seen: list[Named] = []
        options["wrap"] = partial(_WatchedOptimizer, seen)
        with FixedRandomness():
            changes, result = self._whole_step(*arguments, **options)
        return changes, (result.sums["loss"], seen, result.asserts[0])
