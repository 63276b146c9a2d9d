"""Turns a recipe's `data` section into splits."""

import math
import time
from dataclasses import replace

from torch.utils.data import IterableDataset

from xlatrain.data.holdout import hold_out
from xlatrain.data.io.files import Report
from xlatrain.data.loading.collating import warn_of_random_draws
from xlatrain.data.sources.objects import load_objects, resolve_objects
from xlatrain.data.sources.text.corruption import Corrupted
from xlatrain.data.sources.text.loading import load_text, text_among
from xlatrain.data.sources.vision.loading import (
    load_images,
    with_explicit_options,
    with_models_statistics,
)
from xlatrain.data.sources.vision.shards import load_shards
from xlatrain.data.splits import Splits, refuse_keys
from xlatrain.data.weighting import with_sample_weights
from xlatrain.errors import strict_notice
from xlatrain.hf.library import load_tokenizer
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import WHOLE, Data, LabelType, Model

HEARTBEAT_SECONDS = 0.2
_FOR_TEXT = ("fields", "max_length", "pack", "chat", "preferences")
_FOR_IMAGES = ("image_size", "crop", "resized_crop", "erase", "flip", "mixup", "cutmix")


def load_data(
    section: Data,
    seed: int,
    progress: Report = lambda text: None,
    notice: Report = lambda text: None,
    model: Model | None = None,
    label_type: LabelType = "class",
    is_new: bool = True,
) -> Splits:
    """Read the data, after downloading, unpacking and caching whatever is missing.

    `progress` is a heartbeat during long work. `notice` gets what a user should be told once.
    `model` tells how text is to be tokenised, and images normalized. If the run `is_new`, a
    `StrictWarning` is raised as an error.
    """
    notice, progress = strict_notice(notice, is_new), _throttled(progress)
    if is_builtin(section.name) and section.name == "text":
        assert model is not None
        splits = load_text(section, model, seed, progress, notice)
    elif is_builtin(section.name) and section.name == "webdataset":
        splits = load_shards(section, seed)
    elif is_builtin(section.name):
        splits = load_images(section, seed, progress, notice, label_type)
    else:
        splits = _load_own(section, model, seed, progress, notice)
    if splits.val is None and section.val_fraction is None:
        remedy = " Set data.val_fraction to hold one out."
        notice(
            "The data has no validation split."
            + remedy * (not isinstance(splits.train, IterableDataset))
        )
    if not isinstance(splits.val, Corrupted):
        warn_of_random_draws(splits.val, splits.collate, "validation", notice)
    return with_sample_weights(with_models_statistics(splits, section, model), section)


def _load_own(
    section: Data, model: Model | None, seed: int, progress: Report, notice: Report
) -> Splits:
    refuse_keys(section, ("url", "transform", "cache"), "is for built-in data sets")
    given = resolve_objects(section)
    if model and (tables := text_among(given.parts, section, model)):
        refuse_keys(section, _FOR_IMAGES, "has no effect with text")
        test_split = None if section.val_split else given.test_split
        if test_split and (section.folds or section.val_fraction not in (None, 0, WHOLE)):
            tables, test_split = tables[:1], None  # What is held out takes its place.
        splits = load_text(section, model, seed, progress, notice, tables)
        return replace(splits, test_split=test_split)
    # Not an error: they stay in a recipe for text whose data.name alone is overridden.
    if unused := [f"data.{key}" for key in _FOR_TEXT if getattr(section, key)]:
        notice(f"This data is used as it is, and not tokenised. Unused: {', '.join(unused)}.")
    splits = hold_out(load_objects(section, notice, given), section, seed)
    splits = with_explicit_options(splits, section)
    if section.tokenizer is not None:
        splits = replace(splits, tokenizer=load_tokenizer(section.tokenizer))
    return splits


def _throttled(progress: Report) -> Report:
    last = -math.inf

    def report(text: str) -> None:
        nonlocal last
        if time.monotonic() - last >= HEARTBEAT_SECONDS:
            last = time.monotonic()
            progress(text)

    return report
