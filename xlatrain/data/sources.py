"""Turns a recipe's `data` section into splits."""

from collections.abc import Callable
from dataclasses import replace

from xlatrain.data.digits import load_digits
from xlatrain.data.holdout import hold_out
from xlatrain.data.objects import load_objects
from xlatrain.data.prepare import PrepareImages
from xlatrain.data.splits import Splits
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import Data, Normalize


def load_data(
    section: Data,
    seed: int,
    progress: Callable[[str], None] = lambda text: None,
    notice: Callable[[str], None] = lambda text: None,
) -> Splits:
    if not is_builtin(section.name):
        return hold_out(load_objects(section, notice), section.val_fraction, seed)
    splits = hold_out(load_digits(), section.val_fraction or 0.2, 0)
    statistics = Normalize(mean=[0.3053], std=[0.376])
    prepare = PrepareImages(section.image_size, section.crop, section.flip, statistics)
    return replace(
        splits, prepare=prepare, input_shape=prepare.output_shape((1, 8, 8)), num_classes=10
    )
