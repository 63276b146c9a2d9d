"""ParallelLoader, without its lost exceptions."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch_xla.debug.profiler as xp
from torch_xla.distributed.parallel_loader import ParallelLoader

from xlatrain.backends.xla.transfer import device
from xlatrain.trees import Tensors

Note = TypeVar("Note")

# ParallelLoader would import JAX, where it is installed, just to name its threads' work. That
# takes seconds in every process.
xp.maybe_get_jax = lambda **_: None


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
