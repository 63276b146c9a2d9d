"""Reads the inputs of `predict`, so that the model sees them as it saw its validation data."""

from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from xlatrain.data.fetch.files import Report
from xlatrain.data.objects import load_objects
from xlatrain.data.splits import Splits
from xlatrain.data.vision.pictures import is_bytes, is_picture, without_target
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data


def load_inputs(inputs: Any, section: Data, trained_on: Splits, notice: Report) -> Splits:
    """The inputs as a data set, which is the result's `train`."""
    read = trained_on.read_pictures
    if (
        read
        and isinstance(inputs, list | tuple)
        and inputs
        and is_picture(without_target(inputs[0]))
    ):
        return Splits(read(inputs), collate=trained_on.collate)
    splits = load_objects(Data(name=inputs, collate_fn=section.collate_fn), notice)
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
