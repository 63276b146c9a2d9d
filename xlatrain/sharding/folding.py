"""Examples of many dimensions, flattened for the way to the device.

torch_xla shards tensors of up to five dimensions, and a chunk of images has six.
"""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map

from xlatrain.trees import Tree, map_tensors

MOST_DIMENSIONS = 5
# A chunk's steps, rounds of accumulation and examples.
_LEADING = 3


class _Folded(NamedTuple):
    flat: torch.Tensor
    example_shape: tuple[int, ...]


def fold(tree: Tree, axis: int, size: int) -> Tree:
    """`size` examples run along `axis`. A batch is folded as the chunk that it came from is."""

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
