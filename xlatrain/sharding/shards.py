"""A sharded tensor's shards, and batches folded for the way to the device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch.utils._pytree import GetAttrKey, register_pytree_node, tree_map

from xlatrain.sharding.deferred import Deferred, loaded
from xlatrain.sharding.mesh import Mesh, PartitionSpec
from xlatrain.trees import Tensors, Tree, map_tensors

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


@dataclass(frozen=True)
class LocalShard:
    """Stands for a split tensor on a core that holds only its own shard, with any padding.

    It is a node of a tree, so that programs and loops see `local` as any other tensor.
    """

    local: torch.Tensor
    # That of the whole tensor, and its dimension that is split.
    shape: torch.Size
    dim: int

    @staticmethod
    def is_one(node: Tree) -> bool:
        return isinstance(node, LocalShard)

    @property
    def dtype(self) -> torch.dtype:
        return self.local.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def __add__(self, other: "LocalShard") -> "LocalShard":
        return replace(self, local=self.local + other.local)


register_pytree_node(
    LocalShard,
    lambda shard: ([shard.local], (shard.shape, shard.dim)),
    lambda tensors, layout: LocalShard(next(iter(tensors)), *layout),
    flatten_with_keys_fn=lambda s: ([(GetAttrKey("local"), s.local)], (s.shape, s.dim)),
)


def shards_of(
    part: torch.Tensor,
    mesh: Mesh,
    spec: PartitionSpec,
    shape: Sequence[int] | None = None,
    start: Sequence[int] | None = None,
) -> Tensors:
    """The padded shard of each of this process's cores.

    `part` is the whole tensor, or else what lies at `start` in one of `shape`.
    """
    shape, start = shape or part.shape, start or [0] * part.ndim
    shard_shape, shards = mesh.shard_shape(shape, spec), []
    for corner in mesh.corners(shape, spec):
        inside = [at - first for at, first in zip(corner, start, strict=True)]
        found = part.detach()[region(inside, shard_shape)]
        shards.append(shard := part.new_zeros(shard_shape))
        shard[region([0] * part.ndim, found.shape)] = found
    return shards


def without_padding(
    padded: Tensors, shape: Sequence[int], mesh: Mesh, spec: PartitionSpec
) -> Shards:
    """The reverse of `shards_of`, for a tensor of `shape`."""
    held = {}
    for corner, shard in zip(mesh.corners(shape, spec), padded, strict=True):
        left = [max(size - start, 0) for size, start in zip(shape, corner, strict=True)]
        if all(left):
            held[corner] = shard[region([0] * len(shape), left)]
    return Shards(tuple(shape), padded[0].dtype, mesh.shard_shape(shape, spec), held)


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


def join(from_each_process: Sequence[Shards]) -> torch.Tensor:
    """The whole tensor. It is empty on a process to which no shards were sent."""
    if not from_each_process:
        return torch.empty(0)
    whole = torch.empty(from_each_process[0].shape, dtype=from_each_process[0].dtype)
    for shards in from_each_process:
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
