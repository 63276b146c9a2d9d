"""The script's model and optimizer while the cores train: each catches up when it is used."""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from xlatrain.sharding.deferred import bytes_of
from xlatrain.trees import Named

_Tensor: Any = torch.Tensor
_PROPERTIES = ("grad", "requires_grad", "shape", "ndim", "dtype", "device", "is_meta", "is_leaf")
# These need no values.
_METADATA = {
    *(getattr(_Tensor, name).__get__ for name in _PROPERTIES),
    *(_Tensor.numel, _Tensor.size, _Tensor.dim, _Tensor.is_floating_point, _Tensor.element_size),
}


class Mirror:
    """Watches a model's tensors, by giving each a subclass that intercepts any use of its values.

    So a callback may read or change the model at any time, and no step pays for that.
    """

    def __init__(self, tensors: Named, download: Callable[[], Named]) -> None:
        self._tensors, self._download = tensors, download
        self._classes = {name: type(tensor) for name, tensor in tensors.items()}
        self._watching = {cls: self._watching_subclass(cls) for cls in set(self._classes.values())}
        # Taken when the script last used the model. None while the tensors are watched.
        self._checksums: dict[str, int] | None = {}
        # Whether the cores have trained since.
        self.is_behind = False

    def watch(self) -> Named:
        """Call it before the cores use their copy. Gives what the script has changed meanwhile."""
        if (checksums := self._checksums) is None:
            return {}
        changed = {
            name: self._tensors[name].detach()
            for name, checksum in checksums.items()
            if _checksum(self._tensors[name]) != checksum
        }
        self._checksums = None
        for name, tensor in self._tensors.items():
            tensor.__class__ = self._watching[self._classes[name]]
        return changed

    def release(self) -> None:
        """Make the tensors ordinary again."""
        self._checksums = {}
        for name, tensor in self._tensors.items():
            tensor.__class__ = self._classes[name]

    def catch_up(self) -> None:
        self.release()
        if self.is_behind:
            # The use that led here may be inside either mode.
            with torch.inference_mode(False), torch.no_grad():
                for name, value in self._download().items():
                    self._tensors[name].copy_(value)
            self.is_behind = False

    def _before_use(self) -> None:
        if self._checksums is None:
            self.catch_up()
            self._checksums = {name: _checksum(tensor) for name, tensor in self._tensors.items()}

    def _watching_subclass(self, cls: type) -> type:
        def intercept(_: type, function: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function not in _METADATA:
                self._before_use()
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))

        def deep_copy(tensor: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
            self._before_use()  # First, or the copy would be of this class.
            return copy.deepcopy(tensor, memo)

        methods = {"__torch_function__": classmethod(intercept), "__deepcopy__": deep_copy}
        return type(cls.__name__, (cls,), methods)


class OptimizerMirror:
    """Watches an optimizer's `state` in the same way. `download` gives it by parameter."""

    def __init__(self, optimizer: Any, download: Callable[[], dict[Any, Any]]) -> None:
        self._optimizer, self._download = optimizer, download
        self._class = type(optimizer)
        self._watching = self._watching_subclass()
        # Taken when the script used the state, if it has since `watch`.
        self._checksums: list[Any] | None = None
        self.is_behind = False

    def watch(self) -> None:
        self._checksums, self._optimizer.__class__ = None, self._watching

    def release(self) -> None:
        self._optimizer.__class__ = self._class

    def has_changed(self) -> bool:
        return self._checksums is not None and self._checksums != self._read_checksums()

    def catch_up(self) -> None:
        self.release()
        if self.is_behind:
            self._optimizer.state.update(self._download())
            self.is_behind = False

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For code that is known to change nothing, which spares the checksums."""
        is_watched = type(self._optimizer) is self._watching
        self.catch_up()
        yield
        if is_watched:
            self.watch()

    def _before_use(self) -> None:
        self.catch_up()
        self._checksums = self._read_checksums()

    def _read_checksums(self) -> list[Any]:
        return [
            (id(weight), key, _checksum(value.flatten()) if torch.is_tensor(value) else repr(value))
            for weight, entry in self._optimizer.state.items()
            for key, value in entry.items()
        ]

    def _watching_subclass(self) -> type:
        def get(optimizer: Any, name: str) -> Any:
            if name in ("state", "load_state_dict", "__reduce_ex__"):
                self._before_use()
            return object.__getattribute__(optimizer, name)

        def set_(optimizer: Any, name: str, value: Any) -> None:
            if name == "state":
                self._before_use()
            object.__setattr__(optimizer, name, value)

        methods = {"__getattribute__": get, "__setattr__": set_}
        return type(self._class.__name__, (self._class,), methods)


def _checksum(tensor: torch.Tensor) -> int:
    """A tensor's version would miss a change through `.data`."""
    return zlib.crc32(bytes_of(tensor.detach().contiguous()))
