"""Nested tuples, lists and dicts of tensors, split into the tensors and everything else."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._pytree import (
    TreeSpec,
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

from xlatrain import pickling
from xlatrain.errors import InputError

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

    def others(self) -> list[Any]:
        """The leaves that are not tensors."""
        return [leaf for leaf in self.leaves if leaf is not ... and not isinstance(leaf, _Row)]

    def layout(self) -> tuple[Any, ...]:
        """Equal for trees of one structure with tensors in the same places."""
        places = (leaf if isinstance(leaf, _Row) else leaf is ... for leaf in self.leaves)
        return str(self.spec), *places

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


def tensors_in(tree: Tree) -> Tensors:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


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


class Unusable:
    """A leaf that stands for a value which is not on the device, and says so when it is used."""

    __slots__ = ("_why",)

    def __init__(self, why: str) -> None:
        self._why = why

    def __repr__(self) -> str:
        return f"Unusable({self._why!r})"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Unusable, (self._why,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __eq__(self, other: object) -> bool:
        return self._why == other._why if isinstance(other, Unusable) else self._refuse()

    def __hash__(self) -> NoReturn:
        self._refuse()

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = (*args, *(kwargs or {}).values())
        inner = (item for value in given if isinstance(value, list | tuple) for item in value)
        next(value for value in (*given, *inner) if isinstance(value, cls))._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise InputError(self._why)

    __bool__ = __len__ = __iter__ = __getitem__ = __float__ = __index__ = __str__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __neg__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __lt__ = __gt__ = _refuse
