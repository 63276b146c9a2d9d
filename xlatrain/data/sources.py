"""Turns a recipe's `data` section into splits."""

import math
import time
from dataclasses import replace

from torch.utils.data import IterableDataset

from xlatrain.data.collating import warn_of_random_draws
from xlatrain.data.fetch.files import Report
from xlatrain.data.holdout import hold_out
from xlatrain.data.objects import load_objects
from xlatrain.data.splits import Splits, refuse_keys
from xlatrain.data.text.corruption import Corrupted
from xlatrain.data.text.loading import load_text
from xlatrain.data.vision.loading import load_images, with_explicit_options, with_models_statistics
from xlatrain.data.vision.shards import load_shards
from xlatrain.data.weighting import with_sample_weights
from xlatrain.hf.library import load_tokenizer
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import Data, LabelType, Model

HEARTBEAT_SECONDS = 0.2


def load_data(
    section: Data,
    seed: int,
    progress: Report = lambda text: None,
    notice: Report = lambda text: None,
    model: Model | None = None,
    label_type: LabelType = "class",
) -> Splits:
    """Read the data, after downloading, unpacking and caching whatever is missing.

    `progress` is a heartbeat during long work. `notice` gets what a user should be told once.
    `model` tells how text is to be tokenised, and images normalized.
    """
    if is_builtin(section.name) and section.name == "text":
        assert model is not None
        splits = load_text(section, model, seed, _throttled(progress), notice)
    elif is_builtin(section.name) and section.name == "webdataset":
        splits = load_shards(section, seed)
    elif is_builtin(section.name):
        splits = load_images(section, seed, _throttled(progress), notice, label_type)
    else:
        refuse_keys(section, ("url", "transform", "cache"), "is for built-in data sets")
        splits = hold_out(load_objects(section, notice), section, seed)
        splits = with_explicit_options(splits, section)
        if section.tokenizer is not None:
            splits = replace(splits, tokenizer=load_tokenizer(section.tokenizer))
    if splits.val is None and section.val_fraction is None:
        remedy = " Set data.val_fraction to hold one out."
        notice(
            "The data has no validation split."
            + remedy * (not isinstance(splits.train, IterableDataset))
        )
    if not isinstance(splits.val, Corrupted):
        warn_of_random_draws(splits.val, splits.collate, "validation", notice)
    return with_sample_weights(with_models_statistics(splits, section, model), section)


def _throttled(progress: Report) -> Report:
    last = -math.inf

    def report(text: str) -> None:
        nonlocal last
        if time.monotonic() - last >= HEARTBEAT_SECONDS:
            last = time.monotonic()
            progress(text)

    return report
