"""Corrections of random draws."""

from typing import Any

import torch
from torch import Tensor

from xlatrain.compiled.operations.kernels import Kernel

_FINE = (torch.float32, torch.float64)


def bernoulli_(kernel: Kernel, x: Tensor, p: Any = 0.5, **options: Any) -> Tensor:
    """XLA draws in the result's own type, and bf16 tells no rate below 1/256 from none."""
    if x.dtype in _FINE and not isinstance(p, Tensor):
        return kernel(x, p, **options)
    if isinstance(p, Tensor):
        return x.copy_(torch.bernoulli(p.to(x.device).expand(x.shape).float(), **options))
    return x.copy_(torch.empty_like(x, dtype=torch.float32).bernoulli_(p, **options))


def bernoulli(kernel: Kernel, x: Tensor, *p: float, **options: Any) -> Tensor:
    is_coarse = x.dtype not in _FINE
    return kernel(x.float() if is_coarse else x, *p, **options).to(x.dtype)


def randperm(n: int, *, device: Any, dtype: Any = None, **_: Any) -> Tensor:
    """XLA's own ignores the seed."""
    return torch.randint(2**31 - 1, (n,), device=device).argsort().to(dtype or torch.int64)
