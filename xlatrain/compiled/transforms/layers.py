"""A model's layers: finding those that it repeats, and temporarily wrapping their `forward`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from torch import nn

Call = Callable[..., Any]


def runs_of_layers(
    model: nn.Module, kind: Callable[[str, nn.Module], object], shortest: int, prefix: str = ""
) -> Iterator[list[str]]:
    """The names in each outermost run of neighbours that have parameters and are of one `kind`."""
    children = {
        prefix + name: child
        for name, child in model.named_children()
        if any(True for _ in child.parameters())
    }
    is_list = isinstance(model, nn.ModuleList | nn.Sequential)
    for _, alike in groupby(children, lambda name: kind(name, children[name]) if is_list else name):
        names = list(alike)
        if len(names) >= shortest:
            yield names
        else:
            for name in names:
                yield from runs_of_layers(children[name], kind, shortest, f"{name}.")


@contextmanager
def wrapping_forward(
    modules: list[nn.Module], wrap: Callable[[nn.Module, Call], Call]
) -> Iterator[None]:
    """Give each module `wrap(module, forward)` in place of its `forward`."""
    own = [vars(module).get("forward") for module in modules]
    for module in modules:
        module.forward = wrap(module, module.forward)
    try:
        yield
    finally:
        for module, forward in zip(modules, own, strict=True):
            del module.forward
            if forward:
                module.forward = forward
