"""Recognises the streams that can be sharded by file, as `data.shard` asks."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from xlatrain.data.sources.streams.huggingface import HuggingFaceSource, RowFormat, is_a
from xlatrain.data.sources.streams.pipelines import PipelineSource, is_pipeline
from xlatrain.data.sources.streams.stream import Shard, SizedStream, Source, Stream

# Calls a user's data function for a reader's number and the count of readers; gives one split.
Maker = Callable[[int, int], Any]


def takes_shards(function: Any, args: dict[str, Any]) -> bool:
    """Whether a data function has `shard` and `shards` parameters that its `args` leave open."""
    try:
        return {"shard", "shards"} <= inspect.signature(function).parameters.keys() - args.keys()
    except ValueError:  # It is written in C.
        return False


def as_stream(split: Any, wanted: bool | str, row_format: RowFormat, make: Maker | None) -> Any:
    """`split` as a `Stream` if it can be read in parts, else as it is. `wanted` is data.shard."""
    source = _library_source(split, row_format, wanted is True)
    if make and isinstance(split, IterableDataset | Iterator):
        source = _FunctionSource(make, row_format, is_a(split, "IterableDataset"))
    if source is None:
        return split
    if isinstance(split, Sized):
        return SizedStream(source, bool(wanted), len(split))
    return Stream(source, bool(wanted))


def _library_source(split: Any, row_format: RowFormat, split_counts: bool) -> Source | None:
    if is_a(split, "IterableDataset"):
        return HuggingFaceSource(split, row_format, split_counts)
    return PipelineSource(split, split_counts) if is_pipeline(split) else None


class _FunctionSource(Source):
    """A user's function, which each reader calls anew for each epoch."""

    def __init__(self, make: Maker, row_format: RowFormat, gives_rows: bool) -> None:
        self._make, self._row_format, self._gives_rows = make, row_format, gives_rows

    def open(self, shard: Shard) -> Iterable[Any]:
        made = self._make(shard.index, shard.count)
        part: Any = made.dataset if isinstance(made, DataLoader) else made
        if source := _library_source(part, self._row_format, False):
            return source.open(Shard(epoch=shard.epoch, seed=shard.seed + shard.index))
        if shard.epoch is not None and hasattr(part, "set_epoch"):
            part.set_epoch(shard.epoch)
        return part

    def decode(self, item: Any) -> Any:
        return self._row_format(item) if self._gives_rows else item
