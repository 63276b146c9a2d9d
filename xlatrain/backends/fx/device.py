"""The `Device` of a runtime whose tensors are PyTorch's own, and hold their values."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from xlatrain.backends.fx import processes
from xlatrain.backends.fx.graph import recorder
from xlatrain.backends.fx.recorder import is_placeholder, mark_placeholder
from xlatrain.trees import Tensors, map_tensors

T = TypeVar("T")


class TorchDevice:
    """The CPU. A subclass names another device by `device`, `generator` and `wait`."""

    def device(self) -> torch.device:
        return torch.device("cpu")

    def upload(self, tree: T) -> T:
        return map_tensors(lambda tensor: _copy(tensor, self.device()), tree)

    def download(self, tree: T) -> T:
        return map_tensors(lambda tensor: _copy(tensor, torch.device("cpu")), tree)

    def prefetch(self, source: Iterable[tuple[Tensors, T]]) -> Iterator[tuple[Tensors, T]]:
        return processes.read_ahead((self.upload(tensors), note) for tensors, note in source)

    def placeholder(self, like: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
        return self.empty(like.shape if shape is None else torch.Size(shape), like.dtype)

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """A placeholder of that shape. On the CPU, memory that is never touched costs nothing."""
        return mark_placeholder(torch.empty(shape, dtype=dtype, device=self.device()))

    def assign(self, targets: Tensors, values: Tensors) -> None:
        recording = recorder()
        for target, value in zip(targets, values, strict=True):
            if recording:
                recording.bind(target, value)
            elif _has_no_alias(target):
                target.data = value
            else:  # So that its aliases follow, such as those in a state dict.
                target.detach().copy_(value)

    def bind(self, targets: Tensors, values: Tensors) -> None:
        recording = recorder()
        for target, value in zip(targets, values, strict=True):
            if recording:
                recording.bind(target, value)
            else:
                target.data = value if is_placeholder(value) else _copy(value, value.device)

    def generator(self) -> torch.Generator:
        return torch.default_generator

    def get_seed(self) -> int:
        return self.generator().initial_seed()

    def set_seed(self, seed: int) -> None:
        self.generator().manual_seed(seed)

    def wait(self) -> None:
        torch.cpu.synchronize()


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)


def _has_no_alias(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # The tensor, and `storage`.
