"""Fixes of random draws."""

from typing import Any

import torch
from torch import Tensor

from xlatrain.backends.fixes.kernels import Kernel, aten, unfixed

_FINE = (torch.float32, torch.float64)
_STEPS, _MANY_ROWS, _SMALL_CHANCE = 128, 1024, 0.04


def bernoulli_(kernel: Kernel, x: Tensor, p: Any = 0.5, **options: Any) -> Tensor:
    """XLA draws in the result's own type, and in bf16 every chance is a multiple of 1/128."""
    if isinstance(p, Tensor):
        return x.copy_(torch.bernoulli(p.to(x.device).expand(x.shape).float(), **options))
    if x.dtype in _FINE:
        return kernel(x, p, **options)
    rows = x.shape[:-1]
    if x.dtype != torch.bfloat16 or rows.numel() < _MANY_ROWS or min(p, 1 - p) < _SMALL_CHANCE:
        return x.copy_(torch.empty_like(x, dtype=torch.float32).bernoulli_(p, **options))
    # Twice the random bits would slow a transformer on a TPU by a twelfth. So each row rounds the
    # chance up or down, at random, and each value's chance is still `p`.
    below, excess = divmod(p * _STEPS, 1)
    up = x.new_empty((*rows, 1), dtype=torch.float32).bernoulli_(excess, **options)
    chances = ((below + up) / _STEPS).bfloat16().expand(x.shape)
    return x.copy_(unfixed(aten.bernoulli.default)(chances, **options))


def bernoulli(kernel: Kernel, x: Tensor, *p: float, **options: Any) -> Tensor:
    is_coarse = x.dtype not in _FINE
    return kernel(x.float() if is_coarse else x, *p, **options).to(x.dtype)


def native_dropout(kernel: Kernel, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, ...]:
    """TorchTPU draws in the input's own type too."""
    if x.dtype in _FINE:
        return kernel(x, p, train)
    output, mask = kernel(x.float(), p, train)
    return output.to(x.dtype), mask


def normal(_: Kernel, mean: Any, std: Tensor, **options: Any) -> Tensor:
    """TorchTPU's reads `std` on the host, and in a trace waits for it for ever."""
    noise = torch.empty_like(mean + std).normal_(**options)
    return (mean + std * noise).detach()


def randperm(n: int, *, device: Any, dtype: Any = None, **_: Any) -> Tensor:
    """XLA's own ignores the seed."""
    return torch.randint(2**31 - 1, (n,), device=device).argsort().to(dtype or torch.int64)
