"""Padding collated batches to a bucket, and taking that padding off a model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import keystr, tree_map_with_path

from xlatrain.data.loading.buckets import Lengths, first_fit, round_up
from xlatrain.trees import Tree, flatten


class Place(NamedTuple):
    """An axis of one of a batch's tensors."""

    tensor: int
    # Counted from the end, so that it also holds for batches that are stacked.
    axis: int
    # It is so much shorter than its ragged axis, as targets are that leave out the first token.
    offset: int = 0
    filler: float = 0


@dataclass(frozen=True)
class RaggedAxis:
    """A length that differs among batches, and the places that have it."""

    places: tuple[Place, ...]
    # No batch is padded past this, as the model is not known to take more.
    limit: float
    # All of its lengths are multiples of this, which the model may rely on.
    unit: int = 1
    at_start: bool = False
    # Results are known to change past `limit`, so no batch is padded to match a longer one.
    is_strict: bool = False

    def rounded(self, length: int, coarsest: float = np.inf) -> int:
        return int(max(min(round_up(length, self.unit, coarsest), self.limit), length))


@dataclass(frozen=True)
class Padding:
    """How to pad one data set's batches. A batch of another structure is left as it is."""

    skeleton: str
    axes: tuple[RaggedAxis, ...]
    buckets: Sequence[Lengths] = ()
    # By an output's path: each of its axes that grows with padding, and with which of `axes`.
    grown: Mapping[str, Mapping[int, int]] = field(default_factory=dict)

    def lengths(self, batch: Tree) -> Lengths | None:
        """The length of each ragged axis, or None if the batch cannot be padded."""
        skeleton, tensors = flatten(batch)
        places = (place for ragged in self.axes for place in ragged.places)
        if skeleton.text != self.skeleton or any(tensors[p.tensor].ndim < -p.axis for p in places):
            return None
        found = [
            {tensors[p.tensor].shape[p.axis] + p.offset for p in ragged.places}
            for ragged in self.axes
        ]
        for ragged, (length, *others) in zip(self.axes, found, strict=True):
            if others or (ragged.is_strict and length > ragged.limit):
                return None
        return tuple(map(min, found))

    def bucket(self, batches: Sequence[Tree]) -> Lengths | None:
        """The lengths to pad all of `batches` to, or None if any cannot be padded."""
        needed = [lengths for batch in batches if (lengths := self.lengths(batch))]
        return self.holding(needed) if len(needed) == len(batches) else None

    def holding(self, needed: Sequence[Lengths]) -> Lengths:
        """The first bucket that holds all of `needed`, or else the last with its axes extended."""
        longest = np.max(needed, 0)
        if (number := first_fit(self.buckets, longest[None])[0]) < len(self.buckets):
            return self.buckets[number]
        return tuple(
            last if length <= last else ragged.rounded(length)
            for ragged, length, last in zip(
                self.axes, longest.tolist(), self.buckets[-1], strict=True
            )
        )

    def added(self, batch: Tree, lengths: Lengths) -> Lengths:
        """How much `padded` adds to each ragged axis."""
        own = self.lengths(batch)
        assert own is not None
        return tuple(new - old for new, old in zip(lengths, own, strict=True))

    def padded(self, batch: Tree, lengths: Lengths) -> Tree:
        skeleton, tensors = flatten(batch)
        for ragged, count in zip(self.axes, self.added(batch, lengths), strict=True):
            for place in ragged.places if count else ():
                tensor = tensors[place.tensor]
                shape = list(tensor.shape)
                shape[place.axis] = count
                parts = [tensor, tensor.new_full(shape, place.filler)]
                tensors[place.tensor] = torch.cat(
                    parts[::-1] if ragged.at_start else parts, place.axis
                )
        return skeleton.fill(tensors)

    def unpadded(self, outputs: Tree, added: Lengths) -> Tree:
        """`outputs` as they would be had nothing been `added` to their batch."""

        def cut(path: Any, output: Any) -> Any:
            grown = self.grown.get(keystr(path), {}) if torch.is_tensor(output) else {}
            for axis, number in grown.items():
                start = added[number] * self.axes[number].at_start
                output = output.narrow(axis, start, output.shape[axis] - added[number])
            return output

        return tree_map_with_path(cut, outputs)

    def form(self, batch: Tree) -> tuple[Any, ...]:
        """Equal for batches that have one signature once they are padded to one bucket."""
        tensors = flatten(batch)[1]
        shapes = [list(tensor.shape) for tensor in tensors]
        for place in (place for ragged in self.axes for place in ragged.places):
            shapes[place.tensor][place.axis] = -1
        return tuple(zip(map(tuple, shapes), (t.dtype for t in tensors), strict=True))
