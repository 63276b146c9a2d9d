"""The training step of a loss that needs the whole batch.

All of a step's batches, from every core and every round of accumulation, are joined into one, and
the objective runs once on that. Only the model's row-wise calls run on a core's own rows. With
accumulation they run twice, the second time for their gradients, so memory holds one round's.
"""

from typing import Any

import torch

from xlatrain.compiled.function import CompiledFunction
from xlatrain.compiled.state import PackedState
from xlatrain.errors import InputError
from xlatrain.training.step.batches import Batch, DeviceChunk, StepScalars
from xlatrain.training.step.programs import TracedStep
from xlatrain.training.step.standard_step import StandardStep
from xlatrain.training.step.train_step import HostInputs, StepResult
from xlatrain.training.step.whole_batch.forward import RAGGED, WholeBatchForward, join_rows
from xlatrain.trees import map_tensors

_EACH_CORE_ALONE = (
    "The loss needs the whole batch, and this step cannot be one program on all cores. So each "
    "core computes all of it, which is right but no faster than one core."
)


class WholeBatchStep(StandardStep):
    """`train_step`, with one round whose batch is the list of the step's batches."""

    def gradient_functions(self) -> tuple[CompiledFunction, CompiledFunction]:
        forward, reduction, worker = self.forward, self.reduction, self.worker
        shared = WholeBatchForward.on_each_core(forward, reduction, worker, self.recipe.accumulate)
        fused = self.compiled(shared.gradients)
        if worker.replicas == 1:
            return fused, fused
        fused.allows_collectives = True
        # A step that the host drives may run no collective, which another core might never join.
        return fused, self.compiled(WholeBatchForward.alone(forward, reduction).gradients)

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
        whole = inputs._replace(batches=[batches], signatures=inputs.signatures[:1])
        return super().run_from_host(state, whole)

    def count_flops(self, chunk: DeviceChunk) -> int:
        return super().count_flops(chunk) // len(chunk.batch_signatures)


def _interleave_cores(by_core: list[list[Batch]]) -> list[Batch]:
    """For each round, all cores' rows in the order of the sampler's global batch."""
    rows = by_core[0][0]["indices"].shape
    return join_rows(lambda copies: torch.stack(copies, 1).flatten(0, 1), by_core, rows)
