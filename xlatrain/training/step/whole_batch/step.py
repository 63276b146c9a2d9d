"""The training step of a loss that needs the whole batch.

All of a step's batches, from every core and every round of accumulation, are joined into one, and
the objective runs once on that. Only the model's row-wise calls run on a core's own rows. With
accumulation they run twice, the second time for their gradients, so memory holds one round's.
"""

from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from xlatrain.compiled.state import PackedState
from xlatrain.errors import InputError
from xlatrain.training.step.batches import Batch, DeviceChunk, StepScalars
from xlatrain.training.step.programs import TracedStep
from xlatrain.training.step.standard_step import StandardStep
from xlatrain.training.step.train_step import HostInputs, StepResult, train_step
from xlatrain.training.step.whole_batch.forward import RAGGED, WholeBatchForward
from xlatrain.trees import map_tensors

_EACH_CORE_ALONE = (
    "The loss needs the whole batch, and this step cannot be one program on all cores. So each "
    "core computes all of it, which is right but no faster than one core."
)


class WholeBatchStep(StandardStep):
    """`train_step`, with one round whose batch is the list of the step's batches."""

    def __post_init__(self) -> None:
        super().__post_init__()
        forward, reduction, replicas = self.forward, self.reduction, self.worker.replicas
        compiled = partial(self.compiler.function, "The training step", taints=forward.python_state)
        shared = WholeBatchForward.on_each_core(
            forward, reduction, self.worker, self.recipe.accumulate
        )
        self.main = compiled(shared.gradients)
        self.main.allows_collectives = replicas > 1
        # A step that the host drives may run no collective, which another core might never join.
        alone = WholeBatchForward.alone(forward, reduction)
        driven = compiled(alone.gradients) if replicas > 1 else self.main
        self._split = self.split_parts(driven)

    def first_batch(self, chunk: DeviceChunk) -> Any:
        return chunk.batches(0)

    def trace(self, state: PackedState, chunk: DeviceChunk) -> TracedStep | None:
        if (one_step := super().trace(state, chunk)) is None:
            return None

        def in_one_round(named: Any, batches: Batch, scalars: StepScalars, table: Any) -> Any:
            rounds = range(self.recipe.accumulate)
            listed: Any = [map_tensors(lambda c, i=i: c[i : i + 1], batches) for i in rounds]  # type: ignore[misc]
            return one_step(named, listed, scalars._replace(seeds=scalars.seeds[:1]), table)

        return in_one_round

    def run_from_host(
        self, state: PackedState, inputs: HostInputs
    ) -> tuple[PackedState, StepResult]:
        worker, backend = self.worker, self.backend
        if len({s for theirs in worker.all_gather(inputs.signatures) for s in theirs}) > 1:
            raise InputError(RAGGED)
        batches: Any = inputs.batches
        if worker.replicas > 1:
            worker.notice(_EACH_CORE_ALONE)
            batches = backend.upload(
                _interleave_cores(worker.all_gather(backend.download(batches)))
            )
        self._split.inputs = inputs._replace(batches=[batches], signatures=inputs.signatures[:1])
        return train_step(self._split, state)

    def count_flops(self, chunk: DeviceChunk) -> int:
        return super().count_flops(chunk) // len(chunk.batch_signatures)


def _interleave_cores(by_core: list[list[Batch]]) -> list[Batch]:
    """For each round, all cores' rows in the order of the sampler's global batch."""

    def interleaved(*copies: Any) -> Any:
        if isinstance(copies[0], torch.Tensor) and copies[0].shape[:1] != rows:
            raise InputError(RAGGED)
        return torch.stack(copies, 1).flatten(0, 1) if torch.is_tensor(copies[0]) else copies[0]

    rows = by_core[0][0]["indices"].shape
    return tree_map(interleaved, *by_core)
