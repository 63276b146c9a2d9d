"""Reads what a user passes as data: data sets, loaders, arrays, lists, and pairs of them."""

from collections.abc import Callable, Mapping, Sized
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from xlatrain.data.io.files import Report
from xlatrain.data.loading.collating import with_collate
from xlatrain.data.sources.arrays import are_labels, from_columns, from_examples, is_array
from xlatrain.data.sources.streams.adapting import Maker, as_stream, takes_shards
from xlatrain.data.sources.streams.huggingface import (
    RowFormat,
    Rows,
    class_names,
    is_a,
    is_dataset_dict,
    scored_test_split,
    train_and_val,
)
from xlatrain.data.sources.streams.stream import Stream
from xlatrain.data.splits import Arrays, Collate, Splits
from xlatrain.data.weighting import weights_of_sampler
from xlatrain.errors import InputError
from xlatrain.recipe.lookup import resolve
from xlatrain.recipe.schema import Data


class Given(NamedTuple):
    """The objects that `data.name` is or makes: one for training, and any for validation."""

    parts: list[Any]
    # For a function that takes shards: what makes each part again.
    makers: list[Maker | None]
    test_split: str | None


def resolve_objects(section: Data) -> Given:
    source = resolve(section.name)
    makers: list[Maker | None] = [None, None]
    if callable(source) and (isinstance(source, type) or not _is_dataset(source)):
        function = partial(source, **section.args)
        if takes_shards(source, section.args):
            makers = [partial(_split_of, function, section, split) for split in (0, 1)]
            function = partial(function, shard=0, shards=1)
        source = function()
    elif section.args:
        raise InputError("data.args is passed to a function, but data.name is not one.")
    return Given(_train_and_val(source, section), makers, scored_test_split(source, section))


def load_objects(section: Data, notice: Report, given: Given | None = None) -> Splits:
    parts, makers, test_split = given or resolve_objects(section)
    if any(isinstance(part, DataLoader) for part in parts):
        notice("Only a DataLoader's data set and collate_fn are used. The recipe sets batch_size.")
    collate = _collate(section, parts)
    if (weights := weights_of_sampler(parts[0], notice)) is not None:
        if section.sample_weights is not None:
            raise InputError("Give data.sample_weights or a WeightedRandomSampler, not both.")
        parts[0] = parts[0].dataset
    parts = [_loaded_by(part) if isinstance(part, DataLoader) else part for part in parts]
    formats = (RowFormat(collate and collate.train), RowFormat(collate and collate.val))
    datasets = [
        _dataset(as_stream(part, section.shard, row_format, make), row_format)
        for part, row_format, make in zip(parts, formats, makers, strict=False)
    ]
    if section.shard is True and not isinstance(datasets[0], Stream):
        raise InputError(
            f"data.shard: a {type(parts[0]).__name__} cannot be shared out by file. Remove it, or "
            "give a Hugging Face stream, a WebDataset, or a function with `shard` and `shards`."
        )
    structures = [tree_map(lambda _: "array", d.columns) for d in datasets if isinstance(d, Arrays)]
    if structures and not collate and structures[0] != structures[-1]:
        raise InputError(
            f"data: the training split is laid out as {structures[0]}, but the validation split as "
            f"{structures[-1]}. Give both the same columns."
        )
    classes = _classes(parts[0])
    splits = Splits(
        train=datasets[0],
        val=datasets[1] if len(datasets) == 2 else None,
        classes=classes,
        row_formats=formats,
        test_split=test_split,
        sample_weights=weights,
        input_shape=None if collate else _input_shape(datasets[0]),
        num_classes=max(len(classes or ()), *map(_label_count, datasets)) or None,
    )
    return with_collate(splits, collate) if collate else splits


def _is_dataset(value: Any) -> bool:
    """Whether it is a torch data set or loader, or is indexed like one (as Hugging Face's are)."""
    if isinstance(value, Dataset | DataLoader):
        return True
    plain = is_array(value) or isinstance(value, str | bytes | tuple | list | Mapping)
    return not plain and hasattr(value, "__getitem__") and hasattr(value, "__len__")


def _split_of(
    function: Callable[..., Any], section: Data, split: int, shard: int, shards: int
) -> Any:
    return _train_and_val(function(shard=shard, shards=shards), section)[split]


def _train_and_val(source: Any, section: Data) -> list[Any]:
    if is_dataset_dict(source):
        source = train_and_val(source, section)
    if not isinstance(source, tuple | list) or len(source) != 2:
        return [source]
    train, val = source
    if val is None:
        return [train]
    if is_array(train) and is_array(val):
        return [source]
    if is_array(train) or is_array(val) or _look_like_labels(val, train):
        raise InputError(
            f"data: ({type(train).__name__}, {type(val).__name__}) could be inputs and labels, "
            "or two splits. Write (X, y) with two arrays, or ((X, y), (X_val, y_val))."
        )
    return [train, val]


def _look_like_labels(values: Any, inputs: Any) -> bool:
    if not (
        isinstance(values, list) and isinstance(inputs, list) and len(values) == len(inputs) > 0
    ):
        return False
    return isinstance(values[0], Number | str) or getattr(values[0], "ndim", 1) == 0


def _collate(section: Data, parts: list[Any]) -> Collate | None:
    """`data.collate_fn`, or else each DataLoader's own. A split without a loader shares one."""
    if section.collate_fn is not None:
        return Collate.shared(resolve(section.collate_fn))
    functions = [part.collate_fn for part in parts if isinstance(part, DataLoader)]
    own = [None if function is default_collate else function for function in functions]
    return Collate(own[0], own[-1]) if any(own) else None


def _loaded_by(loader: DataLoader[Any]) -> Dataset[Any]:
    sampler, dataset = loader.sampler, loader.dataset
    if loader.batch_size is None:
        raise InputError(
            "data: this DataLoader has a batch_sampler or batch_size=None, but xlatrain makes "
            "the batches. Pass a data set of single examples."
        )
    covers_once = type(sampler) in (SequentialSampler, DistributedSampler) or (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and sampler.num_samples == len(sampler.data_source)
    )
    if not (covers_once or isinstance(dataset, IterableDataset)):
        raise InputError(
            f"data: this DataLoader's {type(sampler).__name__} would be ignored, since xlatrain "
            "samples for all cores. Pass its data set, or a Subset of it."
        )
    return dataset


def _dataset(source: Any, row_format: RowFormat) -> Any:
    """One split as a data set. A list's examples are stacked, unless a collate_fn must see them."""
    if is_a(source, "Dataset"):
        source = Rows(source, row_format)
    elif type(source) is Subset and is_a(source.dataset, "Dataset"):
        source = Subset(Rows(source.dataset, row_format), source.indices)
    if (columns := _columns(source)) is not None:
        source = from_columns(columns)
    if isinstance(source, Sized) and not isinstance(source, IterableDataset) and not len(source):
        raise InputError("data: a split has no examples.")
    if isinstance(source, list) and not _is_dataset(source[0]):
        if all(map(is_array, source)) and (len(source) == 2 or len({a.ndim for a in source}) > 1):
            shapes = ", ".join(str(tuple(array.shape)) for array in source[:4])
            raise InputError(
                f"data: a list of arrays with shapes {shapes} could be columns or examples. "
                "Write columns as a tuple: (X, y), or ((X, y), (X_val, y_val))."
            )
        return (not row_format.collate_fn and from_examples(source)) or source
    if not _is_dataset(source):
        raise InputError(
            f"data: cannot train on this {type(source).__name__}. Give a Dataset, a tuple or dict "
            "of arrays, a list of examples, or a (train, val) pair of those."
        )
    if not isinstance(source, IterableDataset) and not hasattr(source, "__len__"):
        raise InputError(
            f"data: {type(source).__name__} needs a __len__, or must be an IterableDataset."
        )
    return source


def _columns(source: Any) -> Any:
    """The arrays that `source` only wraps, or None. A subclass may do more, so types are exact."""
    if type(source) is TensorDataset:
        return tuple(source.tensors)
    if type(source) is Arrays:
        return source.columns
    if type(source) is Subset and (columns := _columns(source.dataset)) is not None:
        return from_columns(columns)[torch.as_tensor(source.indices, dtype=torch.int64)]
    if isinstance(source, Mapping):
        source = dict(source)
    if isinstance(source, tuple | dict):
        parts = source.values() if isinstance(source, dict) else source
        return source if all(map(is_array, parts)) else None
    return source if is_array(source) else None


def _classes(dataset: Any) -> list[str] | None:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    is_hf = is_a(dataset, "Dataset", "IterableDataset")
    names = class_names(dataset) if is_hf else getattr(dataset, "classes", None)
    return [str(name) for name in names] if isinstance(names, list | tuple) else None


def _label_count(dataset: Any) -> int:
    columns = dataset.columns if isinstance(dataset, Arrays) else None
    labels: Any = None
    if isinstance(columns, dict):
        labels = columns.get("labels", columns.get("label"))
    elif isinstance(columns, tuple | list) and len(columns) == 2:
        labels = columns[1]
    return int(labels.max()) + 1 if are_labels(labels) else 0


def _input_shape(dataset: Any) -> tuple[int, ...] | None:
    if isinstance(dataset, IterableDataset):
        return None  # Peeking would use up an example of a stream.
    first = tree_leaves(dataset[0])[0]
    return tuple(first.shape) if is_array(first) else None
