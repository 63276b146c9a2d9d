"""Sharded tensors on the host: their shards, and batches folded for the way to the device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map

from xlatrain.sharding.deferred import Deferred, loaded
from xlatrain.trees import Tree, map_tensors

Corner = tuple[int, ...]
# torch_xla shards no more, and a chunk of images has six.
MOST_DIMENSIONS = 5
# A chunk's steps, rounds of accumulation and examples.
_LEADING = 3


@dataclass(frozen=True)
class Shards:
    """The shards of a tensor that one host's cores hold, without padding, by where each starts."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # That of all shards but the last along a dimension, which may be shorter.
    shard_shape: tuple[int, ...]
    held: dict[Corner, torch.Tensor]

    def loaded(self) -> "Shards":
        return replace(self, held={corner: loaded(shard) for corner, shard in self.held.items()})


def region(corner: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """The index of the block of this shape that starts at `corner`."""
    return tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))


def deferred_shards(
    like: torch.Tensor,
    shard_shape: tuple[int, ...],
    corners: Iterable[Corner],
    fetch: Callable[[], Shards],
) -> Shards:
    """What `fetch` would give, which is not called until a shard is read."""

    def read(corner: Corner) -> torch.Tensor:
        return fetch().held[corner].contiguous()

    held: dict[Corner, torch.Tensor] = {}
    for corner in corners:
        spans = zip(shard_shape, like.shape, corner, strict=True)
        if min(shape := [min(most, size - start) for most, size, start in spans]) > 0:
            held[corner] = Deferred(shape, like.dtype, partial(read, corner))
    return Shards(tuple(like.shape), like.dtype, shard_shape, held)


def join(from_each_host: Iterable[Shards]) -> torch.Tensor:
    first, *others = from_each_host
    whole = torch.empty(first.shape, dtype=first.dtype)
    for shards in (first, *others):
        for corner, shard in shards.held.items():
            whole[region(corner, shard.shape)] = shard
    return whole


class _Folded(NamedTuple):
    """Flattened examples, and the shape that each had."""

    flat: torch.Tensor
    example_shape: tuple[int, ...]


def fold(tree: Tree, axis: int, size: int) -> Tree:
    """Flatten examples that have too many dimensions to be sharded.

    `size` examples run along `axis`. A batch is folded as the chunk that it came from is.
    """

    def one(tensor: torch.Tensor) -> Tree:
        shape = tuple(tensor.shape[axis + 1 :])
        if tensor.shape[axis : axis + 1] != (size,) or _LEADING + len(shape) <= MOST_DIMENSIONS:
            return tensor
        return _Folded(tensor.flatten(axis + 1), shape)

    return map_tensors(one, tree)


def unfold(tree: Tree) -> Tree:
    def is_folded(node: Tree) -> bool:
        return isinstance(node, _Folded)

    def one(node: Tree) -> Tree:
        return node.flat.unflatten(-1, node.example_shape) if is_folded(node) else node

    return tree_map(one, tree, is_leaf=is_folded)
