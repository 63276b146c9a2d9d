"""Fixes for complex numbers, which torch_xla often takes for real ones."""

from typing import Any

import torch
from torch import Tensor

from xlatrain.backends.fixes.kernels import Kernel, aten


def any_complex(*args: Any) -> bool:
    return any(a.is_complex() if isinstance(a, Tensor) else isinstance(a, complex) for a in args)


def from_parts(_: Kernel, real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def polar(_: Kernel, length: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(length * angle.cos(), length * angle.sin())


def conjugate(_: Kernel, x: Tensor) -> Tensor:
    """Conjugate at once. PyTorch only sets a bit on the tensor, which is lost or applied twice."""
    return _Conjugate.apply(x)


class _Conjugate(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return aten._conj_copy(x)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient.conj()


def conjugate_by_parts(_: Kernel, x: Tensor) -> Tensor:
    """Conjugate at once on TorchTPU, for the same reason as `conjugate`."""
    return torch.complex(x.real, -x.imag)


def magnitude(_: Kernel, x: Tensor) -> Tensor:
    """XLA gives a complex number's `abs` a complex dtype."""
    square = torch.view_as_real(x).square().sum(-1)
    return torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt())


def angle(_: Kernel, x: Tensor) -> Tensor:
    return torch.atan2(x.imag, x.real)


def divide(_: Kernel, dividend: Any, divisor: Any) -> Tensor:
    """XLA drops the imaginary parts."""
    return dividend * (1 / divisor)


def by_parts(kernel: Kernel, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Apply a linear operation to the real and the imaginary parts separately."""
    return torch.complex(kernel(x.real, *args, **kwargs), kernel(x.imag, *args, **kwargs))


def either_part(kernel: Kernel, x: Tensor) -> Tensor:
    return kernel(x.real) | kernel(x.imag)


def convert(kernel: Kernel, x: Tensor, *, dtype: Any = None, **options: Any) -> Tensor:
    """To or from complex128, even on its way to the host, XLA keeps only the real part."""
    dtype = dtype or x.dtype
    if not dtype.is_complex or torch.complex128 not in (dtype, x.dtype):
        return kernel(x, dtype=dtype, **options)
    return by_parts(kernel, x, dtype=dtype.to_real(), **options)


def reinterpret(kernel: Kernel, x: Tensor) -> Tensor:
    """The result keeps a layout of the input's rank, and transposing it aborts the process."""
    result = kernel(x)
    return result.view(1, *result.shape).view(result.shape)
