"""Tensors whose values stay where they are, in a file or on the cores, until they are needed.

So a model that is larger than the host's memory can pass through it one tensor at a time.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

_aten, _CPU = torch.ops.aten, torch.device("cpu")
# What loaders do to rename, split and join weights. These give another `Deferred`.
_REARRANGING = {
    getattr(_aten, name)
    for name in (
        *("cat", "stack", "transpose", "t", "permute", "view", "_unsafe_view", "squeeze"),
        *("unsqueeze", "slice", "select", "split", "split_with_sizes", "unbind"),
    )
}
_COPYING = {_aten.detach, _aten.alias, _aten.clone}
_NEEDING_NO_VALUES = {_aten.empty_like, _aten.zeros_like, _aten.new_empty, _aten.new_zeros}
_LEAST_TRIMMED_BYTES = 4 * 2**20


class NotInMemory(RuntimeError):
    """Something tried to change a `Deferred` in place."""


class _Source(NamedTuple):
    read: Callable[[], torch.Tensor]
    dtype: torch.dtype


class Deferred(torch.Tensor):
    """A tensor on the CPU that holds no memory. Each use of its values calls `read` again.

    `read` gives the values in `stored_as`, by default `dtype`.
    """

    _source: _Source
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any,
        shape: Sequence[int],
        dtype: torch.dtype,
        read: Callable[[], torch.Tensor],
        stored_as: torch.dtype | None = None,
    ) -> "Deferred":
        tensor: Any = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        tensor._source = _Source(read, stored_as or dtype)
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = _converted(self, self.dtype)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        like = _deferred(value)
        torch.Tensor.data.__set__(self, like)  # type: ignore[attr-defined]
        self._source = like._source

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kind, kwargs, first = operation.overloadpacket, kwargs or {}, args[0]
        if operation._schema.is_mutable and isinstance(first, cls):
            # Only a parameter is sure to be no view, whose change its owner would miss.
            if not (kind is _aten.copy_ and isinstance(first, nn.Parameter)):
                raise NotInMemory(f"{operation} cannot change a tensor that is not in memory")
            first._source = _converted(_deferred(args[1].expand_as(first)), first.dtype)._source
            return first
        device = kwargs.get("device") or _CPU
        if kind in _NEEDING_NO_VALUES or device.type == "meta":
            return operation(_on_meta(first), *args[1:], **kwargs | {"device": device})
        if kind in _COPYING or (kind is _aten._to_copy and device.type == "cpu"):
            return _converted(first, kwargs.get("dtype") or first.dtype)
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if kind in _REARRANGING and all(isinstance(tensor, cls) for tensor in tensors):
            return _rearranged(operation, args, kwargs)
        args, kwargs = tree_map_only(cls, loaded, (args, kwargs))
        return operation(*args, **kwargs)


def loaded(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor with the same values."""
    return tensor._source.read().to(tensor.dtype) if isinstance(tensor, Deferred) else tensor


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """As `loaded`, but not upcast to a type that adds nothing to its values."""
    return tensor._source.read() if _is_exact(tensor) else loaded(tensor)  # type: ignore[attr-defined]


def replace_values(weight: nn.Parameter, values: torch.Tensor) -> None:
    """Make a parameter deferred, or ordinary again. Whatever refers to it still does."""
    replacement = nn.Parameter(values, weight.requires_grad)
    own = {key: value for key, value in vars(weight).items() if key not in ("_source", "_is_param")}
    vars(replacement).update(own)
    torch.utils.swap_tensors(weight, replacement)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of an ordinary, contiguous tensor, to read into or to write out."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def trim_heap_after(tensor: torch.Tensor) -> None:
    """Give freed memory back to the system, if `tensor` is large enough for that to matter.

    glibc keeps freed blocks of up to 32 MiB, as most shards are, and they add up to gigabytes.
    """
    if tensor.nbytes >= _LEAST_TRIMMED_BYTES:
        ctypes.CDLL(None).malloc_trim(0)


def _is_exact(tensor: torch.Tensor) -> bool:
    if not isinstance(tensor, Deferred):
        return False
    stored, own = tensor._source.dtype, tensor.dtype
    return stored == own or (stored in (torch.bfloat16, torch.float16) and own == torch.float32)


def _deferred(tensor: torch.Tensor) -> Deferred:
    if isinstance(tensor, Deferred):
        return _converted(tensor, tensor.dtype)
    return Deferred(tensor.shape, tensor.dtype, tensor.detach().contiguous().clone().clone)


def _converted(tensor: Any, dtype: torch.dtype) -> Deferred:
    if _is_exact(tensor) or dtype == tensor.dtype:
        return Deferred(tensor.shape, dtype, *tensor._source)
    rounded = _converted(tensor, tensor.dtype)
    return Deferred(tensor.shape, dtype, partial(loaded, rounded), tensor.dtype)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _rearranged(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = tree_map_only(Deferred, _deferred, args)  # As they are now.
    like = operation(*tree_map_only(Deferred, _on_meta, args), **kwargs)

    def read(part: int | None) -> torch.Tensor:
        result = operation(*tree_map_only(Deferred, loaded, given), **kwargs)
        return (result if part is None else result[part]).contiguous()

    if isinstance(like, torch.Tensor):
        return Deferred(like.shape, like.dtype, partial(read, None))
    return [Deferred(part.shape, part.dtype, partial(read, i)) for i, part in enumerate(like)]
