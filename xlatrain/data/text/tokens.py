"""Tokenised examples, kept at their own lengths and padded a batch at a time."""

from collections.abc import Sequence

import numpy as np
import torch

from xlatrain.data.splits import Bucketed

IGNORED = -100
# Each of the model's inputs: token ids, or a class's number with no axis.
Example = dict[str, np.ndarray]
# The length of each input that has one.
Bucket = dict[str, int]


class Tokens(Bucketed):
    """`buckets` go from short to long. By itself, an example is padded for the last."""

    def __init__(self, examples: Sequence[Example], buckets: list[Bucket], padding: int) -> None:
        self._examples, self._buckets = examples, buckets
        self._fillers = {"input_ids": padding, "labels": IGNORED}
        self._smallest = torch.tensor([self._first_fit(example) for example in examples])

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {name: rows[0] for name, rows in self._batch([index], self._buckets[-1]).items()}

    def padded(self, indices: torch.Tensor, among: torch.Tensor) -> dict[str, torch.Tensor]:
        return self._batch(indices.tolist(), self._buckets[int(self._smallest[among].max())])

    def _first_fit(self, example: Example) -> int:
        return next(
            number
            for number, bucket in enumerate(self._buckets)
            if all(len(example[name]) <= length for name, length in bucket.items())
        )

    def _batch(self, indices: list[int], bucket: Bucket) -> dict[str, torch.Tensor]:
        examples = [self._examples[index] for index in indices]
        batch = {}
        for name in examples[0]:
            if name in bucket:
                batch[name] = np.full((len(examples), bucket[name]), self._fillers.get(name, 0))
                for row, example in zip(batch[name], examples, strict=True):
                    row[: len(example[name])] = example[name]
            else:
                batch[name] = np.stack([example[name] for example in examples])
        lengths = np.array([len(example["input_ids"]) for example in examples])
        batch["attention_mask"] = np.arange(bucket["input_ids"]) < lengths[:, None]
        return {name: torch.from_numpy(rows).long() for name, rows in batch.items()}


def pack(examples: Sequence[Example], length: int) -> list[Example]:
    """The examples end to end, in rows of which only the last is short."""
    joined = {name: np.concatenate([example[name] for example in examples]) for name in examples[0]}
    starts = range(0, len(joined["input_ids"]), length)
    return [{name: ids[at : at + length] for name, ids in joined.items()} for at in starts]
