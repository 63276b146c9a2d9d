"""A few real examples for a trial: as one batch, and as the two parts of that batch."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map
from torch.utils.data import IterableDataset

from xlatrain.data.feed.batches import Fetcher
from xlatrain.data.splits import Arrays, Bucketed
from xlatrain.data.streams.stream import own_copy
from xlatrain.seeding import seeded
from xlatrain.training.batches import Batch
from xlatrain.trees import tensors_in

# Of a data set that is not in memory, so many are searched for labels that are ignored.
_EXAMPLES_SEARCHED = 256
_WHOLE_NUMBERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class Examples:
    """Reads from a data set as `epoch` of a run would."""

    fetcher: Fetcher
    epoch: int

    def read(self, count: int) -> dict[int, Any]:
        """Up to `count` by their index: a stream's first, or else from all over the set."""
        dataset = self.fetcher.dataset
        with seeded(self.fetcher.seed):
            if isinstance(dataset, IterableDataset):
                return dict(enumerate(itertools.islice(own_copy(dataset), count)))
            # At random, as a set may be sorted by class, or repeat with any period.
            indices = random.sample(range(len(dataset)), min(count, len(dataset)))
            return {index: dataset[index] for index in indices}

    def batch_and_parts(self, examples: dict[int, Any]) -> tuple[Batch, list[Batch]]:
        """The parts have a third and two thirds of the rows: equal ones would hide a wrong weight.

        They are cut from the batch, so they share its padding and whatever its `collate_fn` drew.
        """
        whole, count = self._collate(examples, slice(None)), len(examples)

        def has_rows(leaf: Any) -> bool:
            return isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (count,)

        def part(rows: slice) -> Batch:
            is_cut = all(map(has_rows, tensors_in(whole)))
            own = whole if is_cut else self._collate(examples, rows)
            return tree_map(lambda a, b: a[rows].clone() if has_rows(a) else b, whole, own)

        first = max(count // 3, 1)
        return whole, [part(slice(first)), part(slice(first, None))]

    def have_even_labels(self, ignore_index: int, is_single: bool) -> bool:
        """Whether all have `ignore_index` as often, once they are padded to one shape.

        If each has a single label, longer columns are passed over: a token's id may be that number.
        """
        if isinstance(dataset := self.fetcher.dataset, Arrays):
            columns, count = dataset.columns, len(dataset)
        else:
            examples = self.read(_EXAMPLES_SEARCHED)
            columns, count = self._collate(examples, slice(None))["examples"], len(examples)
        labels = [c for c in _labels(columns, ignore_index) if c.numel() == count or not is_single]
        ignored = (column == ignore_index for column in labels)
        return all(
            mask.shape[:1] == (count,) and len(mask.reshape(count, -1).sum(1).unique()) == 1
            for mask in ignored
            if mask.any()
        )

    def _collate(self, examples: dict[int, Any], rows: slice) -> Batch:
        indices, chosen = list(examples), list(examples.values())[rows]
        if isinstance(dataset := self.fetcher.dataset, Bucketed):
            among = torch.tensor(indices)
            return {"indices": among[rows], "examples": dataset.padded(among[rows], among)}
        # The first index seeds the `collate_fn`.
        flat = self.fetcher.batch(self.epoch, indices[: len(chosen)], chosen)
        return flat.skeleton.fill(flat.tensors)


def _labels(tree: Any, ignore_index: int) -> list[torch.Tensor]:
    """The tensors that could hold `ignore_index`."""
    whole = (t for t in tensors_in(tree) if t.dtype in _WHOLE_NUMBERS)
    return [
        t for t in whole if torch.iinfo(t.dtype).min <= ignore_index <= torch.iinfo(t.dtype).max
    ]
