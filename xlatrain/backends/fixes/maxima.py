"""Keeping NaN in maxima and minima, where XLA's compiler for the CPU would drop it.

The trainer's workers start with a flag that stops the compiler from doing so. In a user's own
process XLA has read its flags by the time that a step is compiled.
"""

import math
from typing import Any

import torch
from torch import Tensor

from xlatrain.backends.fixes.kernels import Kernel
from xlatrain.trees import tensors_in


def by_value(kernel: Kernel, *args: Any) -> Tensor:
    """For an operation such as `maximum`, which is NaN wherever an operand is."""
    result = kernel(*args)
    for operand in tensors_in(args):
        result = _with_nan(result, operand.isnan().to(result.device))
    return result


def over_values(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """For a reduction or a pooling. The same operation on marks finds where NaN belongs."""
    mark = -1 if "min" in kernel.operation.name() or "amin" in args[4:] else 1
    marks = [_marks(value, mark) for value in args]
    result, marked = kernel(*args, **kwargs), kernel(*marks, **kwargs)
    if isinstance(result, Tensor):
        return _with_nan(result, marked == mark)
    return _with_nan(result[0], marked[0] == mark), result[1]


def scattered(kernel: Kernel, *args: Any, **kwargs: Any) -> Tensor:
    compares = args[4] in ("amax", "amin")
    return over_values(kernel, *args, **kwargs) if compares else kernel(*args, **kwargs)


def _marks(value: Any, mark: int) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.isnan().to(value.dtype) * mark if is_float else value


def _with_nan(values: Tensor, is_nan: Tensor) -> Tensor:
    # Added, so that the gradient passes as it would have.
    return values + torch.where(is_nan, math.nan, -0.0).to(values.dtype)
