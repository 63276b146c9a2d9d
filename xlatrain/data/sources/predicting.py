"""Reads the inputs of `predict` and `evaluate`, as the validation data was read."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate

from xlatrain.data.io.files import Report
from xlatrain.data.loading.collating import warn_of_random_draws
from xlatrain.data.sources.arrays import is_array
from xlatrain.data.sources.objects import load_objects
from xlatrain.data.sources.streams.huggingface import is_a
from xlatrain.data.sources.text.loading import load_texts
from xlatrain.data.sources.text.textfiles import Record
from xlatrain.data.sources.vision.folders import DEFAULT_SIZE
from xlatrain.data.sources.vision.loading import (
    with_explicit_options,
    with_image_options,
    with_models_statistics,
)
from xlatrain.data.sources.vision.pictures import has_target, is_bytes, is_picture, without_target
from xlatrain.data.sources.vision.transformed import Transformed
from xlatrain.data.splits import Arrays, PromptFormat, Splits
from xlatrain.errors import InputError
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import Data, Model
from xlatrain.seeding import GENERATORS, keeping_generators


def data_facts(splits: Splits, section: Data) -> dict[str, Any] | None:
    """What `stand_in` needs, for a run's summary. None where only the data itself will do."""
    train: Any = splits.train
    if splits.collate or section.transform is not None or isinstance(train, IterableDataset):
        return None
    with GENERATORS, keeping_generators():
        first = train[0]
    parts = len(first) if isinstance(first, tuple | list) else 1
    facts: dict[str, Any] = {"examples": len(train), "parts": parts}
    facts["prompt_format"] = splits.prompt_format and asdict(splits.prompt_format)
    if splits.read_pictures:
        channels, side, _ = first[0].shape
        # Only pictures that are smaller than `image_size` travel at a size of their own.
        is_resized = section.name == "image_folder" and side == (section.image_size or DEFAULT_SIZE)
        facts |= {"channels": channels, "side": 0 if is_resized else side}
    return facts


def stand_in(facts: dict[str, Any], section: Data, model: Model) -> Splits:
    """Blank examples that are prepared as the training data was, which may be far away by now."""
    columns = [torch.zeros(1, dtype=torch.int64)] * facts["parts"]
    if "side" in facts:
        side = facts["side"] or section.image_size or DEFAULT_SIZE
        columns[0] = torch.zeros(1, facts["channels"], side, side, dtype=torch.uint8)
    splits = Splits(Subset(Arrays(tuple(columns)), [0] * facts["examples"]))
    if form := facts.get("prompt_format"):
        splits = replace(splits, prompt_format=PromptFormat(**form))
    if "side" not in facts:
        return with_explicit_options(splits, section)
    return with_models_statistics(with_image_options(splits, section), section, model)


def load_inputs(
    inputs: Any,
    section: Data,
    trained_on: Splits,
    notice: Report,
    model: Model | None = None,
    passes: int = 1,
) -> Splits:
    """The inputs as a data set, which is the result's `train`."""
    first = inputs[0] if isinstance(inputs, list | tuple) and inputs else None
    if model and is_builtin(section.name) and section.name == "text":
        if isinstance(without_target(first), str | Record):
            return Splits(load_texts(inputs, section, model))
    elif isinstance(first, os.PathLike) and not trained_on.read_pictures:
        raise InputError(
            "This run's own data set read its files, so xlatrain cannot know how. Give "
            "Trainer.load(...).predict a data set like it."
        )
    splits = _read(inputs, section, trained_on, notice)
    _require_collated(splits, trained_on)
    if passes == 1:
        warn_of_random_draws(splits.train, splits.collate, "prediction", notice)
    return splits


def require_targets(inputs: Any) -> None:
    """Pictures with no label would all be scored as the first class."""
    data: Any = inputs.dataset if isinstance(inputs, DataLoader) else inputs
    if isinstance(data, IterableDataset):
        return
    are_columns = isinstance(data, tuple) and len(data) == 2 and all(map(is_array, data))
    if not (are_columns or (len(data) and has_target(data[0]))):
        raise InputError("evaluate needs (picture, class number) examples, or a folder of classes.")


def augmented(inputs: Any, trained_on: Splits) -> Any:
    """The inputs with `data.transform` as it is in training."""
    if not isinstance(inputs, Transformed):
        return inputs
    if isinstance(trained_on.train, Transformed):
        return replace(trained_on.train, source=inputs.source)
    return replace(inputs, keywords=dict.fromkeys(inputs.keywords, True))


def _read(inputs: Any, section: Data, trained_on: Splits, notice: Report) -> Splits:
    read = trained_on.read_pictures
    if (
        read
        and isinstance(inputs, list | tuple)
        and inputs
        and is_picture(without_target(inputs[0]))
    ):
        return Splits(read(inputs), collate=trained_on.collate)
    # The outputs must come in the inputs' order, so a stream is not shared out.
    given = Data(name=inputs, collate_fn=_collate_fn(inputs, section, trained_on), shard=False)
    splits = load_objects(given, notice)
    if splits.val is not None:
        raise InputError("predict was given two data sets. Give it one at a time.")
    if read is None:
        return splits
    if isinstance(splits.train, IterableDataset):
        if section.transform is not None:
            raise InputError("predict cannot apply data.transform to a stream. Give it a list.")
        return splits
    # Floats are what the user's transform has made already, and the device resizes plain bytes.
    first = without_target(splits.train[0])
    if is_picture(first) or (section.transform is not None and is_bytes(first)):
        return replace(splits, train=read(splits.train))
    return splits


def _collate_fn(inputs: Any, section: Data, trained_on: Splits) -> Any:
    """The one to set for the inputs: validation's, unless a DataLoader brings its own."""
    if isinstance(inputs, DataLoader):
        return section.collate_fn if inputs.collate_fn is default_collate else None
    if section.collate_fn is not None or trained_on.collate is None:
        return section.collate_fn
    # The validation loader's is written for examples like its own, and not for bare arrays.
    known = trained_on.train if trained_on.val is None else trained_on.val
    if is_a(inputs, "Dataset", "IterableDataset"):
        return trained_on.collate.val
    if not isinstance(inputs, Dataset | list) or inputs == []:
        return None
    if isinstance(inputs, IterableDataset) or isinstance(known, IterableDataset):
        are_streams = isinstance(inputs, IterableDataset) and isinstance(known, IterableDataset)
        return trained_on.collate.val if are_streams else None
    return trained_on.collate.val if _parts(inputs[0]) == _parts(known[0]) else None


def _require_collated(inputs: Splits, trained_on: Splits) -> None:
    """A collate_fn that is written for examples with labels may fail on those without."""
    data, known = inputs.train, trained_on.train
    if (
        not inputs.collate
        or isinstance(data, IterableDataset)
        or isinstance(known, IterableDataset)
    ):
        return
    if _parts(data[0]) != _parts(known[0]):
        try:
            inputs.collate([data[0]] * 3)
        except Exception as error:
            raise InputError(
                f"predict: the collate_fn failed on these inputs ({error}). They have other parts "
                "than the training examples. Add labels, which are not read, or pass a DataLoader "
                "with a collate_fn of its own."
            ) from None


def _parts(example: Any) -> object:
    if isinstance(example, Mapping):
        return Mapping
    return len(example) if isinstance(example, tuple) else None
