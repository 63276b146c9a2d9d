"""The fixes that depend on whether PyTorch/XLA compiles for the CPU or for a TPU."""

import os
import re
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xlatrain.backends.fixes import convolution
from xlatrain.backends.fixes.arithmetic import HALVES
from xlatrain.backends.fixes.kernels import Kernel, decomposed
from xlatrain.backends.xla.runtime import lowers_for_cpu, multiplies_in_bf16
from xlatrain.trees import tensors_in


def would_drop_nan(*args: Any) -> bool:
    has_floats = any(tensor.is_floating_point() for tensor in tensors_in(args))
    return has_floats and _has_fast_maxima() and lowers_for_cpu()


@cache
def _has_fast_maxima() -> bool:
    given = re.findall(r"--xla_cpu_enable_fast_min_max=(\w+)", os.getenv("XLA_FLAGS", ""))
    return given[-1:] != ["false"]


def native_batch_norm(
    kernel: Kernel,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """XLA's variance is biased, and is E[x²] - E[x]² in the input's own precision.

    In evaluation mode it has no backward pass.
    """
    if not training or not x.numel():
        arguments = weight, bias, running_mean, running_var, training, momentum, eps
        return decomposed(kernel, x, *arguments)
    if _is_coarse(x):
        centered, center = x.float(), None
    else:
        center = x.detach().mean([0, *range(2, x.ndim)], keepdim=True)
        centered = x - center
    weight, bias = (t if t is None else t.to(centered.dtype) for t in (weight, bias))
    # With a momentum of 1, this is given the batch's variance.
    variance = None if running_var is None else centered.new_zeros(x.shape[1])
    output, mean, inverse_deviation = kernel(centered, weight, bias, None, variance, True, 1, eps)
    mean = mean.detach() if center is None else mean.detach() + center.flatten()
    if running_mean is not None:
        running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
    if running_var is not None and variance is not None:
        count = x.numel() // x.shape[1]
        running_var.copy_(
            running_var * (1 - momentum) + variance * (momentum * count / (count - 1))
        )
    return output.to(x.dtype), mean, inverse_deviation


def _is_coarse(x: Tensor) -> bool:
    """Whether `x` has bf16's precision, too little for fp32's squares to lose any of it.

    Centering it would cost a pass over the memory for nothing.
    """
    is_convolved = x.grad_fn is not None and x.grad_fn.name().startswith("Convolution")
    return x.dtype in HALVES or (is_convolved and multiplies_in_bf16())


def resize(kernel: Kernel, x: Tensor, size: list[int], *args: Any) -> Tensor:
    """XLA's ignores what `scale_factor` rounds away, and has a backward pass only on a TPU."""
    scales = [scale for scale in args if isinstance(scale, float)]
    is_whole = all(old * s == new for old, s, new in zip(x.shape[2:], scales, size, strict=False))
    if is_whole and not lowers_for_cpu():
        return kernel(x, size, *args)
    return decomposed(kernel, x, size, *args)


def conv2d(*args: Any, **kwargs: Any) -> torch.Tensor:
    return (convolution.conv2d if lowers_for_cpu() else F.conv2d)(*args, **kwargs)
