"""A sample of a script's batches, in which the cores look for a way to pad them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from xlatrain.bridge.trainers.base import Inputs
from xlatrain.data.loading.batches import Fetcher
from xlatrain.data.loading.ragged import Sample, sample_of
from xlatrain.data.splits import Collate
from xlatrain.seeding import keeping_generators


def sample_batches(loader: Any, batch_size: int, complete: Callable[[Inputs], Any]) -> Sample:
    """Collate some examples beside the loader. `complete` adds what the cores get with a batch."""
    collate = Collate.shared(lambda examples: complete(loader.collate_fn(examples)))
    # The loader raises a fault of the data again, in its place.
    with keeping_generators(), suppress(Exception):
        return sample_of(Fetcher(loader.dataset, collate, seed=0), 0, batch_size)
    return Sample([], [])
