"""Fixes of sums, products and norms."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from xlatrain.backends.fixes.arithmetic import HALVES, is_whole
from xlatrain.backends.fixes.kernels import Kernel, aten, unfixed

_MAX_MODE = 2  # Of `embedding_bag`.


def accumulated(kernel: Kernel, x: Tensor, *args: Any, dtype: Any = None) -> Tensor:
    """XLA adds and multiplies in the input's type, where PyTorch upcasts integers and bools."""
    return kernel(x.to(dtype or (torch.int64 if is_whole(x) else x.dtype)), *args)


def by_doubling(kernel: Kernel, x: Tensor, dim: int) -> Tensor:
    """`cumsum` or `cumprod`, for XLA's CPU plugin, which cannot compile TorchTPU's scan."""
    is_sum = kernel.operation is aten.cumsum.default
    total = torch.atleast_1d(x.float() if x.dtype in HALVES else x.clone()).movedim(dim, -1)
    for power in range(max(total.shape[-1] - 1, 0).bit_length()):
        earlier = F.pad(total[..., : -(2**power)], (2**power, 0), value=0 if is_sum else 1)
        total = total + earlier if is_sum else total * earlier
    return total.movedim(-1, dim).reshape(x.shape).to(x.dtype)


def in_fp32(kernel: Kernel, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """XLA would keep a running sum in half precision, where 256 + 1 is 256."""
    dtype = kwargs.get("dtype") or x.dtype
    if dtype not in HALVES:
        return kernel(x, *args, **kwargs)
    kwargs.pop("dtype", None)
    return tree_map(lambda result: result.to(dtype), kernel(x.float(), *args, **kwargs))


def norm(
    _: Kernel, x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """XLA's has the same formula for every `p`, 0 and infinity too."""
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim, dtype=dtype)


def vector_norm(
    kernel: Kernel,
    x: Tensor,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    """XLA's takes no complex numbers, and of infinite order has NaN in its second derivative."""
    x = x.to(dtype or x.dtype)
    if math.isinf(ord):
        return (torch.amax if ord > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    return kernel(x.abs() if x.is_complex() else x, ord, dim or None, keepdim)


def over_all(kernel: Kernel, x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    """XLA takes an empty list of dimensions for none, and PyTorch for all."""
    return kernel(x, dim or list(range(x.ndim)), keepdim)


def extreme(kernel: Kernel, x: Tensor, *args: Any) -> Any:
    """XLA starts from the last finite number, so the largest of -inf and -inf is finite."""
    result = kernel(x, *args)
    if not x.is_floating_point():
        return result
    bound = -math.inf if "max" in kernel.operation.name() else math.inf
    values = result if isinstance(result, Tensor) else result[0]
    dims, *keepdim = args or [None]
    values = torch.where((x == bound).all(None if dims == [] else dims, *keepdim), bound, values)
    return values if isinstance(result, Tensor) else (values, result[1])


def finite_amax(x: Tensor) -> Tensor:
    """The largest along the last axis, which is kept, without the second pass of `extreme`.

    It may be finite where all are -inf.
    """
    return unfixed(aten.amax.default)(x, [-1], True)


def place_of_extreme(kernel: Kernel, x: Tensor, *args: Any) -> Any:
    """To PyTorch a NaN is both the largest value and the smallest. XLA's indices pass over it."""
    if not x.is_floating_point():
        return kernel(x, *args)
    is_max = "max" in kernel.operation.name()
    if "arg" in kernel.operation.name():
        return kernel(torch.where(x.isnan(), math.inf if is_max else -math.inf, x.detach()), *args)
    return kernel(x, *args)[0], (torch.argmax if is_max else torch.argmin)(x, *args)


def largest_in_bags(
    kernel: Kernel,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """`embedding_bag` with no gradient, whose maximum XLA starts from 0."""
    if mode != _MAX_MODE or not indices.numel():
        options = sparse, per_sample_weights, include_last_offset, padding_idx
        return kernel(weight, indices, offsets, scale_grad_by_freq, mode, *options)
    indices, offsets, count = indices.long(), offsets.long(), len(offsets) - include_last_offset
    starts = indices.new_zeros(len(indices) + 1).index_add(0, offsets, torch.ones_like(offsets))
    # Padding goes to one more bag, which is dropped.
    bags = torch.where(indices == padding_idx, count, starts.cumsum(0)[:-1] - 1)
    rows = weight.index_select(0, indices)
    lowest = rows.new_full((count + 1, rows.shape[1]), -math.inf)
    largest = lowest.scatter_reduce(0, bags[:, None].expand_as(rows), rows, "amax")[:count]
    sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))[:count]
    return torch.where(sizes[:, None] > 0, largest, 0), bags, sizes, sizes.new_zeros(largest.shape)


def cummax(kernel: Kernel, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Of equal values XLA names the first, and PyTorch the last. XLA also passes over NaN."""
    x = x.movedim(dim, -1)
    places = torch.arange(x.shape[-1], device=x.device)
    follows_nan = x.isnan().cumsum(-1) > 0
    is_record = torch.where(follows_nan, x.isnan(), x == kernel(x.detach(), -1)[0])
    indices = kernel(torch.where(is_record, places, 0), -1)[0]
    return x.gather(-1, indices).movedim(-1, dim), indices.movedim(-1, dim)


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Of whole numbers, as transformers counts each expert's tokens. The host's kernel has none."""
    if not is_whole(input) or min >= max:
        return torch.histc(input, bins, min, max)
    values = input.reshape(-1, 1)
    places = ((values - min) * bins // (max - min)).clamp(max=bins - 1)
    is_in = (places == torch.arange(bins, device=input.device)) & (values <= max)
    return is_in.sum(0).to(input.dtype)


def count_nonzero(_: Kernel, x: Tensor, dim: Any = None) -> Tensor:
    """XLA counts in the input's type."""
    return (x != 0).sum(dim)


def logsumexp(_: Kernel, x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    """XLA gives NaN where the largest value is infinite, as in a row that is all masked."""
    top = x.detach().amax(dim, keepdim=True).nan_to_num(0, 0, 0)
    total = (x - top).exp().sum(dim, keepdim)
    return total.log() + top.reshape(total.shape)


def scatter_mean(
    kernel: Kernel, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **kwargs: Any
) -> Tensor:
    """TorchTPU rounds a mean of integers toward 0, and PyTorch rounds it down."""
    if reduce != "mean":
        return kernel(x, dim, index, source, reduce, **kwargs)
    total = kernel(x, dim, index, source, "sum", **kwargs)
    return total // kernel(torch.ones_like(x), dim, index, torch.ones_like(source), "sum", **kwargs)


def distances(_: Kernel, first: Tensor, second: Tensor, p: float, __: Any) -> Tensor:
    """XLA's `cdist` does not broadcast, and has no backward pass."""
    return torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), p, dim=-1)


def pairwise_distances(_: Kernel, rows: Tensor, p: float = 2) -> Tensor:
    """XLA's `pdist` is wrong where `p` is 0 or infinite."""
    first, second = torch.triu_indices(len(rows), len(rows), 1).to(rows.device)
    return torch.linalg.vector_norm(rows[first] - rows[second], p, dim=-1)
