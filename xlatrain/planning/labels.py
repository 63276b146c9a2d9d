"""Writing into a trace which module each operation comes from, for `plan --explain`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from xlatrain.backends.xla.export import keeping_scopes, scope
from xlatrain.planning.breakdown import label_for
from xlatrain.trees import flatten


@contextmanager
def labelling(name: str) -> Iterator[None]:
    """What is traced outside any module gets `name`."""
    labels = _Labels()
    with (
        keeping_scopes(),
        scope(label_for(name)),
        register_module_forward_pre_hook(labels.enter),
        register_module_forward_hook(labels.leave, always_call=True),
    ):
        yield


class _Labels:
    """Opens a scope around each module's forward pass, and around each node of its backward."""

    def __init__(self) -> None:
        self._names: dict[nn.Module, str] = {}
        self._scopes: list[ExitStack] = []
        # For each module that is running, the number of the first node that it can have made.
        self._first_nodes: list[int] = []

    def enter(self, module: nn.Module, _: Any) -> None:
        if module not in self._names:
            for name, part in _named(module):
                self._names.setdefault(part, name or type(module).__name__)
        self._first_nodes.append(torch.autograd._get_sequence_nr())
        self._open(self._names[module])

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        self._close()
        for node in _nodes_since(self._first_nodes.pop(), flatten(output)[1]):
            if "module" not in node.metadata:  # type: ignore[operator]
                node.metadata["module"] = name = self._names[module]  # type: ignore[index]
                node.register_prehook(partial(self._open, name))
                node.register_hook(self._close)

    def _open(self, name: str, *_: Any) -> None:
        self._scopes.append(ExitStack())
        self._scopes[-1].enter_context(scope(label_for(name)))

    def _close(self, *_: Any) -> None:
        self._scopes.pop().close()


def _named(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, with a star for the number in a row of like layers."""
    yield path, module
    kinds = {type(child) for child in module.children()}
    for name, child in module.named_children():
        part = "*" if name.isdigit() and len(kinds) == 1 else name
        yield from _named(child, f"{path}.{part}" if path else part)


def _nodes_since(first: int, outputs: list[torch.Tensor]) -> set[Node]:
    found: set[Node] = set()
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node._sequence_nr() >= first:
            found.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return found
