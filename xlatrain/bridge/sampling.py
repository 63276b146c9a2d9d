"""A sample of a script's batches, in which the cores look for a way to pad them."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from transformers.trainer_utils import RemoveColumnsCollator

from xlatrain.bridge.trainers.base import Inputs
from xlatrain.data.loading.batches import Fetcher
from xlatrain.data.loading.ragged import Sample, sample_of
from xlatrain.data.splits import Collate
from xlatrain.seeding import keeping_generators


def sample_batches(loader: Any, batch_size: int, complete: Callable[[Inputs], Any]) -> Sample:
    """Collate some examples beside the loader. `complete` adds what the cores get with a batch."""
    collator = _copy_of(loader.collate_fn)
    collate = Collate.shared(lambda examples: complete(collator(examples)))
    # The loader raises a fault of the data again, in its place.
    with keeping_generators(), suppress(Exception):
        return sample_of(Fetcher(loader.dataset, collate, seed=0), 0, batch_size)
    return Sample([], [])


def _copy_of(collator: Any) -> Any:
    """One may count its calls, or seed a generator at the first. A deep copy would take a model."""
    own = copy.copy(collator)
    if isinstance(own, RemoveColumnsCollator):
        own.data_collator = copy.copy(own.data_collator)
    return own
