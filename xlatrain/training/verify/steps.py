"""Comparing whole steps, and then one of them operation by operation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from xlatrain.compiled.capture.snapshot import Snapshot
from xlatrain.compiled.ops.flags import tracing_flags
from xlatrain.compiled.state import NamedState
from xlatrain.models.frozen import in_fp32
from xlatrain.seeding import seeded
from xlatrain.training.build import build
from xlatrain.training.feeds import Feeds
from xlatrain.training.step.batches import Batch
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.training.step.update import IdleOptimizer, Update
from xlatrain.training.verify.calls import Difference, Follower, Record, Recorder
from xlatrain.training.verify.device import run_on_device
from xlatrain.training.verify.fixed_randomness import FixedRandomness
from xlatrain.training.verify.plain import PlainStep, run_users_code
from xlatrain.trees import flatten, map_tensors
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job

# Every result is kept for the comparison, so a batch of more values is cut to so many examples.
_MOST_VALUES, _FEW_EXAMPLES = 100_000, 8


def check(worker: Worker, job: Job) -> dict[str, Any]:
    """All of the device's steps come first: the two sides may share a global or a closure."""
    job, inputs, forward, update, compiler = build(worker, job, job.recipe.init_from)
    assert update is not None
    data, initial = inputs.data, inputs.initial_state(update)
    plain_forward = Forward(job.recipe, forward.model, data, inputs.train_examples, worker)
    plain = PlainStep(plain_forward, update, initial.weights)
    untouched = [Snapshot(part.python_state) for part in (forward, update, plain_forward)]

    def start_again() -> None:
        worker.tick()
        for snapshot in untouched:
            snapshot.restore()

    feed = Feeds(worker, job, data, forward.model.placement.mesh).of(data.train)
    steps, is_replayed = run_on_device(worker, job, forward, update, compiler, feed, initial)
    start_again()
    rows = []
    for number, step in enumerate(steps):
        worker.tick()
        rows.append(plain.compare(number, step))

    widest = max(range(len(rows)), key=lambda number: rows[number].gradient_gap)
    number = next((i for i, row in enumerate(rows) if not row.agrees), widest)
    weights = steps[number - 1].weights_after if number else initial.weights
    state = initial._replace(weights=weights)
    one_pass = _Pass(update, state, _cut(steps[number].batch), torch.tensor(number))
    with worker.long_phase("compiling"):
        start_again()
        record = one_pass.on_device(forward, compiler)
        start_again()
        difference = one_pass.on_cpu(plain_forward, record)
    return {
        "replayed": is_replayed,
        "rows": [row._asdict() | {"agrees": row.agrees} for row in rows],
        "difference": difference and f"{difference.call}\n{difference.how}",
    }


@dataclass
class _Pass:
    """One step's forward and backward passes, not replayed, and with no update."""

    update: Update
    state: NamedState
    batch: Batch
    number: torch.Tensor

    def on_device(self, forward: Forward, compiler: StepCompiler) -> Record:
        model, backend = forward.model.module, forward.model.placement.backend
        recorder = Recorder(model)

        def recorded(state: NamedState, batch: Batch, number: torch.Tensor) -> Any:
            with forward.training(state, batch), FixedRandomness(), recorder:
                run_users_code(forward, model, self._optimizers(model), batch, number)
            results, gradients = recorder.record
            return state.only(), ([*results.values()], [*gradients.values()])

        state = compiler.packing.upload(self.state)
        run = compiler.function("The training step", recorded, mode=False)
        _, found = run((), 0, state, *backend.upload((self.batch, self.number)))
        results, gradients = backend.download(found)
        return Record(
            dict(zip(recorder.record.results, results, strict=True)),
            dict(zip(recorder.record.gradients, gradients, strict=True)),
        )

    def on_cpu(self, forward: Forward, record: Record) -> Difference | None:
        model = in_fp32(forward.model.cpu_model)
        with torch.no_grad():
            for name, value in self.state.weights.items():
                model.get_parameter(name).copy_(value)
        follower = Follower(model, record)
        # With the device's flags, libraries take the path that they took there.
        with seeded(0), tracing_flags(), FixedRandomness(on_host=True), follower:
            run_users_code(forward, model, self._optimizers(model), self.batch, self.number)
        return follower.difference

    def _optimizers(self, model: nn.Module) -> dict[Any, IdleOptimizer]:
        return {ours.name: IdleOptimizer(ours, model) for ours in self.update.optimizers}


def _cut(batch: Batch) -> Batch:
    tensors, size = flatten(batch)[1], len(batch["indices"])
    has_a_row_each = all(tensor.shape[:1] == (size,) for tensor in tensors)
    if has_a_row_each and sum(tensor.numel() for tensor in tensors) > _MOST_VALUES:
        return map_tensors(lambda tensor: tensor[:_FEW_EXAMPLES], batch)
    return batch
