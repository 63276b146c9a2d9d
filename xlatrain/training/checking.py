"""`xlatrain check`: a few steps on the device, each beside the same step in plain PyTorch."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from xlatrain.backends.xla.transfer import download, upload
from xlatrain.compiled.operations.fixed_randomness import FixedRandomness
from xlatrain.compiled.safety.snapshot import Snapshot
from xlatrain.data.feed.table import take
from xlatrain.models.building import copy_model
from xlatrain.optim.building import build_optimizer
from xlatrain.seeding import seeded
from xlatrain.training.forward import Forward
from xlatrain.training.fused import of_model, of_optimizer
from xlatrain.training.layout import Groups, Layout
from xlatrain.training.progress import Timetable, too_few_examples
from xlatrain.training.replica import Replica
from xlatrain.training.scores import refuse_bad_indices, weigh
from xlatrain.training.step import Step
from xlatrain.training.update import Update, initial_groups
from xlatrain.training.windows import to_device
from xlatrain.trees import Named, Signature, Tree
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job


def check(worker: Worker, job: Job) -> dict[str, Any]:
    """Each step starts from the device's weights on both sides, so rounding cannot pile up.

    All of the device's steps come first: the two sides may share a global or a closure.
    """
    replica = Replica(worker, job, job.recipe.init_from)
    timetable = Timetable(job.recipe, replica.examples, job.batch_size)
    update = Update(job.recipe, replica.host, replica.model, timetable)
    plain = _Plain(replica, update)
    untouched = Snapshot(replica.forward.python_state), Snapshot(update.python_state)

    step, steps = _on_device(replica, update, job)
    for snapshot in untouched:
        snapshot.restore()
    rows = []
    for number, on_device in enumerate(steps):
        worker.tick()
        rows.append(plain.compare(number, **on_device))
    return {"replayed": not step.is_retraced, "rows": rows}


def _on_device(replica: Replica, update: Update, job: Job) -> tuple[Step, list[dict[str, Any]]]:
    groups = initial_groups(replica.host, update)
    replica.layout = layout = Layout(groups, replica.placement)
    state = layout.upload(groups)
    feed = replica.feed(replica.data.train)
    step = Step(replica, update, feed.table)
    table = download(feed.table)

    def without_chance(*arguments: Tree) -> tuple[Groups, Tree]:
        with FixedRandomness():
            return replica.forward.gradients(*arguments)

    def batches() -> Iterator[tuple[Signature, Tree]]:
        for epoch in itertools.count():
            chunk = None
            chunks = feed.epoch(epoch, 0, job.steps)
            for chunk in to_device(chunks, feed, replica.placement, replica.worker):
                for row in range(chunk.steps):
                    yield from zip(chunk.batch_forms, chunk.batches(row), strict=True)
            if chunk is None:
                raise too_few_examples("run out, with", job.batch_size)

    fixed = replica.stage("The training step", without_chance)
    seen = []
    for number, (form, batch) in enumerate(itertools.islice(batches(), job.steps)):
        given = batch, feed.table, upload(torch.tensor(number))
        # The verdict is the real step's, and the comparison then goes the same way.
        step.gradients.graph(form, of_model(state), partial(tuple, given))
        changed, result = fixed(form, number, of_model(state), *given)
        gradients, scheduled = result["gradients"], update.scheduled(np.array([number]))[0]
        arguments = (
            gradients,
            *upload((download(result["sums"])["loss"][1], torch.tensor(scheduled).float())),
        )
        updated, _ = step.update(
            tuple(gradients), number, of_optimizer(state), *arguments, on_host=scheduled
        )
        state = state | changed | updated
        batch, result = download((batch, result))
        refuse_bad_indices(result["bad_indices"])
        if table is not None:
            batch["examples"] = take(table, batch["indices"])
        after = layout.download({"weights": state["weights"]})["weights"]
        seen.append({"batch": batch, "result": result, "after": after})
    return step, seen


class _Plain:
    def __init__(self, replica: Replica, update: Update) -> None:
        recipe = replica.recipe
        self._forward = Forward(recipe, replica.model, replica.data, replica.examples)
        self._model, self._update = copy_model(replica.host).train(), update
        self._weights = dict(self._model.named_parameters())
        self._optimizer = build_optimizer(recipe.optimizer, {**self._weights})
        self._clip_norm = recipe.optimizer.clip_norm

    def compare(self, number: int, batch: Tree, result: Tree, after: Named) -> dict[str, float]:
        total, weight = result["sums"]["loss"].tolist()
        loss, gradients = self._gradients(number, batch)
        before = {name: w.detach().clone() for name, w in self._weights.items()}
        self._step(number, {name: g / (weight or 1) for name, g in result["gradients"].items()})
        # Rows that the device leaves alone on purpose would move here.
        names = [name for name in before if name not in self._update.rowwise]
        moves = [{n: new[n].detach() - before[n] for n in names} for new in (after, self._weights)]
        with torch.no_grad():
            for name, value in after.items():
                self._weights[name].copy_(value)
        return {
            "loss": total / (weight or 1),
            "plain_loss": loss,
            "gradient_gap": _gap(result["gradients"], gradients),
            "update_gap": _gap(*moves),
        }

    def _gradients(self, number: int, batch: Tree) -> tuple[float, Named]:
        self._model.zero_grad()
        examples, indices = batch["examples"], batch["indices"]
        with seeded(number), FixedRandomness(on_host=True):
            for transform in self._forward.transforms:
                examples = transform(examples, True)
            step = torch.tensor(number)
            scores = self._forward.objective(self._model, examples, step=step, indices=indices)
            loss, sums = weigh(scores, len(indices))
            loss.backward()
        total, weight = sums["loss"].tolist()
        weights = self._weights.items()
        found = {n: w.grad.to_dense() * weight for n, w in weights if w.grad is not None}
        return total / (weight or 1), found

    def _step(self, number: int, gradients: Named) -> None:
        for name, weight in self._weights.items():
            weight.grad = gradients[name].clone() if name in gradients else None
        if self._clip_norm is not None:
            nn.utils.clip_grad_norm_(self._weights.values(), self._clip_norm)
        for setting, curve in self._update.curves.items():
            setting.set(self._optimizer.param_groups, float(curve(np.array([number]))[0]))
        with seeded(number):
            self._optimizer.step()


def _gap(ours: Named, plain: Named) -> float:
    """The distance between the two, as a share of the larger one's length."""
    pairs = [(ours.get(n, torch.zeros(())), plain.get(n, torch.zeros(()))) for n in ours | plain]

    def length(tensors: Iterator[torch.Tensor]) -> float:
        return sum(float(t.double().square().sum()) for t in tensors) ** 0.5

    scale = max(length(a for a, _ in pairs), length(b for _, b in pairs), 1e-30)
    return length(a - b for a, b in pairs) / scale
