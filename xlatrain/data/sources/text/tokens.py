"""Tokenised examples, kept at their own lengths and padded a batch at a time."""

from functools import cached_property

import numpy as np
import torch

from xlatrain.data.loading.buckets import first_fit
from xlatrain.data.sources.text.cache import Corpus
from xlatrain.data.splits import Bucketed

IGNORED = -100
# Each of the model's inputs: token ids, or a class's number with no axis.
Example = dict[str, np.ndarray]
# The length of each input that has one.
Bucket = dict[str, int]
# The numbers of some of a corpus's examples.
Rows = range | np.ndarray


class Selected:
    """Some of a corpus's examples. `classes` gives a classifier's label for each stored number.

    With `are_tags`, each token has a label, and not each example.
    """

    def __init__(
        self, corpus: Corpus, rows: Rows, classes: list[int] | None = None, are_tags: bool = False
    ) -> None:
        self._corpus, self._rows, self._classes, self._are_tags = corpus, rows, classes, are_tags

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        example = {name: column[self._rows[index]] for name, column in self._corpus.items()}
        if self._classes and self._are_tags:
            tags = example["labels"]
            example["labels"] = np.where(
                tags == IGNORED, tags, np.take(self._classes, tags.clip(0))
            )
        elif self._classes:
            example["labels"] = np.array(self._classes[example["labels"][0]])
        return example

    def lengths(self, name: str) -> np.ndarray:
        return np.diff(self._corpus[name].offsets)[np.asarray(self._rows, np.int64)]


class Packed:
    """Some of a corpus's examples end to end, in rows of which only the last is short."""

    def __init__(self, corpus: Corpus, rows: Rows, length: int) -> None:
        self._corpus, self._rows, self._length = corpus, rows, length
        offsets = corpus["input_ids"].offsets
        if isinstance(rows, range):  # They lie end to end already.
            self._first, self._tokens = (
                offsets[rows.start],
                offsets[rows.stop] - offsets[rows.start],
            )
        else:
            self._ends = np.cumsum(offsets[1:][rows] - offsets[rows])
            self._tokens = self._ends[-1]
        self.full_rows = int(self._tokens // length)

    def __len__(self) -> int:
        return int(-(-self._tokens // self._length))

    def __getitem__(self, index: int) -> Example:
        start = range(len(self))[index] * self._length
        places = np.arange(start, min(start + self._length, self._tokens))
        if isinstance(self._rows, range):
            places += self._first
        else:
            within = np.searchsorted(self._ends, places, side="right")
            places += self._corpus["input_ids"].offsets[self._rows[within] + 1] - self._ends[within]
        return {name: column.ids[places] for name, column in self._corpus.items()}


class Tokens(Bucketed):
    """Examples padded to one of `buckets`, which go from short to long. One alone gets the last."""

    def __init__(self, examples: Selected | Packed, buckets: list[Bucket], padding: int) -> None:
        self._examples, self._buckets = examples, buckets
        self._fillers = {"input_ids": padding, "labels": IGNORED}

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {name: rows[0] for name, rows in self._batch([index], self._buckets[-1]).items()}

    @cached_property
    def bucket_numbers(self) -> np.ndarray | None:
        if len(self._buckets) == 1:
            return None
        needed = np.stack([self._lengths(name) for name in self._buckets[0]], 1)
        return first_fit([tuple(bucket.values()) for bucket in self._buckets], needed)

    def padded(self, indices: torch.Tensor, among: torch.Tensor) -> dict[str, torch.Tensor]:
        number = 0 if self.bucket_numbers is None else self.bucket_numbers[among.numpy()].max()
        return self._batch(indices.tolist(), self._buckets[number])

    def _lengths(self, name: str) -> np.ndarray:
        if isinstance(self._examples, Selected):  # It knows them without reading an example.
            return self._examples.lengths(name)
        return np.array([len(self._examples[index][name]) for index in range(len(self))])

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
