"""Attention by TorchTPU's own kernel, and the trial that it must pass first."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from xlatrain.backends import load_backend
from xlatrain.backends.torch_tpu.backend import outside_any_trace
from xlatrain.errors import first_line
from xlatrain.tpu.splash import SAMPLED_QUERIES, TOLERANCE
from xlatrain.trees import Tensors

Attend = Callable[..., Tensor]
# For fp32 under `matmul_precision: highest`, which a kernel that rounds to bf16 must not pass.
_TIGHT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Call:
    """All that decides which kernel TorchTPU writes for a call without dropout."""

    # Of the queries, the keys and the values.
    shapes: tuple[torch.Size, ...]
    dtype: torch.dtype
    mask: tuple[torch.Size, torch.dtype] | None
    is_causal: bool
    scale: float | None
    enabled: tuple[bool, ...]
    precision: str

    @classmethod
    def of(
        cls, inputs: Tensors, mask: Tensor | None, is_causal: bool, scale: float | None
    ) -> "Call":
        shapes = tuple(tensor.shape for tensor in inputs)
        masked = None if mask is None else (_in_4d(mask).shape, mask.dtype)
        precision = torch.get_float32_matmul_precision()
        return cls(shapes, inputs[0].dtype, masked, is_causal, scale, enabled_kernels(), precision)


def enabled_kernels() -> tuple[bool, ...]:
    """The switches of `sdpa_kernel` that TorchTPU reads. On the CPU plugin all start off."""
    switches = torch.backends.cuda
    overrideable = torch._C._get_overrideable_sdp_enabled()
    return switches.flash_sdp_enabled(), switches.mem_efficient_sdp_enabled(), overrideable


def expanded(mask: Tensor, queries: int, keys: int) -> Tensor:
    """With a row for each query. Given one for all, TorchTPU 0.2.0's kernel reads past its end."""
    return mask.expand(*mask.shape[:-2], queries, keys).contiguous()


def plain_attention(
    inputs: Tensors, mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> Tensor:
    """PyTorch's own. For `SDPBackend.MATH`, TorchTPU has a form with no second derivative."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=inputs[0].dtype).masked_fill(~mask, -math.inf)
    attend = torch.ops.aten._scaled_dot_product_attention_math
    return attend(*inputs, mask, dropout, is_causal, scale=scale, enable_gqa=_is_grouped(inputs))[0]


def kernel_attention(
    attend: Attend, inputs: Tensors, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """`attend` is TorchTPU's operation. A query that may see no key gives zeros, as in PyTorch."""
    query, key, value = (tensor.contiguous() for tensor in inputs)  # As in the trial.
    attend = partial(attend, query, key, value, scale=scale, enable_gqa=_is_grouped(inputs))
    if mask is None:
        return attend(is_causal=is_causal)
    # A kernel's gradients are wrong for a row that is all hidden, so it is shown none.
    mask = _in_4d(mask)
    if mask.dtype == torch.bool:
        has_keys = mask.any(-1, keepdim=True)
        mask = mask | ~has_keys
    else:
        shift = mask.amax(-1, keepdim=True)  # Softmax ignores it.
        has_keys = shift != -math.inf
        mask = torch.where(has_keys, mask - shift, 0)
    return attend(expanded(mask, query.shape[2], key.shape[2])).masked_fill(~has_keys, 0)


@cache
def find_fault(call: Call) -> str | None:
    """Why the kernel cannot be used for `call`, if it cannot. It may be asked in a trace."""
    try:
        error = outside_any_trace(partial(trial, call, F.scaled_dot_product_attention))
    except RuntimeError as failure:
        return f"it does not compile ({first_line(failure)})"
    is_exact = call.dtype == torch.float32 and call.precision == "highest"
    if error <= (_TIGHT_TOLERANCE if is_exact else TOLERANCE):
        return None
    return f"in its trial it differs from plain attention by {error:.2%}"


def trial(call: Call, attend: Attend) -> float:
    """Run `attend` on noise, and give its worst head's error against plain attention on the host.

    That is the largest relative error of the output and the three gradients, at some queries.
    """
    backend, generator = load_backend("torch_tpu"), torch.Generator().manual_seed(0)
    (rows, heads, queries, width), (_, _, keys, _), (*_, value_width) = call.shapes
    places = torch.linspace(0, queries - 1, min(queries, SAMPLED_QUERIES)).round().long()

    def noise(*shape: int, size: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator) * size).bfloat16().to(call.dtype)

    sizes = width**-0.5 / call.scale if call.scale else 1.0, 1.0, 1.0  # Scores of about 1.
    inputs = [noise(*shape, size=size) for shape, size in zip(call.shapes, sizes, strict=True)]
    gradient = torch.zeros(rows, heads, queries, value_width, dtype=call.dtype)
    gradient[:, :, places] = noise(rows, heads, len(places), value_width)
    mask = None if call.mask is None else _uneven_mask(*call.mask, generator)

    leaves, given, incoming = backend.upload((inputs, mask, gradient))
    by_kernel = partial(
        kernel_attention, attend, mask=given, is_causal=call.is_causal, scale=call.scale
    )
    found = backend.download(_with_gradients(by_kernel, leaves, incoming))
    found[:2] = (tensor[:, :, places] for tensor in found[:2])

    if call.is_causal:
        mask = places[:, None] >= torch.arange(keys)
    elif mask is not None:
        mask = mask.expand(-1, -1, queries, keys)[:, :, places]
        mask = mask.float() if mask.is_floating_point() else mask

    def plainly(tensors: Tensors) -> Tensor:
        return plain_attention(tensors, mask, 0.0, False, call.scale)

    sampled = [tensor.float() for tensor in (inputs[0][:, :, places], *inputs[1:])]
    right = _with_gradients(plainly, sampled, gradient[:, :, places].float())
    return max(map(_error, found, right))


def _uneven_mask(shape: torch.Size, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Each row shows a stretch of keys with gaps in it, but the last of several shows none."""
    keys, column = torch.arange(shape[-1]), (*shape[:-1], 1)
    start, stop = torch.randint(shape[-1], (2, *column), generator=generator).sort(0).values
    shown = (keys >= start) & (keys <= stop) & (keys % 7 != 3) | (keys == start)
    mask, hidden = shown, 0.0
    if dtype != torch.bool:  # A bias, with both of the usual ways to hide a key.
        bias, hidden = torch.randn(shape[-1], generator=generator).to(dtype), -math.inf
        lowest = torch.tensor([hidden, torch.finfo(dtype).min], dtype=dtype)
        mask = torch.where(shown, bias, lowest[start % 2])
    if math.prod(column) > 1:
        mask[-1, -1, -1] = hidden
    return mask


def _with_gradients(
    attend: Callable[[Tensors], Tensor], inputs: Tensors, gradient: Tensor
) -> Tensors:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.autograd.set_multithreading_enabled(False):
        output = attend(leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, gradient)]


def _error(found: Tensor, right: Tensor) -> float:
    """That of the worst head. A gradient may be all zeros, as where a query has one key."""
    errors = (found - right).norm(dim=(2, 3)) / right.norm(dim=(2, 3)).clamp(min=1)
    return errors.nan_to_num(math.inf, math.inf).max().item()


def _is_grouped(inputs: Tensors) -> bool:
    return inputs[0].shape[1] != inputs[1].shape[1]


def _in_4d(mask: Tensor) -> Tensor:
    return mask[(None,) * (4 - mask.ndim)]
