"""Fixes of operations that work value by value."""

import math
from typing import Any

import torch
from torch import Tensor

from xlatrain.backends.fixes.kernels import Kernel, aten, decomposed, unfixed

HALVES = (torch.bfloat16, torch.float16)


def promoted(kernel: Kernel, *args: Any, **kwargs: Any) -> Tensor:
    """Promote and broadcast the two operands first, which the kernel does not do."""
    first, second = args[:2]
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return kernel(*torch.broadcast_tensors(*_operands(first, second)), *args[2:], **kwargs)
    dtype = torch.result_type(first, second)
    operands = (v.to(dtype) if isinstance(v, Tensor) else v for v in (first, second))
    return kernel(*operands, *args[2:], **kwargs)


def in_floats(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Convert integers and bools to floats first, for an operation on real numbers."""
    floats = (v.float() if isinstance(v, Tensor) and is_whole(v) else v for v in args)
    return kernel(*floats, **kwargs)


def is_whole(x: Tensor, *_: Any) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _operands(first: Any, second: Any) -> list[Tensor]:
    """Tensors or numbers, as tensors on the device and of the type that PyTorch promotes to."""
    device = next(v.device for v in (first, second) if isinstance(v, Tensor) and not v.is_cpu)
    like: dict[str, Any] = {"device": device, "dtype": torch.result_type(first, second)}
    return [
        v.to(**like) if isinstance(v, Tensor) else torch.full((), v, **like)
        for v in (first, second)
    ]


def floor_divide(kernel: Kernel, dividend: Any, divisor: Any) -> Tensor:
    return divide(kernel, dividend, divisor, rounding_mode="floor")


def divide(kernel: Kernel, dividend: Any, divisor: Any, *, rounding_mode: str | None) -> Tensor:
    """XLA rounds a quotient taken in fp32, which holds integers only up to 2^24."""
    if rounding_mode is None:
        return dividend / divisor
    dividend, divisor = (operand.detach() for operand in _operands(dividend, divisor))
    if dividend.is_floating_point() and rounding_mode == "trunc":
        return (dividend / divisor).trunc()
    rest = dividend.fmod(divisor)
    if dividend.is_floating_point():
        exact = ((dividend - rest) / divisor).round()
        quotient = torch.where(divisor == 0, dividend / divisor, exact)
    else:
        quotient = _divide_exactly(dividend.long() - rest.long(), divisor.long()).to(rest.dtype)
    if rounding_mode == "trunc":
        return quotient
    return torch.where(_have_opposite_signs(rest, divisor), quotient - 1, quotient)


def _divide_exactly(multiple: Tensor, divisor: Tensor) -> Tensor:
    """Long division: each round finds some 22 more bits of the quotient."""
    quotient = torch.zeros_like(multiple)
    for _ in range(3):
        part = (multiple.float() / divisor.float()).round().long()
        quotient, multiple = quotient + part, multiple - part * divisor
    return quotient


def _have_opposite_signs(first: Tensor, second: Tensor) -> Tensor:
    return ((first < 0) & (second > 0)) | ((first > 0) & (second < 0))


def xlogy(_: Kernel, first: Any, second: Any) -> Tensor:
    """Put a Python number on the device first, as XLA's kernel leaves it on the CPU."""
    return torch.xlogy(*_operands(first, second))


def power(kernel: Kernel, base: Any, exponent: Any) -> Tensor:
    """To a negative whole power XLA takes every integer but 1 to 0, and -1 should keep its size."""
    result = kernel(base, exponent)
    if not is_whole(result) or result.dtype in (torch.bool, torch.uint8):
        return result
    base, exponent = _operands(base, exponent)
    return torch.where(base == -1, 1 - 2 * (exponent & 1), result)


def elu_backward(kernel: Kernel, *args: Any) -> Tensor:
    """XLA takes the input for the output. From 0 up, the second derivative must be 0."""
    *others, x = args
    return decomposed(kernel, *others, torch.where(x < 0, x, x.detach().sign()))


def celu(_: Kernel, x: Tensor, alpha: float = 1.0) -> Tensor:
    """torch_xla's turns NaN into 0, and TorchTPU's divides positive values by `alpha`."""
    return torch.where(x < 0, alpha * (torch.where(x < 0, x, 0) / alpha).expm1(), x)


def remainder(kernel: Kernel, dividend: Tensor, divisor: Tensor) -> Tensor:
    """XLA's is NaN for an infinite divisor."""
    unbounded = torch.where(_have_opposite_signs(dividend, divisor), divisor, dividend)
    return torch.where(divisor.isinf() & dividend.isfinite(), unbounded, kernel(dividend, divisor))


def fmod(_: Kernel, dividend: Any, divisor: Any) -> Tensor:
    """TorchTPU's takes a Python number in double precision, and no bools."""
    return unfixed(aten.fmod.Tensor)(*_operands(dividend, divisor))


def remainder_by_fmod(_: Kernel, dividend: Any, divisor: Any) -> Tensor:
    """TorchTPU's rounds a quotient first, so 1 % 0.1 is 0 where PyTorch's is nearly 0.1."""
    dividend, divisor = _operands(dividend, divisor)
    rest = dividend.detach().fmod(divisor.detach())
    rest = torch.where(_have_opposite_signs(rest, divisor), rest + divisor.detach(), rest)
    if not (dividend.requires_grad or divisor.requires_grad):
        return rest
    # Both are zeros, which carry the gradients.
    first, second = ((t - t.detach()).nan_to_num() for t in (dividend, divisor))
    return rest + first - second * (dividend // divisor).nan_to_num(0, 0, 0)


def keeping_nan(kernel: Kernel, x: Tensor, *args: Any) -> Tensor:
    """XLA's turns NaN into a number, which would hide a run's divergence."""
    return torch.where(x.isnan(), x, kernel(x, *args))


def clamp(kernel: Kernel, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """For a bound that is not given, XLA takes the last finite number."""
    if is_whole(x):
        return kernel(x, min, max)
    return kernel(x, -math.inf if min is None else min, math.inf if max is None else max)


def threshold(_: Kernel, x: Tensor, threshold: Any, value: Any) -> Tensor:
    """XLA's turns NaN into `value`."""
    return torch.where(x <= threshold, x.new_full((), value), x)


def log_sigmoid(kernel: Kernel, x: Tensor) -> Tensor:
    """XLA's is NaN at -inf."""
    return torch.where(x == -math.inf, x, kernel(x))


def sign(kernel: Kernel, x: Tensor) -> Tensor:
    """Give 0 for NaN, as PyTorch does."""
    return torch.where(x.isnan(), 0, kernel(x)) if x.is_floating_point() else kernel(x)
