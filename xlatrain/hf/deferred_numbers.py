"""A result of `.item()` that stays on the device for as long as it is only logged."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from xlatrain.compiled.rewrite import current_step
from xlatrain.compiled.transforms.attention.choosing import is_retracing

# A function that names either of these writes to a trainer's log.
_LOGGING_NAMES = {"log", "_metrics"}
_DEFERRED = "add sub mul truediv"
_READING = """float int index bool str repr format hash round trunc floor ceil neg pos abs
    eq ne lt le gt ge"""
_READING_EITHER_WAY = "floordiv mod pow"


class DeferringItems(TorchFunctionMode):
    """Makes `.item()` give a `_Number`, in the functions of a traced step that log."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.item and _LOGGING_NAMES & {*sys._getframe(1).f_code.co_names}:
            step, tensor = current_step.get(None), args[0]
            # Only a trial sees these numbers, so one that is kept elsewhere is undone with it.
            is_traced = step and step.backend and not is_retracing()
            if is_traced and tensor.numel() == 1 and tensor.dtype != torch.bool:
                return _Number(tensor.detach().reshape(()).clone())
        return function(*args, **kwargs or {})


def as_tensor(value: Any) -> torch.Tensor:
    """A logged value as a tensor, with no read on the host."""
    return value.tensor if type(value) is _Number else torch.as_tensor(value).detach()


class _Number:
    """Simple arithmetic is deferred. Any other use reads the tensor, which a capture notices."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self.tensor.is_floating_point() else int

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.__class__, name):
            raise AttributeError(name)
        return getattr(_read(self), name)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return torch.tensor(_read(self)).__array__(*args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, _read, (args, kwargs or {}))
        return function(*args, **kwargs)


def _read(value: Any) -> Any:
    return value.tensor.item() if type(value) is _Number else value


def _unary(name: str) -> Callable[..., Any]:
    def method(self: _Number, *others: Any) -> Any:
        if others and (compare := getattr(operator, name, None)):
            return compare(_read(self), _read(others[0]))
        return getattr(_read(self), f"__{name}__")(*others)

    return method


def _binary(name: str, is_reflected: bool) -> Callable[..., Any]:
    function, may_defer = getattr(operator, name), name in _DEFERRED.split()

    def method(self: _Number, other: Any) -> Any:
        pair = (other, self) if is_reflected else (self, other)
        if may_defer and type(other) in (_Number, int, float):
            return _Number(function(*(v.tensor if type(v) is _Number else v for v in pair)))
        return function(*map(_read, pair))

    return method


for _name in _READING.split():
    setattr(_Number, f"__{_name}__", _unary(_name))
for _name in (*_DEFERRED.split(), *_READING_EITHER_WAY.split()):
    setattr(_Number, f"__{_name}__", _binary(_name, is_reflected=False))
    setattr(_Number, f"__r{_name}__", _binary(_name, is_reflected=True))
