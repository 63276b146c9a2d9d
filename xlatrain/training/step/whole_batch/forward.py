"""The model's half of a step, for a loss that needs the whole batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map

from xlatrain.compiled.state import NamedState
from xlatrain.data.loading.table import Table
from xlatrain.errors import InputError
from xlatrain.training.objectives.reductions import Reduction
from xlatrain.training.step.batches import Batch
from xlatrain.training.step.forward import BatchResult, Forward
from xlatrain.training.step.whole_batch.cores import Cores, Rounds
from xlatrain.training.step.whole_batch.slicing import SlicedCalls, named_modules
from xlatrain.trees import Tensors, Tree
from xlatrain.worker.identity import Worker

RAGGED = (
    "The loss does not add up over batches, so a step's batches are joined into one. For that they "
    "must have one shape, and each of their tensors a row for each example. Pad them to a fixed "
    "length. Or, to take the mean of the batches' own losses, set whole_batch_loss: false."
)


def join_rows(join: Callable[[Tensors], torch.Tensor], trees: list[Tree], rows: torch.Size) -> Tree:
    """Join the trees' tensors leaf by leaf. Each must have `rows`, one for each example."""

    def one(*leaves: Any) -> Any:
        if not isinstance(leaves[0], torch.Tensor):
            return leaves[0]
        if any(leaf.shape[:1] != rows for leaf in leaves):
            raise InputError(RAGGED)
        return join(list(leaves))

    return tree_map(one, *trees)


@dataclass(frozen=True)
class WholeBatchForward:
    """`Forward`'s functions, with the model's row-wise calls run in the slices of `slicer`."""

    forward: Forward
    slicer: Rounds
    reduction: Reduction
    # The objective or the step that was tried.
    users_code: Any

    @classmethod
    def on_each_core(
        cls, forward: Forward, reduction: Reduction, worker: Worker, rounds: int
    ) -> Self:
        slicer = Rounds(rounds)
        if worker.replicas > 1:
            slicer = Cores(rounds, worker.backend, worker.replica, worker.replicas)
        function = forward.own_step or forward.objective
        return cls(forward, slicer, reduction, function and function.users_code)

    @classmethod
    def alone(cls, forward: Forward, reduction: Reduction) -> Self:
        """For a core that does the work of all, with no collective."""
        batches, objective = forward.batches_in_step, forward.objective
        return cls(forward, Rounds(batches), reduction, objective and objective.users_code)

    def gradients(
        self, state: NamedState, batches: list[Batch], table: Table | None, step: torch.Tensor
    ) -> tuple[NamedState, BatchResult]:
        forward = self.forward
        with forward.training(state, batches[0]) as asserts, self.joined(batches, table) as whole:
            examples, indices = whole
            changes, result = forward.differentiate(
                state, examples, indices, step, asserts, self.reduction
            )
        return changes, result._replace(sums=self.for_one_batch(result.sums or {}))

    def scores(self, *arguments: Any, **options: Any) -> tuple[NamedState, BatchResult]:
        with self._calls().active():
            return self.forward.scores(*arguments, **options)

    @contextmanager
    def joined(self, batches: list[Batch], table: Table | None) -> Iterator[tuple[Any, Any]]:
        """Yield the examples and the indices of the whole batch, given this core's batches."""
        forward, calls, rows = self.forward, self._calls(), batches[0]["indices"].shape
        parts = [(forward.examples(batch, table), batch["indices"]) for batch in batches]
        whole = join_rows(lambda tensors: self.slicer.gather(torch.cat(tensors)), parts, rows)
        twice = list(calls.modules.values()) if self.slicer.rounds > 1 else []
        together = self.slicer.synchronized(
            self.forward.model.weights.values(), lambda: calls.is_in_a_slice
        )
        with forward.recomputing(twice), calls.active(), together:
            yield whole

    def for_one_batch(self, sums: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The log takes the count of `tokens` for that of one batch on one core."""
        if "tokens" not in sums:
            return sums
        count, normalizer = sums["tokens"]
        return sums | {"tokens": torch.stack([count / self.forward.batches_in_step, normalizer])}

    def _calls(self) -> SlicedCalls:
        modules = named_modules([self.forward.model.module, self.users_code])
        return SlicedCalls(modules, self.reduction.rowwise_calls, self.slicer)
