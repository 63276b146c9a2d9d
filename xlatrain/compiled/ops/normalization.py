"""Corrections of normalization. torch_xla builds layer, group and instance norm on batch norm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xlatrain.compiled.ops.arithmetic import HALVES
from xlatrain.compiled.ops.kernels import Kernel, aten, decomposed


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
    from xlatrain.backends.xla.runtime import multiplies_in_bf16

    is_convolved = x.grad_fn is not None and x.grad_fn.name().startswith("Convolution")
    return x.dtype in HALVES or (is_convolved and multiplies_in_bf16())


def batch_norm(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """XLA's autocast would widen the result, where PyTorch's keeps the input's precision."""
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
