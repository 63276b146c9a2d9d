"""Reads the inputs of `predict`, so that the model sees them as it saw its validation data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from xlatrain.data.collating import warn_of_random_draws
from xlatrain.data.fetch.files import Report
from xlatrain.data.objects import load_objects
from xlatrain.data.splits import Splits
from xlatrain.data.streams.huggingface import is_a
from xlatrain.data.vision.pictures import is_bytes, is_picture, without_target
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data


def load_inputs(inputs: Any, section: Data, trained_on: Splits, notice: Report) -> Splits:
    """The inputs as a data set, which is the result's `train`."""
    splits = _read(inputs, section, trained_on, notice)
    _require_collated(splits, trained_on)
    warn_of_random_draws(splits.train, splits.collate, "prediction", notice)
    return splits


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
