"""Donating the buffers of a user's own tensors, without taking them from that user's copies.

On a device, `clone`, `copy_` and `to` copy nothing: both tensors share one buffer, which a donation
would delete. So a tensor is donated as it is only if a replay made its buffer and no such call has
touched it since. Any other first gets a buffer of its own.
"""

from functools import cache
from typing import Any

import torch

from xlatrain.backends import loaded_op_fixes
from xlatrain.backends.fixes.kernels import Kernel
from xlatrain.backends.protocols import Backend, Program
from xlatrain.trees import Tensors

_address = torch._C._storage_address  # type: ignore[attr-defined]
# The addresses of storages whose buffer is theirs alone. All steps share it, as they may a model.
_unshared: set[int] = set()


def unshare(tensors: Tensors, backend: Backend) -> None:
    """Give a new buffer to each tensor that may share its own."""
    _watch_copies(backend.device().type)
    for tensor in tensors:
        if _address(tensor) not in _unshared:  # One at a time: the state is never held twice.
            copy = _copier(backend, tensor.device, tensor.shape, tensor.dtype)  # type: ignore[arg-type]
            backend.assign([tensor], [copy(tensor.detach())])


def prepare(tensors: Tensors, backend: Backend) -> None:
    """Before `tensors` are donated: make sure that nothing else needs their buffers."""
    addresses = list(map(_address, tensors))
    if not _unshared.issuperset(addresses):
        unshare(tensors, backend)
    _unshared.difference_update(addresses)
    if backend.lazy:
        backend.lazy.materialize_all()  # Such as a norm of the weights that is yet to be read.


def note_replayed(tensors: Tensors) -> None:
    """After a replay has given `tensors` new buffers."""
    _unshared.update(map(_address, tensors))


@cache
def _copier(backend: Backend, _: torch.device, shape: torch.Size, dtype: torch.dtype) -> Program:
    """A program that copies a tensor, for each core."""
    return backend.compile(torch.clone, backend.placeholder(torch.empty(0, dtype=dtype), shape))


@cache
def _watch_copies(device_type: str) -> None:
    loaded_op_fixes()[device_type].register_more([(_note_copy, "clone copy_.default _to_copy")])
    enter = torch.inference_mode.__enter__

    def enter_inference_mode(mode: torch.inference_mode) -> None:
        _unshared.clear()  # It skips those kernels, so any tensor may be copied unseen.
        enter(mode)

    torch.inference_mode.__enter__ = enter_inference_mode  # type: ignore[method-assign]


def _note_copy(kernel: Kernel, *args: Any, **kwargs: Any) -> torch.Tensor:
    result = kernel(*args, **kwargs)
    if not result.is_cpu:  # The result may have the address of a storage that has been freed.
        _unshared.difference_update(_address(t) for t in (*args, result) if torch.is_tensor(t))
    return result
