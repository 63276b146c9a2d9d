"""Packs whole examples into rows, in such a way that none sees another."""

from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np
import torch
from torch.utils.data import Dataset

from xlatrain.data.sources.text.cache import Corpus
from xlatrain.data.sources.text.tokens import IGNORED, Rows


class PackedApart(Dataset[dict[str, torch.Tensor]]):
    """Rows of examples whose `position_ids` each start from 0. One longer than a row is split.

    There is no `attention_mask`: only then does transformers read the positions as documents.
    """

    def __init__(self, corpus: Corpus, rows: Rows, length: int, padding: int) -> None:
        self._corpus, self._length, self._padding = corpus, length, padding
        offsets, numbers = corpus["input_ids"].offsets, np.asarray(rows)
        starts, ends = offsets[numbers], offsets[numbers + 1]
        pieces = -(-(ends - starts) // length)
        within = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        starts = np.repeat(starts, pieces) + within * length
        sizes = np.minimum(np.repeat(ends, pieces) - starts, length)
        homes = best_fit(sizes, length)
        order = np.argsort(homes, kind="stable")
        self._starts, self._sizes = starts[order], sizes[order]
        self._edges = np.concatenate([[0], np.cumsum(np.bincount(homes))])

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        mine = slice(*self._edges[index : index + 2])
        positions = np.concatenate([np.arange(size) for size in self._sizes[mine]])
        places = np.repeat(self._starts[mine], self._sizes[mine]) + positions
        # An example's first token would be predicted from the end of the one before it.
        labels = np.where(positions > 0, self._corpus["labels"].ids[places], IGNORED)
        return {
            "input_ids": self._padded(self._corpus["input_ids"].ids[places], self._padding),
            "labels": self._padded(labels, IGNORED),
            "position_ids": self._padded(positions, 0),
        }

    def _padded(self, values: np.ndarray, filler: int) -> torch.Tensor:
        row = np.full(self._length, filler, np.int64)
        row[: len(values)] = values
        return torch.from_numpy(row)


def best_fit(sizes: np.ndarray, length: int) -> np.ndarray:
    """Each item's row. From the longest down, each goes to the fullest row that has room for it."""
    homes, count = np.empty(len(sizes), np.int64), 0
    rows_by_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []
    order = np.argsort(-sizes, kind="stable")
    for item, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if (place := bisect_left(rooms, size)) == len(rooms):
            row, room, count = count, length, count + 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[place]
        homes[item] = row
        if not rows_by_room[room - size]:
            insort(rooms, room - size)
        rows_by_room[room - size].append(row)
    return homes
