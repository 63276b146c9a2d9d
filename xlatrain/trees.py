"""Nested tuples, lists and dicts of tensors, split into the tensors and everything else."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import (
    TreeSpec,
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_map_only,
    tree_unflatten,
)

from xlatrain import pickling

Tensors = list[torch.Tensor]
Named = dict[str, torch.Tensor]
Tree = Any


@dataclass(frozen=True)
class _Row:
    """A list of so many tensors. Walking the state's hundreds one by one was half of a replay."""

    length: int


@dataclass(frozen=True)
class Skeleton:
    """A tree with `...` where its tensors were, or a `_Row` for a list of them."""

    spec: TreeSpec
    leaves: tuple[Any, ...]

    def fill(self, tensors: Sequence[torch.Tensor]) -> Tree:
        remaining = iter(tensors)

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, _Row):
                return list(islice(remaining, leaf.length))
            return next(remaining) if leaf is ... else leaf

        return tree_unflatten(list(map(filled, self.leaves)), self.spec)

    @cached_property
    def text(self) -> str:
        """Equal for equal skeletons, in any process."""
        return repr(tree_unflatten(self.leaves, self.spec))

    def __reduce__(self) -> tuple[Any, ...]:
        # A named tuple's class may come from a notebook cell, where pickle cannot find it.
        return _unpickle, (pickling.dumps((self.spec, self.leaves)),)


def _unpickle(payload: bytes) -> Skeleton:
    return Skeleton(*pickle.loads(payload))


def flatten(tree: Tree) -> tuple[Skeleton, Tensors]:
    leaves, spec = tree_flatten(tree, is_leaf=_is_row)
    tensors: Tensors = []
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            leaves[i] = ...
        elif type(leaf) is list:
            tensors += leaf
            leaves[i] = _Row(len(leaf))
    return Skeleton(spec, tuple(leaves)), tensors


def _is_row(node: Any) -> bool:
    return type(node) is list and all(issubclass(t, torch.Tensor) for t in set(map(type, node)))


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Tree) -> Tree:
    return tree_map_only(torch.Tensor, function, tree)


def shapes(tensors: Sequence[torch.Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


class Signature(NamedTuple):
    """A tree's structure and shapes: equal, in any process, for trees that one program takes."""

    skeleton: str
    tensors: tuple[tuple[str, tuple[int, ...], torch.dtype], ...]


def signature_of(tree: Tree, leading: int = 0) -> Signature:
    """The signature that `tree` has once `leading` axes are indexed away."""
    tensors = tuple(
        (keystr(path), tuple(leaf.shape[leading:]), leaf.dtype)
        for path, leaf in tree_flatten_with_path(tree)[0]
        if isinstance(leaf, torch.Tensor)
    )
    return Signature(flatten(tree)[0].text, tensors)
