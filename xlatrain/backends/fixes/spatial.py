"""Fixes of pooling and resizing."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xlatrain.backends.fixes.kernels import Kernel, aten


def max_pool(kernel: Kernel, x: Tensor, *args: Any) -> Tensor:
    """torch_xla's has a backward pass that autograd cannot see through.

    This compiles to the same program, as only a second-order gradient reads the indices.
    """
    name = kernel.operation.overloadpacket.__name__.lstrip("_")
    return getattr(aten, f"{name}_with_indices")(x, *args)[0]


def max_pool_backward(kernel: Kernel, gradient: Tensor, x: Tensor, *args: Any) -> Tensor:
    """TorchTPU's cannot be differentiated."""
    if not (torch.is_grad_enabled() and gradient.requires_grad):
        return kernel(gradient, x, *args)
    axes = len(args[0])
    indices = getattr(aten, f"max_pool{axes}d_with_indices")(x.detach(), *args)[1].flatten(-axes)
    spread = torch.zeros_like(x).flatten(-axes).scatter_add(-1, indices, gradient.flatten(-axes))
    return spread.view(x.shape)


def max_pool_with_indices(kernel: Kernel, x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """For a window of nothing but -inf, XLA's index is out of range. PyTorch's is the first."""
    values, indices = kernel(x, *args)
    if x.is_floating_point():
        indices = kernel(x.detach().clamp(min=torch.finfo(x.dtype).min), *args)[1]
    return values, indices


def with_long_indices(kernel: Kernel, *args: Any) -> tuple[Tensor, Tensor]:
    """XLA's indices claim 64 bits and have 32, which shows in what is computed from them."""
    values, indices = kernel(*args)
    return values, indices + torch.zeros(indices.shape, dtype=torch.int64, device=indices.device)


def pool_keeping_infinity(kernel: Kernel, x: Tensor, *args: Any) -> Any:
    """TorchTPU's maximum of nothing but -inf is the lowest finite number.

    Inputs that really are that number move up by a rounding step, so no second pooling is needed.
    """
    if not x.is_floating_point():
        return kernel(x, *args)
    limits = torch.finfo(x.dtype)
    step = limits.max * limits.eps / 2
    result = kernel(x + (x == limits.min).to(x.dtype) * step, *args)
    values = result if isinstance(result, Tensor) else result[0]
    values = values + torch.where(values == limits.min, -math.inf, 0).to(x.dtype)
    return values if isinstance(result, Tensor) else (values, result[1])


def average_pool(
    kernel: Kernel,
    x: Tensor,
    size: list[int],
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """XLA ignores `divisor_override`, and with `ceil_mode` has no backward pass."""
    options = size, stride, padding, ceil_mode, count_include_pad
    if divisor_override is None and not ceil_mode:
        return kernel(x, *options)
    axes = 3 if kernel.operation is aten.avg_pool3d.default else 2
    size, stride, padding = (list(v) * (axes // len(v)) for v in (size, stride or size, padding))
    windows = kernel.operation(torch.empty(x.shape, device="meta"), *options).shape[-axes:]
    around = [side for width in reversed(padding) for side in (width, width)]

    def pooled(padded: Tensor) -> Tensor:
        reach = [
            (n - 1) * step + width for n, step, width in zip(windows, stride, size, strict=True)
        ]
        lacking = [max(0, end - has) for end, has in zip(reach, padded.shape[-axes:], strict=True)]
        return kernel(
            F.pad(padded, [side for n in reversed(lacking) for side in (0, n)]), size, stride
        )

    means = pooled(F.pad(x, around))
    if divisor_override is not None:
        return means * (math.prod(size) / divisor_override)
    return means / pooled(F.pad(x.new_ones(1, *x.shape[-axes:]), around, value=count_include_pad))
