"""Validating a `loss` that does not add up over batches: it is computed on all outputs at once."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Self

import torch
from torch import nn
from torch.utils._pytree import tree_map

from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import seeded
from xlatrain.training.objectives.losses import Supervised
from xlatrain.training.objectives.metrics import HostSums, weigh
from xlatrain.training.objectives.reductions import Reduction
from xlatrain.training.step.whole_batch.host import HOST
from xlatrain.trees import Signature, Tree, map_tensors, signature_of
from xlatrain.worker.identity import Worker

_IN_BLOCKS = (
    "The loss does not add up over batches, and the validation set's outputs are too large to be "
    "scored at once, or differ in shape. So val_loss is its mean over the largest blocks that can "
    "be. To score one block, pad the examples to one shape or set eval.max_examples."
)
# A batch's count of examples, and what the loss was given: its outputs and its targets.
_Batch = tuple[int, Tree]


class WholeSetLoss:
    """Keeps this core's outputs and targets, until the master scores those of all cores.

    `loss` runs on the host. Past `most_examples` in all, each core scores its own in blocks.
    """

    def __init__(self, loss: Supervised, most_examples: int, worker: Worker) -> None:
        self._loss, self._worker = loss, worker
        self._most_here = max(most_examples // worker.replicas, 1)
        # By their place among all cores' batches.
        self._batches: dict[int, _Batch] = {}
        self._examples = 0
        self._blocks: list[HostSums] = []

    @classmethod
    def of(cls, recipe: Recipe, reduction: Reduction, worker: Worker) -> Self | None:
        """None for a loss that is validated batch by batch."""
        if not (most := reduction.most_scored_examples):
            return None
        assert recipe.loss is not None
        with seeded(recipe.seed):
            on_host = Supervised(recipe.loss, recipe.data, HOST)
        if isinstance(on_host.loss, nn.Module):
            on_host.loss.eval()
        return cls(on_host, most, worker)

    def add(self, place: int, examples: int, scored: Tree) -> None:
        if self._examples + examples > self._most_here:
            self._blocks += self._score(self._batches.values())
            self._batches, self._examples = {}, 0
        # Copied, as it is a view of a whole execution's.
        self._batches[place] = examples, map_tensors(torch.clone, scored)
        self._examples += examples

    def sums(self) -> list[HostSums]:
        """Compute the loss over all cores' outputs on the master, and give every core its sums."""
        worker, blocks = self._worker, []
        with worker.patiently("scoring"):
            # Under SPMD every host has seen all of the batches.
            parts = worker.all_gather.to_master((self._batches, self._blocks))[: worker.replicas]
            if worker.is_master:
                batches = {place: batch for theirs, _ in parts for place, batch in theirs.items()}
                blocks = self._score(batches[place] for place in sorted(batches))
                blocks += [block for _, theirs in parts for block in theirs]
            if len(blocks) > 1:
                worker.notice(_IN_BLOCKS)
            return worker.all_gather(blocks)[0]

    def _score(self, batches: Iterable[_Batch]) -> list[HostSums]:
        by_shape: dict[Signature, list[_Batch]] = defaultdict(list)
        for batch in batches:
            by_shape[signature_of(batch[1], leading=1)].append(batch)
        return [self._score_block(block) for block in by_shape.values()]

    def _score_block(self, block: list[_Batch]) -> HostSums:
        counts, trees = zip(*block, strict=True)
        whole = tree_map(lambda *p: torch.cat(p) if torch.is_tensor(p[0]) else p[0], *trees)
        with torch.no_grad(), seeded(0):
            _, sums = weigh(self._loss.score(*whole), sum(counts))
        return {name: pair.tolist() for name, pair in sums.items()}
