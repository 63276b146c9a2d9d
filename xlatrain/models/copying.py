"""Copying a model, even one whose lambdas and hooks refer back to it."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn


def copy_model(model: nn.Module, replacements: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy in which each object whose `id` is in `replacements` is swapped, everywhere."""
    # deepcopy refuses computed tensors (weight_norm and prune keep one) and lazy buffers.
    copies: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    for buffer in filter(nn.parameter.is_lazy, model.buffers()):
        copies[id(buffer)] = nn.UninitializedBuffer(requires_grad=False)
    return _deepcopy_with_closures(model, copies | (replacements or {}))


def _deepcopy_with_closures(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Deep-copy the model and its local functions, whose closures then refer to the copy.

    `deepcopy` shares functions, so `lambda x: x * self.scale` would keep the old `self`.
    """
    functions = {id(f): f for m in model.modules() for f in _functions(list(vars(m).values()))}
    cells = {id(c): (c, CellType()) for f in functions.values() for c in f.__closure__ or ()}
    for key, old in functions.items():
        closure = tuple(cells[id(cell)][1] for cell in old.__closure__ or ())
        memo[key] = FunctionType(old.__code__, old.__globals__, old.__name__, None, closure)
        vars(memo[key]).update(vars(old))
        memo[key].__qualname__ = old.__qualname__

    duplicate = copy.deepcopy(model, memo)

    def copied(value: Any) -> Any:
        if isinstance(value, MethodType):
            return MethodType(copied(value.__func__), copied(value.__self__))
        return memo.get(id(value), value)

    # `deepcopy` binds a method anew, but keeps its function, whose closure has the old model.
    for attributes in map(vars, duplicate.modules()):
        attributes |= {k: copied(v) for k, v in attributes.items() if isinstance(v, MethodType)}

    for old_cell, new_cell in cells.values():
        with suppress(ValueError):  # A variable that was never assigned.
            new_cell.cell_contents = copied(old_cell.cell_contents)
    for key, old in functions.items():
        memo[key].__defaults__ = tuple(map(copied, old.__defaults__ or ()))
        memo[key].__kwdefaults__ = {k: copied(v) for k, v in (old.__kwdefaults__ or {}).items()}
    return duplicate


def _functions(value: Any, depth: int = 3) -> Iterator[FunctionType]:
    """Functions made inside another, in `value` or the containers near its top."""
    if isinstance(value, FunctionType) and "<locals>" in value.__code__.co_qualname:
        yield value
    elif isinstance(value, partial):
        yield from _functions(value.func)
    elif isinstance(value, MethodType):
        yield from _functions(value.__func__)
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _functions(item, depth - 1)
