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
from xlatrain.training.build import Setup, build
from xlatrain.training.step.batches import Batch
from xlatrain.training.step.update import IdleOptimizer
from xlatrain.training.verify.calls import Difference, Follower, Record, Recorder
from xlatrain.training.verify.device import run_on_device
from xlatrain.training.verify.fixed_randomness import FixedRandomness
from xlatrain.training.verify.plain import PlainStep, run_users_code
from xlatrain.trees import Named, flatten, map_tensors
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job

# Every result is kept for the comparison, so a batch of more values is cut to so many examples.
_MOST_VALUES, _FEW_EXAMPLES = 100_000, 8


def check(worker: Worker, job: Job) -> dict[str, Any]:
    """All of the device's steps come first: the two sides may share a global or a closure."""
    setup = build(worker, job, job.recipe.init_from)
    assert setup.update is not None
    plain = PlainStep(setup)
    untouched = [
        Snapshot(part.python_state) for part in (setup.forward, setup.update, plain.forward)
    ]

    def start_again() -> None:
        worker.tick()
        for snapshot in untouched:
            snapshot.restore()

    steps, is_replayed = run_on_device(setup)
    start_again()
    rows = []
    for number, step in enumerate(steps):
        worker.tick()
        rows.append(plain.compare(number, step))

    widest = max(range(len(rows)), key=lambda number: rows[number].gradient_gap)
    number = next((i for i, row in enumerate(rows) if not row.agrees), widest)
    weights = steps[number - 1].weights_after if number else setup.initial_state.weights
    one_pass = _Pass(setup, weights, _cut(steps[number].batch), torch.tensor(number))
    with worker.long_phase("compiling"):
        start_again()
        record = one_pass.on_device()
        start_again()
        difference = one_pass.on_cpu(plain, record)
    return {
        "replayed": is_replayed,
        "rows": [row._asdict() | {"agrees": row.agrees} for row in rows],
        "difference": difference and f"{difference.call}\n{difference.how}",
    }


@dataclass
class _Pass:
    """One step's forward and backward passes, not replayed, and with no update."""

    setup: Setup
    weights: Named
    batch: Batch
    number: torch.Tensor

    def on_device(self) -> Record:
        setup, model = self.setup, self.setup.model.module
        recorder = Recorder(model)

        def recorded(state: NamedState, batch: Batch, number: torch.Tensor) -> Any:
            with setup.forward.training(state, batch), FixedRandomness(), recorder:
                run_users_code(setup.forward, model, self._optimizers(model), batch, number)
            results, gradients = recorder.record
            return state.only(), ([*results.values()], [*gradients.values()])

        state = setup.packing.upload(setup.initial_state._replace(weights=self.weights))
        run = setup.compiled("The training step", recorded, mode=False)
        _, found = run((), 0, state, *setup.backend.upload((self.batch, self.number)))
        results, gradients = setup.backend.download(found)
        return Record(
            dict(zip(recorder.record.results, results, strict=True)),
            dict(zip(recorder.record.gradients, gradients, strict=True)),
        )

    def on_cpu(self, plain: PlainStep, record: Record) -> Difference | None:
        model = in_fp32(self.setup.cpu_model)
        with torch.no_grad():
            for name, value in self.weights.items():
                model.get_parameter(name).copy_(value)
        follower = Follower(model, record)
        # With the device's flags, libraries take the path that they took there.
        with seeded(0), tracing_flags(), FixedRandomness(on_host=True), follower:
            run_users_code(plain.forward, model, self._optimizers(model), self.batch, self.number)
        return follower.difference

    def _optimizers(self, model: nn.Module) -> dict[Any, IdleOptimizer]:
        assert self.setup.update is not None
        return {ours.name: IdleOptimizer(ours, model) for ours in self.setup.update.optimizers}


def _cut(batch: Batch) -> Batch:
    tensors, size = flatten(batch)[1], len(batch["indices"])
    has_a_row_each = all(tensor.shape[:1] == (size,) for tensor in tensors)
    if has_a_row_each and sum(tensor.numel() for tensor in tensors) > _MOST_VALUES:
        return map_tensors(lambda tensor: tensor[:_FEW_EXAMPLES], batch)
    return batch
