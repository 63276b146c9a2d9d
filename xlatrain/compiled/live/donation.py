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
from xlatrain.trees import Tensors, tensors_in

_address = torch._C._storage_address  # type: ignore[attr-defined]
# The addresses of storages whose buffer is theirs alone. All steps share it, as they may a model.
_unshared: set[int] = set()
# The operations whose result may share an argument's buffer. Padding by 0 is a copy too.
_COPIES = """clone copy_.default _foreach_copy_ _to_copy repeat constant_pad_nd
    alias_copy detach_copy view_copy"""


def unshare(tensors: Tensors, backend: Backend) -> None:
    """Give a new buffer to each tensor that may share its own."""
    _watch_copies(backend.device().type)
    for tensor in tensors:
        if _address(tensor) not in _unshared:  # One at a time: the state is never held twice.
            backend.assign([tensor], [_copy(tensor, backend)])


def prepare(state: Tensors, arguments: Tensors, backend: Backend) -> tuple[Tensors, Tensors]:
    """Make sure that nothing else needs the buffers of `state`. Gives the operands to replay on.

    A program cannot take a donated buffer twice, so it gets a copy of each further alias.
    """
    if not _unshared.issuperset(map(_address, state)):
        unshare(state, backend)
    owners = dict(zip(map(_address, state), state, strict=True))
    _unshared.difference_update(owners)
    if backend.lazy:
        backend.lazy.materialize_all()  # Such as a norm of the weights that is yet to be read.
    if len(owners) < len(state):
        state = [t if owners[_address(t)] is t else _copy(t, backend) for t in state]
    return state, [_copy(t, backend) if _address(t) in owners else t for t in arguments]


def note_replayed(tensors: Tensors) -> None:
    """After a replay has given `tensors` new buffers."""
    _unshared.update(map(_address, tensors))


def _copy(tensor: torch.Tensor, backend: Backend) -> torch.Tensor:
    copier = _copier(backend, tensor.device, tensor.shape, tensor.dtype)  # type: ignore[arg-type]
    copy: torch.Tensor = copier(tensor.detach())
    return copy


@cache
def _copier(backend: Backend, _: torch.device, shape: torch.Size, dtype: torch.dtype) -> Program:
    """A program that copies a tensor, for each core."""
    return backend.compile(torch.clone, backend.placeholder(torch.empty(0, dtype=dtype), shape))


@cache
def _watch_copies(device_type: str) -> None:
    loaded_op_fixes()[device_type].register_more([(_note_copy, _COPIES)])
    enter = torch.inference_mode.__enter__

    def enter_inference_mode(mode: torch.inference_mode) -> None:
        _unshared.clear()  # It skips those kernels, so any tensor may be copied unseen.
        enter(mode)

    torch.inference_mode.__enter__ = enter_inference_mode  # type: ignore[method-assign]


def _note_copy(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    result = kernel(*args, **kwargs)
    if result is None or not result.is_cpu:
        # The result too, as it may have the address of a storage that has been freed.
        _unshared.difference_update(map(_address, tensors_in((args, result))))
    return result
