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


def is_uneven(x: Tensor, size: list[int]) -> bool:
    """Whether adaptive pooling to `size` has windows that overlap, or differ in length."""
    pairs = zip(x.shape[-len(size) :], size, strict=True)
    return x.numel() > 0 and all(size) and any(old % new for old, new in pairs)


def adaptive_average_pool(_: Kernel, x: Tensor, size: list[int]) -> Tensor:
    for axis, count in enumerate(size, x.ndim - len(size)):
        places, is_inside = _windows(x.shape[axis], count)
        windows = _take(x.movedim(axis, -1), places).masked_fill((~is_inside).to(x.device), 0)
        x = (windows.sum(-1) / is_inside.sum(-1).to(x.device, x.dtype)).movedim(-1, axis)
    return x


def adaptive_max_pool(_: Kernel, x: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
    pooled = x.shape[-len(size) :]
    indices = torch.arange(pooled.numel(), device=x.device).view(pooled).expand(x.shape)
    # From the last axis to the first, so that of equal values the first one wins.
    for axis, count in reversed(list(enumerate(size, x.ndim - len(size)))):
        places = _windows(x.shape[axis], count)[0]
        x, indices = (_take(tensor.movedim(axis, -1), places) for tensor in (x, indices))
        best = x.argmax(-1, keepdim=True)
        x, indices = (t.gather(-1, best).squeeze(-1).movedim(-1, axis) for t in (x, indices))
    return x, indices


def _windows(length: int, count: int) -> tuple[Tensor, Tensor]:
    """A row of places for each window, filled up with its last, and which of them are its own."""
    numbers = torch.arange(count)[:, None]
    starts, ends = numbers * length // count, ((numbers + 1) * length + count - 1) // count
    places = starts + torch.arange(int((ends - starts).max()))
    return places.minimum(ends - 1), places < ends


def _take(x: Tensor, places: Tensor) -> Tensor:
    return x.index_select(-1, places.flatten().to(x.device)).unflatten(-1, places.shape)
