"""Fixes for shapes that a runtime's kernels do not expect."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from xlatrain.backends.fixes.kernels import Kernel


def is_scalar(x: Tensor, *_: Any) -> bool:
    return x.ndim == 0


def any_empty(*args: Any) -> bool:
    return any(isinstance(argument, Tensor) and not argument.numel() for argument in args)


def as_vectors(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """PyTorch lets a scalar have a dimension 0 or -1."""
    wanted = kernel.operation(*tree_map_only(Tensor, _shape_only, args), **kwargs)
    found = kernel(*tree_map_only(Tensor, torch.atleast_1d, args), **kwargs)
    return tree_map(lambda result, like: result.reshape(like.shape), found, wanted)


def _shape_only(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def nll_loss(kernel: Kernel, scores: Tensor, target: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """For one example without a batch, on which XLA's crashes."""
    loss, total_weight = kernel(scores[None], target.reshape(1), *args)
    return loss.reshape(()), total_weight


def diagonal(kernel: Kernel, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """XLA's diagonals are right only in the last two dimensions."""
    return kernel(x.movedim((dim1, dim2), (-2, -1)), offset, -2, -1)


def diagonal_scatter(
    kernel: Kernel, x: Tensor, values: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    moved = kernel(x.movedim((dim1, dim2), (-2, -1)), values, offset, -2, -1)
    return moved.movedim((-2, -1), (dim1, dim2))


def diag_embed(
    kernel: Kernel, x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1
) -> Tensor:
    return kernel(x, offset, -2, -1).movedim((-2, -1), (dim1, dim2))


def pack(_: Kernel, padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """The batch sizes that XLA's gives are a tensor with no values. PyTorch packs row numbers."""
    numbers = torch.arange(padded.shape[0] * padded.shape[1]).view(padded.shape[:2])
    rows, batch_sizes = torch._pack_padded_sequence(numbers, lengths.cpu(), batch_first)
    return padded.flatten(0, 1).index_select(0, rows.to(padded.device)), batch_sizes


def index_put(kernel: Kernel, x: Tensor, indices: list[Tensor | None], *args: Any) -> Tensor:
    """TorchTPU's writes to the wrong places for indices that stand apart, as in `x[:, i, :, j]`."""
    is_mask = [index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices]
    is_indexed = [
        index is not None
        for index, mask in zip(indices, is_mask, strict=True)
        for _ in range(index.ndim if index is not None and mask else 1)
    ]
    dims = [dim for dim, indexed in enumerate(is_indexed) if indexed]
    if not dims or dims[-1] - dims[0] < len(dims):
        return kernel(x, indices, *args)
    front, given = list(range(len(dims))), [index for index in indices if index is not None]
    return kernel(x.movedim(dims, front).contiguous(), given, *args).movedim(front, dims)


def index_fill(kernel: Kernel, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """XLA's passes over a negative index, where PyTorch's counts from the end."""
    size = x.shape[dim] if x.ndim else 1
    return kernel(x, dim, torch.where(index < 0, index + size, index), value)


def crops(_: Tensor, padding: list[int]) -> bool:
    """Whether a padding takes values away on some side."""
    return min(padding) < 0
