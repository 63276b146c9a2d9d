"""A step's inputs, and their way to the device."""

import operator
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import torch

from xlatrain.compiled.transforms.placement import Placement
from xlatrain.data.loading.base import BatchSource
from xlatrain.data.loading.buckets import Lengths
from xlatrain.data.loading.chunks import Chunk
from xlatrain.trees import Signature, flatten, map_tensors, signature_of
from xlatrain.worker.clock import Clock


class Batch(TypedDict):
    """One core's examples for one forward pass. A chunk's have two more axes: step and round."""

    # Each example's row in its data set.
    indices: torch.Tensor
    # As the data set collates them; None if it is kept on the device, as a table.
    examples: Any


class StepScalars(NamedTuple):
    """What a step needs besides its data. They are inputs, so that none is a constant."""

    number: torch.Tensor
    # For each round of accumulation on this core.
    seeds: torch.Tensor
    # The same on every core, for an optimizer that adds noise.
    shared_seed: torch.Tensor
    # The learning rate, and whatever else a schedule moves.
    scheduled: torch.Tensor


class DeviceChunk:
    """The batches of several steps, stacked on the device."""

    # One batch with two leading axes; or, for one step whose batches differ in shape, several.
    parts: list[Batch]
    # With a row for each step. Only training has them.
    scalars: StepScalars

    def __init__(self, chunk: Chunk, feed: BatchSource, placement: Placement) -> None:
        self._on_host, self.signature = chunk.parts, signature_of(chunk.parts)
        self._placement, self._is_part = placement, feed.share.cores > 1
        self.steps, self.batch_size = chunk.steps, chunk.batch_size
        self.ends_epoch, self.added = chunk.ends_epoch, chunk.added
        self._padding, self.as_loaded = feed.padding, chunk
        # The bucket that this core's batches need, if they are ragged and can be padded further.
        self.bucket: Lengths | None = None
        # Equal for chunks that can run one program, once they are in one bucket.
        self.form: Hashable = self.signature
        if feed.padding and len(chunk.parts) == 1:
            self.bucket = self._padded_to = feed.padding.lengths(chunk.parts[0])
            self.form = feed.padding.form(chunk.parts[0]) if self.bucket else self.signature

    def pad_for(self, buckets: list[Lengths]) -> None:
        """Pad it to the bucket that holds all of the cores' `buckets`, and if need be upload it."""
        assert self._padding is not None
        if (lengths := self._padding.holding(buckets)) != self._padded_to:
            (loaded,), self._padded_to = self.as_loaded.parts, lengths
            self._on_host = [self._padding.padded(loaded, lengths)]
            more = self._padding.added(loaded, lengths)
            self.added = [tuple(map(operator.add, own, more)) for own in self.as_loaded.added]
            self.signature, self.parts = signature_of(self._on_host), self.upload_parts()
            vars(self).pop("batch_signatures", None)

    @property
    def rows(self) -> int:
        """How many steps its tensors hold, padding included."""
        return len(self._on_host[0]["indices"])

    @cached_property
    def batch_signatures(self) -> list[Signature]:
        """The signatures of one step's batches, in the order of `batches`."""
        rounds = (part for part in self._on_host for _ in range(part["indices"].shape[1]))
        return [signature_of(part, leading=2) for part in rounds]

    def batches(self, row: int) -> list[Batch]:
        """Upload one step's batches, each by itself. Slicing would compile for each row."""
        return [
            self._upload(map_tensors(lambda column, i=i: column[row, i], part), axis=0)  # type: ignore[misc]
            for part in self._on_host
            for i in range(part["indices"].shape[1])
        ]

    def upload_parts(self) -> list[Batch]:
        return self._upload(self._on_host, axis=2)

    def _upload(self, batches: Any, axis: int) -> Any:
        return self._placement.upload_batches(batches, axis, self.batch_size, self._is_part)


def to_device(
    chunks: Iterator[Chunk], feed: BatchSource, placement: Placement, clock: Clock
) -> Iterator[DeviceChunk]:
    """Read and upload chunks ahead, in the background: on PyTorch/XLA, with a ParallelLoader."""

    def flattened() -> Iterator[tuple[list[torch.Tensor], Any]]:
        for chunk in chunks:
            on_device = DeviceChunk(chunk, feed, placement)
            # ParallelLoader can split only a tensor's first axis among hosts.
            split = on_device.upload_parts() if placement.mesh else []
            skeleton, tensors = flatten(([] if split else chunk.parts, chunk.extras))
            yield tensors, (skeleton, split, on_device)

    loader = placement.backend.prefetch(flattened())
    while True:
        with clock.waiting_for("data"):
            item = next(loader, None)
        if item is None:
            return
        tensors, (skeleton, split, chunk) = item
        parts, chunk.scalars = skeleton.fill(tensors)
        chunk.parts = split or parts
        yield chunk
