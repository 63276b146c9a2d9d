"""Tensors and arrays on the host that are too large to read at every look at the Python state.

Most are data that the step never touches, and cost nothing. Those that a trace uses are watched.
"""

import ctypes
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

MOST_ELEMENTS = 1_000_000
MOST_BYTES_READ = 2**20
# Reading more would take about as long as tracing the step again.
MOST_BYTES_WATCHED = 2**26

# These read no values. A look at the Python state calls some of them on every tensor.
_PROPERTIES = "shape", "ndim", "dtype", "device", "is_cpu", "layout", "requires_grad", "_version"
_METADATA = {
    *(Tensor.__len__, Tensor.size, Tensor.dim, Tensor.numel, Tensor.untyped_storage),
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
}


class Large:
    """One such value. It tells whether its contents have changed since this object was made."""

    def __init__(self, path: str, value: Tensor | np.ndarray) -> None:
        self.path, self.value = path, value
        self.is_watched = _memory(value).nbytes <= MOST_BYTES_WATCHED
        self._first = self.checksum()

    def checksum(self) -> int | None:
        if not self.is_watched:
            return None
        return zlib.crc32(np.ascontiguousarray(_memory(self.value)).data)

    def changed(self) -> bool:
        return self.checksum() != self._first


class LargeValues(TorchFunctionMode):
    """Notes which large values a function uses, and can undo what it writes to them.

    NumPy's reads cannot be seen. So all arrays count as used once torch is given any NumPy data.
    """

    def __init__(self, objects: Iterable[Any], reached: Mapping[str, Any]) -> None:
        super().__init__()
        self.used: list[Large] = []
        self._unseen = {id(value): value for value in objects if _is_large(value)}
        self._paths = {id(v): path for path, v in reached.items() if id(v) in self._unseen}
        self._unused_arrays: list[Large] = []
        self._copies: dict[Large, np.ndarray] = {}

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            with self:
                return function(*args)

        if not self._unseen:
            return function
        arrays = [value for value in self._unseen.values() if isinstance(value, np.ndarray)]
        self._unused_arrays = list(map(self._see, arrays))
        return watched

    def changed(self) -> bool:
        return any(large.changed() for large in self.used)

    def restore(self) -> None:
        for large in filter(Large.changed, self.used):
            memory = _memory(large.value)
            if memory.flags.writeable and memory.shape == self._copies[large].shape:
                memory[...] = self._copies[large]

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for given in () if function in _METADATA else tree_leaves((args, kwargs)):
            if id(given) in self._unseen:
                self.used.append(self._see(given))
            elif self._unused_arrays and _is_from_numpy(given):
                self.used, self._unused_arrays = self.used + self._unused_arrays, []
        return function(*args, **kwargs or {})

    def _see(self, value: Tensor | np.ndarray) -> Large:
        large = Large(self._paths.get(id(value), "a value"), self._unseen.pop(id(value)))
        if large.is_watched:
            self._copies[large] = _memory(value).copy()
        return large


def is_plain_on_cpu(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.layout == torch.strided


def _memory(value: Tensor | np.ndarray) -> np.ndarray:
    """An array itself, or the bytes of a tensor's storage, which must outlive the result."""
    if isinstance(value, np.ndarray):
        return value
    storage = value.untyped_storage()  # A trace would record `numpy()`.
    bytes_ = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    return np.frombuffer(memoryview(bytes_), np.uint8)


def _is_large(value: Any) -> bool:
    if isinstance(value, np.ndarray):  # Files are not followed, and torch takes only numbers.
        is_state = not isinstance(value, np.memmap) and value.dtype.kind in "biufc"
        return is_state and value.size > MOST_ELEMENTS
    return is_plain_on_cpu(value) and value.untyped_storage().nbytes() > MOST_BYTES_READ


def _is_from_numpy(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return True
    return is_plain_on_cpu(value) and not value.untyped_storage().resizable()
