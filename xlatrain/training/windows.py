"""Chunks on the device, and how much of one to run in each execution."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache

import torch

from xlatrain.data.chunks import Chunk
from xlatrain.training.core import Core
from xlatrain.trees import Form, Tree, flatten, form_of, map_tensors
from xlatrain.xla.loader import prefetch
from xlatrain.xla.transfer import device, download, upload

# Long enough to hide the host, and short enough to keep logs and Ctrl-C prompt.
_EXECUTION_SECONDS = 0.25


class DeviceChunk:
    def __init__(self, chunk: Chunk, form: Form) -> None:
        self.parts, self.extras, self.form = chunk.parts, chunk.extras, form
        self.steps, self.batch_size, self.ends_epoch = (
            chunk.steps,
            chunk.batch_size,
            chunk.ends_epoch,
        )

    @property
    def rows(self) -> int:
        """Padding included."""
        return len(self.parts[0]["indices"])

    @cached_property
    def batch_forms(self) -> list[Form]:
        """In the order of `batches`."""
        return [
            form_of(part, leading=2) for part in self.parts for _ in range(part["indices"].shape[1])
        ]

    def batches(self, step: int) -> list[Tree]:
        """One step's batches, each by itself. Slicing on the device would compile for each row."""
        return [
            upload(map_tensors(lambda column, i=i: column[step, i], part))  # type: ignore[misc]
            for part in self._on_host
            for i in range(part["indices"].shape[1])
        ]

    @cached_property
    def _on_host(self) -> list[Tree]:
        return download(self.parts)


def to_device(chunks: Iterator[Chunk], core: Core) -> Iterator[DeviceChunk]:
    """Through a ParallelLoader, which reads and uploads ahead in the background."""

    def flattened() -> Iterator[tuple[list[torch.Tensor], Tree]]:
        for chunk in chunks:
            skeleton, tensors = flatten((chunk.parts, chunk.extras))
            yield tensors, (skeleton, replace(chunk, parts=[], extras=None), form_of(chunk.parts))

    loader = prefetch(flattened())
    while True:
        with core.clock.waiting_for("data"):
            item = next(loader, None)
        if item is None:
            return
        tensors, (skeleton, chunk, form) = item
        parts, extras = skeleton.fill(tensors)
        yield DeviceChunk(replace(chunk, parts=parts, extras=extras), form)


def window(start: int, stop: int) -> torch.Tensor:
    return _window(device(), start, stop)


@lru_cache(maxsize=256)
def _window(_: torch.device, start: int, stop: int) -> torch.Tensor:
    return upload(torch.tensor([start, stop], dtype=torch.int32))


def pace(steps_done: int, seconds: float) -> int:
    """How many steps to run in one execution, given how long the earlier ones took."""
    fitting = int(_EXECUTION_SECONDS * steps_done / max(seconds, 1e-9))
    return max(1, min(fitting, 16 * steps_done))
