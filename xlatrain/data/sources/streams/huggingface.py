"""Hugging Face's `datasets`, as their docs make them: by index or as a stream."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset

from xlatrain.data.sources.streams.stream import Shard, ShardGroups, Source
from xlatrain.data.sources.vision.images import pixels
from xlatrain.data.splits import TEST_NAMES, Splits, validation_name
from xlatrain.errors import InputError
from xlatrain.hf.library import is_hf_model
from xlatrain.hf.wrappers import LOSS_MASKS
from xlatrain.origins import is_users_code
from xlatrain.recipe.schema import Data

# As many as `shuffle` itself mixes at a time.
_FILES_A_GROUP = 10
_LABELS = ("label", "labels", "label_ids")
_VALIDATION = ("validation", "val", "valid", "dev", "test")  # In order of preference.


def is_a(value: Any, *names: str) -> bool:
    """Whether it is of one of these classes of `datasets`, which whoever made it has imported."""
    library = sys.modules.get("datasets")
    return any(isinstance(value, getattr(library, name, ())) for name in names)


def is_dataset_dict(value: Any) -> bool:
    return isinstance(value, dict) and any(
        is_a(v, "Dataset", "IterableDataset") for v in value.values()
    )


def train_and_val(splits: Mapping[str, Any], section: Data) -> tuple[Any, Any]:
    """The two that are used of a DatasetDict."""
    if "train" not in splits:
        raise InputError(
            f"data: this DatasetDict has {', '.join(splits)}, but no 'train'. Pick one."
        )
    name = validation_name(splits, _VALIDATION, section)
    return splits["train"], splits[name] if name else None


def scored_test_split(source: Any, section: Data) -> str | None:
    """For `Splits.test_split`: that of a DatasetDict which has no other split to score."""
    name = validation_name(source if is_dataset_dict(source) else (), _VALIDATION, section)
    return f"the split {name!r}" if name and name.lower() in TEST_NAMES else None


def class_names(dataset: Any) -> list[str] | None:
    features = getattr(dataset, "features", None) or {}
    labels = (features[name] for name in _LABELS if is_a(features.get(name), "ClassLabel"))
    return next((list(label.names) for label in labels), None)


@dataclass
class RowFormat:
    """Makes a row of a data set into an example. A user's collate_fn gets rows as they are."""

    collate_fn: Any
    # The columns to keep, once the model is known; None is all.
    columns: frozenset[str] | None = None

    def __call__(self, row: Any) -> Any:
        if not isinstance(row, Mapping):
            return row
        if self.columns is not None:
            row = {name: value for name, value in row.items() if name in self.columns}
        return row if self.collate_fn else {name: _as_tensor(value) for name, value in row.items()}


@dataclass(frozen=True, eq=False)
class Rows(Dataset[Any]):
    """A `datasets.Dataset` whose rows are examples."""

    rows: Any
    row_format: RowFormat

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.row_format(self.rows[int(index)])


def drop_unused_columns(splits: Splits, model: Any) -> None:
    """Keeps only the columns that a Hugging Face model takes, as transformers' Trainer does.

    A collate_fn of the user's own may want the others, such as the text that it tokenises.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not is_hf_model(model):
        return
    parameters = inspect.signature(model.forward).parameters
    if model.main_input_name not in parameters:  # It takes its inputs as keywords of any name.
        return
    for row_format in splits.row_formats:
        collate_fn = row_format.collate_fn
        if collate_fn is None or collate_fn.__module__.startswith("transformers."):
            row_format.columns = frozenset((*parameters, *_LABELS, *LOSS_MASKS))


class HuggingFaceSource(Source):
    """A `datasets.IterableDataset`. With `split_counts`, what counts rows does so in each part."""

    def __init__(self, dataset: Any, row_format: RowFormat, split_counts: bool = False) -> None:
        self._dataset, self._row_format = dataset, row_format
        stages = list(_stages(dataset._ex_iterable))
        counted = [stage for stage in stages if _is(stage, "Take", "Skip")]
        is_numbered = not split_counts and any(vars(s).get("with_indices") for s in stages)
        # Each part would end with the shortest of its own sources, or go on to the longest.
        is_interleaved = not split_counts and any(
            vars(stage).get("stopping_strategy") in ("first_exhausted", "all_exhausted")
            for stage in stages
        )
        self.files, self.versions = dataset.num_shards, sys.modules["datasets"].__version__
        if counted and not split_counts:
            self.files, self.why_whole = 1, "take() and skip() would pick other examples in parts"
        elif is_numbered:
            self.files, self.why_whole = 1, "with_indices and add_column() would count each part"
        elif is_interleaved:
            self.files, self.why_whole = 1, "interleaving would pick other examples in parts"
        self._is_shuffled = any(_is(stage, "BufferShuffled") for stage in stages)
        self._is_one_group = bool(counted or self.why_whole) or any(
            _is(stage, "Repeat") for stage in stages
        )
        # After shuffle().skip(n), another order would bring in what take(n) has held out.
        drawn = [s for c in counted for s in _stages(c) if _is(s, "BufferShuffled")]
        self._keeps_order = bool(drawn) or is_numbered
        cuts = (f"{'take' if _is(stage, 'Take') else 'skip'}({stage.n})" for stage in counted[::-1])
        self.selection = ", ".join(cuts) + "".join(f"#{state}" for state in _states(drawn))

    def open(self, shard: Shard) -> Iterable[Any]:
        epoch = None if self._keeps_order else shard.epoch
        mine = self._dataset.shard(shard.count, shard.index, contiguous=False)
        if not self._is_shuffled:
            return _OneByOne(mine, epoch)
        count = 1 if self._is_one_group or epoch is None else -(-mine.num_shards // _FILES_A_GROUP)
        order = np.random.default_rng(shard.seed).permutation(count).tolist()
        return ShardGroups([partial(_OneByOne, mine.shard(count, group), epoch) for group in order])

    def names(self) -> list[str]:
        arguments = [vars(stage).get("kwargs") for stage in _stages(self._dataset._ex_iterable)]
        files = [given[key] for given in filter(None, arguments) for key in given if "files" in key]
        return [name for name in tree_leaves(files) if isinstance(name, str)]

    def code(self) -> Any:
        stages = map(vars, _stages(self._dataset._ex_iterable))
        given = ((s.get("mask_function") or s.get("function"), s.get("fn_kwargs")) for s in stages)
        return [partial(f, **kwargs or {}) for f, kwargs in given if f and is_users_code(f)]

    def shuffles(self) -> list[Any]:
        return _states(_stages(self._dataset._ex_iterable))

    def decode(self, item: Any) -> Any:
        return self._row_format(item)


class _OneByOne:
    """A stream's rows. Its own `__iter__` shuffles otherwise in a loader process than outside."""

    def __init__(self, dataset: Any, epoch: int | None) -> None:
        import datasets

        # It would sleep after each pass so that Python can exit, which a run's processes never do.
        datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
        dataset.set_epoch(epoch or 0)
        self._dataset = dataset
        self.state_dict, self.load_state_dict = dataset.state_dict, dataset.load_state_dict

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self._dataset.iter(batch_size=1):
            yield {name: values[0] for name, values in batch.items()}


def _stages(stage: Any) -> Iterator[Any]:
    """A stream's last operation, and all that come before it."""
    yield stage
    for earlier in filter(
        None, [vars(stage).get("ex_iterable"), *vars(stage).get("ex_iterables", ())]
    ):
        yield from _stages(earlier)


def _states(stages: Iterable[Any]) -> list[Any]:
    generators = (vars(stage).get("generator") for stage in stages)
    return [g.bit_generator.state for g in generators if isinstance(g, np.random.Generator)]


def _is(stage: Any, *kinds: str) -> bool:
    return type(stage).__name__.startswith(kinds)


def _as_tensor(value: Any) -> Any:
    """torch would collate a list of ids as so many separate columns."""
    if isinstance(value, Image.Image):
        return pixels(value)
    if isinstance(value, list):
        with suppress(ValueError):  # It is ragged.
            if (array := np.asarray(value)).dtype.kind in "biuf":
                return torch.from_numpy(array)
    return value
