"""Inside a step, `torch.autocast("cuda")` means the step's device, in bf16.

Without CUDA, PyTorch makes every such autocast a disabled one. So that one which is made before
the step, as a decorator is, can be honoured, importing this module has each note what was asked.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch

from xlatrain.backends.fixes.kernels import Flag
from xlatrain.compiled.rewrite import current_step, is_compared
from xlatrain.errors import InputError

_INIT, _ENTER, _EXIT = torch.autocast.__init__, torch.autocast.__enter__, torch.autocast.__exit__
_UNKNOWN = (
    'The step enters a torch.autocast("cuda") that was made earlier, as a decorator is, and '
    'PyTorch has not kept whether it was enabled. Write it as `with torch.autocast("cuda", ...)` '
    "inside the function, or put `from xlatrain import compile_step` before the code that makes it."
)
# What was really entered for each open autocast. Cores on threads share a decorator's.
_entered: ContextVar[tuple[Any, ...]] = ContextVar("entered", default=())


def tracing_flags() -> Iterator[Flag]:
    yield torch.autocast, "__enter__", _enter
    yield torch.autocast, "__exit__", _exit


def _device_for(device_type: str) -> str | None:
    """The type of the step's device, if `device_type` stands for it here."""
    step = current_step.get(None)
    if device_type == "cuda" and step and step.backend and not is_compared.get():
        return step.backend.device().type
    return None


@wraps(_INIT)
def _init(
    self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
) -> None:
    # In a step, PyTorch's warning that it is disabled would be untrue.
    _INIT(self, device_type, dtype, enabled and not _device_for(device_type), cache_enabled)
    self._was_asked_for = enabled and dtype != torch.float32


def _enter(self: Any) -> Any:
    real = self
    if device_type := _device_for(self.device):
        enabled = getattr(self, "_was_asked_for", None)
        # In fp32 it may stay off: if it was enabled, PyTorch has warned of that.
        if enabled is None and torch.is_autocast_enabled(device_type):
            raise InputError(_UNKNOWN)
        # A TPU has no fp16, and PyTorch may have disabled the scaler that fp16 would need.
        real = torch.autocast(device_type, torch.bfloat16, bool(enabled), self._cache_enabled)
        _entered.set((*_entered.get(), real))
    _ENTER(real)
    return self


def _exit(self: Any, *error: Any) -> Any:
    if _device_for(self.device):
        *outer, self = _entered.get()
        _entered.set(tuple(outer))
    return _EXIT(self, *error)


torch.autocast.__init__ = _init  # type: ignore[method-assign]
