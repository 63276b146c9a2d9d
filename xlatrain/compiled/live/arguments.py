"""The arguments of one call to a user's step, split into a graph's inputs and all the rest."""

from collections import UserDict
from collections.abc import Hashable
from dataclasses import is_dataclass
from typing import Any, NamedTuple

from torch.utils._pytree import tree_map

from xlatrain.compiled.capture.python_state import PLAIN
from xlatrain.trees import Tensors, Tree, flatten, shapes


class Arguments:
    """Tensors are inputs. Numbers and text are frozen by value, and other objects by identity."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.given = args, kwargs
        self._skeleton, self.tensors = flatten(self.given)
        if not all(isinstance(leaf, PLAIN) for leaf in self._skeleton.others()):
            self._skeleton, self.tensors = flatten(_opened(self.given))
        leaves = self._skeleton.others()
        self.objects = [leaf for leaf in leaves if not isinstance(leaf, (*PLAIN, type))]
        self.values = tuple(repr(leaf) if isinstance(leaf, PLAIN) else id(leaf) for leaf in leaves)
        self.key: Hashable = (self._skeleton.layout(), self.values, *shapes(self.tensors))

    def holding(self, tensors: Tensors) -> "Arguments":
        """New containers like these, with other tensors in them."""
        return Arguments(*_closed(self._skeleton.fill(tensors)))

    def were_changed(self) -> bool:
        """Whether an item was added, removed or replaced since they were given."""
        now = Arguments(*self.given)
        return now.key != self.key or list(map(id, now.tensors)) != list(map(id, self.tensors))


class _Opened(NamedTuple):
    """A dataclass, or a UserDict such as a tokenizer's output, as a tree can walk it."""

    kind: type
    parts: dict[str, Any]


def _opened(tree: Tree) -> Tree:
    def one(leaf: Any) -> Any:
        if isinstance(leaf, UserDict):
            return _Opened(type(leaf), _opened(leaf.data))
        is_record = is_dataclass(leaf) and not isinstance(leaf, type) and hasattr(leaf, "__dict__")
        return _Opened(type(leaf), _opened(vars(leaf))) if is_record else leaf

    return tree_map(one, tree)


def _closed(tree: Tree) -> Tree:
    def one(node: Any) -> Any:
        if not isinstance(node, _Opened):
            return node
        if issubclass(node.kind, UserDict):
            return node.kind(_closed(node.parts))
        record = object.__new__(node.kind)
        vars(record).update(_closed(node.parts))
        return record

    return tree_map(one, tree, is_leaf=lambda node: isinstance(node, _Opened))
