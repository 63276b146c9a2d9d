"""`xlatrain check`: a few steps on the device, each beside the same step in plain PyTorch."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from xlatrain.compiled.alarms import sound
from xlatrain.compiled.operations.fixed_randomness import FixedRandomness
from xlatrain.compiled.safety.snapshot import Snapshot
from xlatrain.compiled.state import NamedState, PackedState
from xlatrain.data.feed.feeding import Feed
from xlatrain.data.feed.table import take
from xlatrain.errors import InputError
from xlatrain.models.copying import copy_model
from xlatrain.optim.building import build_optimizer
from xlatrain.seeding import seeded
from xlatrain.training.batches import Batch, DeviceChunk, to_device
from xlatrain.training.forward import BatchResult, Forward
from xlatrain.training.metrics import weigh
from xlatrain.training.programs import StandardStep
from xlatrain.training.progress import too_few_examples
from xlatrain.training.setup import Setup, build
from xlatrain.training.step import SplitParts, train_step
from xlatrain.trees import Named
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job


def check(worker: Worker, job: Job) -> dict[str, Any]:
    """Compare some steps. Each starts from the device's weights, so rounding cannot pile up.

    All of the device's steps come first: the two sides may share a global or a closure.
    """
    if job.recipe.step:
        raise InputError("check compares a loss or an objective, and cannot yet take a `step`.")
    setup = build(worker, job, job.recipe.init_from)
    feed = setup.feed(setup.data.train)
    step = StandardStep(setup, feed.table)
    plain = _Plain(step)
    untouched = Snapshot(setup.forward.python_state), Snapshot(step.update.python_state)

    steps = list(_on_device(step, feed))
    for snapshot in untouched:
        snapshot.restore()
    rows = []
    for number, on_device in enumerate(steps):
        worker.tick()
        rows.append(plain.compare(number, *on_device))
    return {"replayed": not step.is_retraced, "rows": rows}


class _WatchedParts(SplitParts):
    """Keeps what the forward and backward pass gave."""

    result: BatchResult

    def forward_backward(self, state: PackedState, batch: int) -> tuple[PackedState, BatchResult]:
        changes, self.result = super().forward_backward(state, batch)
        return changes, self.result


def _on_device(step: StandardStep, feed: Feed) -> Iterator[tuple[Batch, BatchResult, Named]]:
    """Yield each step's batch, its result and the weights after it, on the host."""
    setup, backend = step.setup, step.setup.backend

    def without_chance(*arguments: Any) -> tuple[NamedState, BatchResult]:
        with FixedRandomness():
            return setup.forward.gradients(*arguments)

    fixed = setup.compiled("The training step", without_chance)
    parts = _WatchedParts(setup, fixed, step.optimizer, feed.table)
    state, table = setup.packing.upload(setup.initial_state), backend.download(feed.table)
    for number, (chunk, row) in enumerate(itertools.islice(_rows(setup, feed), setup.job.steps)):
        parts.inputs = inputs = step.host_inputs(chunk, row, number)
        # The verdict is the real step's, and the comparison then goes the same way.
        given = inputs.batches[0], feed.table, backend.upload(inputs.scalars.number)
        step.main.graph(
            inputs.signatures[0], state.only("weights", "buffers"), partial(tuple, given)
        )
        state, _ = train_step(parts, state)
        batch, result = backend.download((inputs.batches[0], parts.result))
        sound(result.alarms, setup.worker.notice)
        if table is not None:
            batch["examples"] = take(table, batch["indices"])
        yield batch, result, setup.packing.download(state.only("weights")).weights


def _rows(setup: Setup, feed: Feed) -> Iterator[tuple[DeviceChunk, int]]:
    for epoch in itertools.count():
        chunk, chunks = None, feed.epoch(epoch, 0, setup.job.steps)
        for chunk in to_device(chunks, feed, setup.placement, setup.worker.clock):
            yield from ((chunk, row) for row in range(chunk.steps))
        if chunk is None:
            raise too_few_examples("run out, with", setup.job.batch_size)


class _Plain:
    """The same step in plain PyTorch, on the CPU."""

    def __init__(self, step: StandardStep) -> None:
        setup = step.setup
        assert setup.timetable is not None
        examples = setup.timetable.examples
        self._forward = Forward(setup.recipe, setup.model, setup.data, examples, setup.worker)
        self._model = copy_model(setup.cpu_model)
        self._weights = dict(self._model.named_parameters())
        self._rowwise = {name for ours in step.update.optimizers for name in ours.rowwise}
        self._optimizers = [
            (ours, build_optimizer(ours.section, {n: self._weights[n] for n in ours.weights}))
            for ours in step.update.optimizers
        ]

    def compare(
        self, number: int, batch: Batch, result: BatchResult, after: Named
    ) -> dict[str, float]:
        assert result.sums and result.gradients
        total, normalizer = result.sums["loss"].tolist()
        loss, gradients = self._gradients(number, batch)
        before = {name: w.detach().clone() for name, w in self._weights.items()}
        self._step(number, {name: g / (normalizer or 1) for name, g in result.gradients.items()})
        # Rows that the device leaves alone on purpose would move here.
        names = [name for name in before if name not in self._rowwise]
        moves = [{n: new[n].detach() - before[n] for n in names} for new in (after, self._weights)]
        with torch.no_grad():
            for name, value in after.items():
                self._weights[name].copy_(value)
        return {
            "loss": total / (normalizer or 1),
            "plain_loss": loss,
            "gradient_gap": _gap(result.gradients, gradients),
            "update_gap": _gap(*moves),
        }

    def _gradients(self, number: int, batch: Batch) -> tuple[float, Named]:
        assert self._forward.objective is not None
        self._model.zero_grad()
        examples, indices = batch["examples"], batch["indices"]
        with seeded(number), FixedRandomness(on_host=True):
            for transform in self._forward.transforms:
                examples = transform(examples, True)
            step = torch.tensor(number)
            scores = self._forward.objective(self._model, examples, step=step, indices=indices)
            loss, sums = weigh(scores, len(indices))
            loss.backward()
        total, normalizer = sums["loss"].tolist()
        weights = self._weights.items()
        found = {n: w.grad.to_dense() * normalizer for n, w in weights if w.grad is not None}
        return total / (normalizer or 1), found

    def _step(self, number: int, gradients: Named) -> None:
        for ours, optimizer in self._optimizers:
            weights = {name: self._weights[name] for name in ours.weights}
            for name, weight in weights.items():
                weight.grad = gradients[name].clone() if name in gradients else None
            if ours.section.clip_norm is not None:
                nn.utils.clip_grad_norm_(weights.values(), ours.section.clip_norm)
            for setting, curve in ours.curves.items():
                setting.set(optimizer.param_groups, float(curve(np.array([number]))[0]))
            with seeded(number):
                optimizer.step()


def _gap(ours: Named, plain: Named) -> float:
    """The distance between the two, as a share of the larger one's length."""
    pairs = [(ours.get(n, torch.zeros(())), plain.get(n, torch.zeros(()))) for n in ours | plain]

    def length(tensors: Iterator[torch.Tensor]) -> float:
        return sum(float(t.double().square().sum()) for t in tensors) ** 0.5

    scale = max(length(a for a, _ in pairs), length(b for _, b in pairs), 1e-30)
    return length(a - b for a, b in pairs) / scale
