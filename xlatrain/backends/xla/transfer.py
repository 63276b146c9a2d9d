"""Moving tensors between the host and this core's device."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch_xla
import torch_xla.core.xla_builder as xb
from torch_xla.distributed.parallel_loader import ParallelLoader

from xlatrain.trees import Tensors, Tree, flatten

XLAC = torch_xla._XLAC
Note = TypeVar("Note")

# torch_xla counts host reads for the whole process. Holding this lock to read, and to trace,
# lets a trace tell its own reads from those of the core on the next thread.
READING = threading.RLock()


def tracing_alone() -> AbstractContextManager[Any]:
    return READING


def device() -> torch.device:
    return torch_xla.device()


def upload(tree: Tree) -> Tree:
    """Copy each tensor to a buffer of its own; `.to(device)` shares or folds 0-d tensors."""
    skeleton, tensors = flatten(tree)
    if not tensors:
        return tree
    plain = [tensor.detach() for tensor in tensors]
    return skeleton.fill(XLAC._xla_tensors_from_aten(plain, [str(device())] * len(plain)))


def download(tree: Tree) -> Tree:
    skeleton, tensors = flatten(tree)
    if not tensors:
        return tree
    with READING:
        return skeleton.fill(XLAC._xla_get_cpu_tensors([tensor.detach() for tensor in tensors]))


def placeholder(like: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
    """A device tensor that has a shape and no memory. It can be traced, never computed with."""
    return xb.create_placeholder_tensor(like.shape if shape is None else shape, like.dtype)


def assign(targets: Tensors, values: Tensors) -> None:
    """Make each target hold its value. Autograd sees nothing."""
    users, address = torch._C._storage_Use_Count, torch._C._storage_address  # type: ignore[attr-defined]
    counts = map(users, map(address, targets))
    for target, value, count in zip(targets, values, counts, strict=True):
        if count == 1:
            target.data = value
        else:  # Forty times slower, but its aliases follow, such as those in a state dict.
            target.detach().copy_(value)


def bind(targets: Tensors, values: Tensors) -> None:
    with torch.no_grad():
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)


def same_buffer(first: torch.Tensor, second: torch.Tensor) -> bool:
    return len(set(XLAC._get_tensors_handle([first, second]))) == 1


class _Sealed:
    """ParallelLoader copies and searches any object that has a `__dict__`."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def prefetch(source: Iterable[tuple[Tensors, Note]]) -> Iterator[tuple[Tensors, Note]]:
    """Read `source` and upload its tensors in the background, a few items ahead.

    One that is on the device already goes in the note: ParallelLoader would copy it to the host.
    """

    def guarded() -> Iterator[tuple[Tensors, _Sealed]]:
        # ParallelLoader would take an exception for the end of the data.
        try:
            for tensors, note in source:
                yield tensors, _Sealed(note)
        except GeneratorExit:
            raise
        except BaseException as error:
            yield [], _Sealed(error)

    here = device()
    loader = ParallelLoader(guarded(), [here], loader_prefetch_size=1, device_prefetch_size=1)
    try:
        # Its own iterator would also compute every lazy tensor on the device, at each item.
        while (item := loader.next_item(here)) is not None:
            tensors, note = item
            if isinstance(note.value, BaseException):
                raise note.value
            yield tensors, note.value
        if not loader._exception_queue.empty():
            raise loader._exception_queue.get()
    finally:
        # Closing waits for the item being read, which a stopping run must not do.
        threading.Thread(target=loader.close, daemon=True).start()
