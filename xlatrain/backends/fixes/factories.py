"""Fixes of functions that make a tensor from numbers alone."""

from collections.abc import Callable
from typing import Any

import torch


def arange(*args: Any, **kwargs: Any) -> torch.Tensor:
    """XLA adds the step up in the result's type, which can also give one value too many."""
    numbers = [*args, *(kwargs[name] for name in ("start", "end", "step") if name in kwargs)]
    if not all(isinstance(number, int) for number in numbers):
        return from_host(torch.arange, *args, **kwargs)
    dtype, needs_gradient = kwargs.pop("dtype", None), kwargs.pop("requires_grad", False)
    return torch.arange(*args, **kwargs).to(dtype or torch.int64).requires_grad_(needs_gradient)


def from_host(
    make: Callable[..., torch.Tensor], *args: Any, device: Any = None, **kwargs: Any
) -> torch.Tensor:
    """Made by PyTorch on the CPU, once: in the step it is a constant."""
    needs_gradient = kwargs.pop("requires_grad", False)
    device = device or next(a.device for a in args if isinstance(a, torch.Tensor))
    numbers = [a.item() if isinstance(a, torch.Tensor) else a for a in args]
    return make(*numbers, **kwargs).to(device).requires_grad_(needs_gradient)
