"""Fixes of `einsum` and of linear algebra."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xlatrain.backends.fixes.kernels import Kernel, aten, decomposed
from xlatrain.backends.products import kept_as_product
from xlatrain.trees import shapes


def einsum(kernel: Kernel, equation: str, operands: Sequence[Tensor], **options: Any) -> Tensor:
    """torch_xla's has no second-order gradient, but a plain product is one XLA operation in it."""
    match = re.fullmatch(r"(\w+),(\w+)->(\w*)", equation.replace(" ", ""))
    if match and _is_plain_product(match[1], match[2], match[3], operands):
        return _Product.apply(*match.groups(), *operands)
    return decomposed(kernel, equation, operands, **options)


def _is_plain_product(left: str, right: str, out: str, operands: Sequence[Tensor]) -> bool:
    """Whether each gradient is such a product too: no trace, lone sum or broadcast."""
    first, second = operands
    sizes = {*zip(left, first.shape, strict=False), *zip(right, second.shape, strict=False)}
    return (
        first.is_floating_point()
        and first.dtype == second.dtype
        and (len(left), len(right)) == (first.ndim, second.ndim)
        and all(len(set(letters)) == len(letters) for letters in (left, right, out))
        and all((left + right + out).count(letter) > 1 for letter in left + right + out)
        and len(sizes) == len(set(left + right))
        and len(out) > 0
    )


def _grows_as_scores_do(left: str, right: str, out: str, operands: Sequence[Tensor]) -> bool:
    """Whether it is a batched product that is larger than both operands, which `remat` drops."""
    sizes = dict(zip(left + right, (*operands[0].shape, *operands[1].shape), strict=True))
    is_batched = bool(set(left) & set(right) & set(out))
    return is_batched and math.prod(sizes[letter] for letter in out) > max(
        operand.numel() for operand in operands
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: str, right: str, out: str, *operands: Tensor) -> Tensor:
        context.letters = left, right, out
        context.save_for_backward(*operands)
        equation = f"{left},{right}->{out}"
        product = partial(aten.einsum.default._op_dk, torch.DispatchKey.XLA, equation, operands)
        if _grows_as_scores_do(left, right, out, operands):
            return product()
        return kept_as_product(lambda: [product()], (equation, *shapes(operands)))[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        (left, right, out), (first, second) = context.letters, context.saved_tensors
        by_first = _Product.apply(out, right, left, gradient, second)
        return None, None, None, by_first, _Product.apply(left, out, right, first, gradient)


def autocast_by_hand(
    loss: Callable[..., Tensor], x: Tensor, head: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """For `linear_cross_entropy` in chunks, which is one node of a graph and sees no autocast."""
    if kwargs.get("options") is not None and torch.is_autocast_enabled(x.device.type):
        dtype, bias = torch.get_autocast_dtype(x.device.type), kwargs.get("linear_bias")
        x, head = x.to(dtype), head.to(dtype)
        kwargs["linear_bias"] = None if bias is None else bias.to(dtype)
    return loss(x, head, *args, **kwargs)


def vdot(_: Kernel, first: Tensor, second: Tensor) -> Tensor:
    """Spectral norm needs it, and XLA has none."""
    return (first.conj() * second).sum()


def is_not_one_real_matrix(x: Tensor, *_: Any) -> bool:
    return x.ndim > 2 or x.is_complex() or not x.numel()


def inverse(kernel: Kernel, matrix: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """XLA gives a status for each value, and PyTorch one for each matrix."""
    return kernel(matrix, **options)[0], matrix.new_zeros(matrix.shape[:-2], dtype=torch.int32)


def slogdet(kernel: Kernel, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """XLA's does not keep the factors that PyTorch's backward pass needs."""
    return _LogDeterminant.apply(matrix)


class _LogDeterminant(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, matrix: Tensor) -> tuple[Tensor, Tensor]:
        sign, logarithm, _, _ = aten._linalg_slogdet(matrix)
        context.save_for_backward(matrix)
        context.mark_non_differentiable(sign)
        return sign, logarithm

    @staticmethod
    def backward(context: Any, _: Tensor, gradient: Tensor) -> Tensor:
        return gradient[..., None, None] * torch.linalg.inv(context.saved_tensors[0]).mT


def cell_with_biases(
    kernel: Kernel, gates: Tensor, hidden_gates: Tensor, state: Tensor, *biases: Tensor | None
) -> Any:
    """PyTorch cannot trace a fused recurrent cell that has none."""
    if not biases or biases[0] is None:
        biases = (gates.new_zeros(gates.shape[1]),) * 2
    return kernel(gates, hidden_gates, state, *biases)


def scaled_addmm(
    kernel: Kernel, x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """PyTorch/XLA's takes no factors, and Muon gives it both. TorchTPU's is less exact."""
    if (alpha == 1 and beta == 1) or not x.is_floating_point():
        return kernel(x, left, right, beta=beta, alpha=alpha)
    wide = torch.promote_types(x.dtype, torch.float32)  # Or the factors would be rounded to bf16.
    product = alpha * (left @ right).to(wide)
    # With a factor of 0, PyTorch ignores NaN in `x`.
    added = beta * x.to(wide) if beta else x.masked_fill(torch.ones_like(x, dtype=torch.bool), 0)
    return (product + added).to(x.dtype)
