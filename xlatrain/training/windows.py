"""Chunks on the device, and how much of one to run in each execution."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial

import torch

from xlatrain.backends.xla.loader import prefetch
from xlatrain.backends.xla.transfer import device, upload
from xlatrain.compiled.placement import Placement
from xlatrain.data.feed.chunks import Chunk
from xlatrain.data.feed.feeding import Feed
from xlatrain.trees import Signature, Tree, flatten, map_tensors, signature_of
from xlatrain.worker.identity import Worker

# Long enough to hide the host, and short enough to keep logs and Ctrl-C prompt.
_EXECUTION_SECONDS = 0.25


class DeviceChunk:
    """`send` uploads a tree of this chunk's examples, which run along the axis that it is told."""

    parts: list[Tree]
    extras: Tree

    def __init__(self, chunk: Chunk, send: Callable[[Tree, int], Tree]) -> None:
        self._on_host, self._send, self.form = chunk.parts, send, signature_of(chunk.parts)
        self.steps, self.batch_size = chunk.steps, chunk.batch_size
        self.ends_epoch = chunk.ends_epoch

    @property
    def rows(self) -> int:
        """Padding included."""
        return len(self.parts[0]["indices"])

    @cached_property
    def batch_forms(self) -> list[Signature]:
        """In the order of `batches`."""
        return [
            signature_of(part, leading=2)
            for part in self.parts
            for _ in range(part["indices"].shape[1])
        ]

    def batches(self, step: int) -> list[Tree]:
        """One step's batches, each by itself. Slicing on the device would compile for each row."""
        return [
            self._send(map_tensors(lambda column, i=i: column[step, i], part), 0)  # type: ignore[misc]
            for part in self._on_host
            for i in range(part["indices"].shape[1])
        ]


def to_device(
    chunks: Iterator[Chunk], feed: Feed, placement: Placement, worker: Worker
) -> Iterator[DeviceChunk]:
    """Through a ParallelLoader, which reads and uploads ahead in the background."""

    def flattened() -> Iterator[tuple[list[torch.Tensor], Tree]]:
        for chunk in chunks:
            is_part = feed.share.cores > 1
            send = partial(placement.upload_batches, size=chunk.batch_size, is_part=is_part)
            # ParallelLoader can split only a tensor's first axis among hosts.
            split = send(chunk.parts, 2) if placement.mesh else []
            skeleton, tensors = flatten(([] if split else chunk.parts, chunk.extras))
            yield tensors, (skeleton, split, DeviceChunk(chunk, send))

    loader = prefetch(flattened())
    while True:
        with worker.clock.waiting_for("data"):
            item = next(loader, None)
        if item is None:
            return
        tensors, (skeleton, split, chunk) = item
        parts, chunk.extras = skeleton.fill(tensors)
        chunk.parts = split or parts
        yield chunk


def window(start: int, stop: int) -> torch.Tensor:
    return _window(device(), start, stop)


@lru_cache(maxsize=256)
def _window(_: torch.device, start: int, stop: int) -> torch.Tensor:
    return upload(torch.tensor([start, stop], dtype=torch.int32))


def pace(steps_done: int, seconds: float) -> int:
    """How many steps to run in one execution, given how long the earlier ones took."""
    fitting = int(_EXECUTION_SECONDS * steps_done / max(seconds, 1e-9))
    return max(1, min(fitting, 16 * steps_done))
