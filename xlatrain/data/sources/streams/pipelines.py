"""A user's own WebDataset, split among readers by its list of shards."""

import copy
import itertools
import random
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

from xlatrain.data.sources.streams.stream import Shard, Source
from xlatrain.origins import is_users_code
from xlatrain.seeding import derive


def is_pipeline(value: Any) -> bool:
    """Whether it is a WebDataset or a DataPipeline that starts with a list of shards."""
    library = sys.modules.get("webdataset")
    return (
        library is not None
        and isinstance(value, library.DataPipeline)
        and isinstance(value.pipeline[0], library.SimpleShardList | library.ResampledShards)
    )


class PipelineSource(Source):
    """Each reader gets a copy of the pipeline with its own shards, and with seeds that repeat.

    Left alone, a pipeline shuffles by the clock, so no run could be resumed in its order. With
    `split_counts`, `with_epoch` is shared out among the parts even if shards are not resampled.
    """

    items_a_seed = 16

    def __init__(self, pipeline: Any, split_counts: bool = False) -> None:
        self._pipeline = pipeline
        shards = pipeline.pipeline[0]
        is_resampled = hasattr(shards, "nshards")
        self.files = min(len(shards.urls), shards.nshards if is_resampled else sys.maxsize)
        if any(getattr(stage, "f", None) is itertools.islice for stage in pipeline.pipeline):
            self.files, self.why_whole = 1, "slice() would pick other examples in parts"
        elif pipeline.nsamples > 0 and not (is_resampled or split_counts):
            self.files, self.why_whole = (
                1,
                "with_epoch() would repeat short parts and cut long ones",
            )

    def names(self) -> list[str]:
        return self._pipeline.pipeline[0].urls

    def code(self) -> Any:
        stages = self._pipeline.pipeline
        parts = ([s, *getattr(s, "args", ()), *getattr(s, "kw", {}).values()] for s in stages)
        return [part for stage in parts for part in stage if is_users_code(part)]

    def open(self, shard: Shard) -> Iterable[Any]:
        import webdataset

        splitters = (
            webdataset.split_by_node,
            webdataset.split_by_worker,
            webdataset.single_node_only,
        )
        # One reader's shards may all be empty.
        left_out = (*splitters, webdataset.compat.check_empty) if shard.count > 1 else splitters
        mine = copy.copy(self._pipeline)
        mine.pipeline = [
            _for_shard(stage, shard, derive(shard.seed, shard.index, place))
            for place, stage in enumerate(mine.pipeline)
            if not any(stage is other for other in left_out)
        ]
        if mine.nsamples > 0:  # `with_epoch` counts the whole epoch's.
            mine.nsamples = shard.of(mine.nsamples)
            return mine if mine.nsamples else ()
        return mine


def _for_shard(stage: Any, shard: Shard, seed: int) -> Any:
    import webdataset

    keeps_seeds = shard.epoch is None
    if isinstance(stage, webdataset.SimpleShardList | webdataset.ResampledShards):
        stage = copy.copy(stage)
        # Each reader draws from all of them, or those of a reader with few would weigh more.
        if isinstance(stage, webdataset.ResampledShards):
            stage.nshards, stage.deterministic = shard.of(stage.nshards), True
            stage.worker_seed = partial(int, seed)
        else:
            stage.urls = stage.urls[shard.index :: shard.count]
            stage.seed = stage.seed if keeps_seeds or stage.seed is None else seed
    elif isinstance(stage, webdataset.detshuffle):
        stage = copy.copy(stage)
        stage.seed = stage.seed if keeps_seeds else seed
    elif getattr(stage, "f", None) is webdataset.filters._shuffle:
        if keeps_seeds and stage.kw.get("seed") is not None:
            return stage
        stage = copy.copy(stage)
        # A generator and not a seed, so that a pipeline that repeats goes on to other orders.
        stage.kw = stage.kw | {"rng": random.Random(seed), "seed": None}
    return stage
