"""Fixes of normalization. torch_xla builds layer, group and instance norm on batch norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xlatrain.backends.fixes.arithmetic import HALVES
from xlatrain.backends.fixes.kernels import Kernel, aten


def batch_norm(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """XLA's autocast would upcast the result, where PyTorch's keeps the input's precision."""
    with torch.autocast(x.device.type, enabled=False):
        return F.batch_norm(x, *args, **kwargs)


def weight_norm(_: Kernel, direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel that PyTorch would choose runs only on the CPU and CUDA."""
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def tracking_batch_norm(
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
    """TorchTPU's never moves the running statistics."""
    if not training or running_mean is None or running_var is None:
        return kernel(x, weight, bias, running_mean, running_var, training, momentum, eps)
    values = x.detach().to(running_mean.dtype)
    variance, mean = torch.var_mean(values, [0, *range(2, x.ndim)])
    running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
    running_var.copy_(running_var * (1 - momentum) + variance * momentum)
    return kernel(x, weight, bias, None, None, training, momentum, eps)


def in_one_type(kernel: Kernel, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """TorchTPU's takes no input in bf16 beside weights in fp32, which is what autocast gives it."""
    if all(a.dtype == x.dtype for a in args if isinstance(a, Tensor)):
        return kernel(x, *args)
    output, *statistics = kernel(
        x.float(), *(a.float() if isinstance(a, Tensor) else a for a in args)
    )
    return output.to(x.dtype), *statistics


def centered(kernel: Kernel, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """TorchTPU's variance is E[x²] - E[x]², in which a large mean cancels it."""
    is_batch_norm = kernel.operation is aten.native_batch_norm.default
    if x.dtype in HALVES or not x.numel() or (is_batch_norm and not args[4]):
        return kernel(x, *args)
    if kernel.operation is aten.native_group_norm.default:
        sets, dims = x.reshape(len(x), args[5], -1), [-1]
    else:
        sets, dims = x, [0, *range(2, x.ndim)] if is_batch_norm else [*range(-len(args[0]), 0)]
    center = sets.detach().mean(dims, keepdim=True)
    output, mean, inverse_deviation = kernel((sets - center).reshape(x.shape), *args)
    return output, mean + center.reshape(mean.shape), inverse_deviation
