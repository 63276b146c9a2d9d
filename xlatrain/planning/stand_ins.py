"""Data of the right shapes and size, with nothing downloaded, decoded or tokenised."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset, default_collate

from xlatrain.data.holdout import hold_out
from xlatrain.data.io.files import Report
from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.text.loading import example_batch, is_packed
from xlatrain.data.sources.text.samples import located
from xlatrain.data.sources.text.textfiles import find_files, read_records
from xlatrain.data.sources.vision.folders import DEFAULT_SIZE, load_folder
from xlatrain.data.sources.vision.loading import with_image_options
from xlatrain.data.splits import Arrays, Splits
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import Recipe
from xlatrain.trees import Tree, map_tensors

# An image's shape, the sizes of the two splits, and the classes.
_DOWNLOADS = {
    "mnist": ((1, 28, 28), 60_000, 10_000, 10),
    "fashion_mnist": ((1, 28, 28), 60_000, 10_000, 10),
    "cifar10": ((3, 32, 32), 50_000, 10_000, 10),
    "cifar100": ((3, 32, 32), 50_000, 10_000, 100),
}
_ASSUMED_CLASSES = 1000
# Stands for a size that is not known, and is never reported.
_PLENTY = 2**21


class StandIn(NamedTuple):
    """Data in place of a recipe's, and whether its size is the real one's."""

    splits: Splits
    size_is_known: bool = True


def stand_in(recipe: Recipe, note: Report) -> StandIn:
    section = recipe.data
    name = section.name if is_builtin(section.name) else None
    if name == "text":
        return _text(recipe, note)
    if name == "image_folder":
        splits, size_is_known = _image_folder(recipe, note)
    elif name in _DOWNLOADS:
        shape, train, val, classes = _DOWNLOADS[name]
        splits = Splits(
            _images(shape, train), _images(shape, val), _names(classes), test_split="test"
        )
        splits, size_is_known = hold_out(splits, section, recipe.seed), True
    else:
        return StandIn(load_data(section, recipe.seed, model=recipe.model))
    return StandIn(with_image_options(splits, section), size_is_known)


def _image_folder(recipe: Recipe, note: Report) -> StandIn:
    section = recipe.data
    if section.url is None and Path(section.root).expanduser().exists():
        uncached = section.model_copy(update={"cache": False})
        found = load_folder(uncached, recipe.seed, _silent, _silent, recipe.label_type())
        if section.cache:
            found = replace(found, train=_in_memory(found.train), val=_in_memory(found.val))
        return StandIn(found)
    side = section.image_size or DEFAULT_SIZE
    classes = recipe.model.num_classes or recipe.model.args.get("num_classes") or _ASSUMED_CLASSES
    note(
        f"The images are not in {section.root}, so they are assumed to be RGB, of {side} pixels or "
        f"more, and in {classes:,} classes. Evaluation is left out."
    )
    images = _loaded(_images((3, side, side), _PLENTY))
    return StandIn(Splits(images, None, _names(classes)), size_is_known=False)


def _text(recipe: Recipe, note: Report) -> StandIn:
    section = recipe.data
    example = example_batch(section, recipe.model, 1)
    note("Every row is taken at the recipe's greatest length, and padding counts as tokens.")
    packed = is_packed(section, recipe.model)
    root = located(section.root)
    if packed or not Path(root).exists():
        why = "Packed rows are not counted" if packed else f"There is no {section.root}"
        note(f"{why}, so the data's size is not known. Evaluation is left out.")
        return StandIn(Splits(_loaded(_repeated(example, _PLENTY))), size_is_known=False)
    sizes = (sum(1 for file in files for _ in read_records(file)) for files in find_files(root))
    parts: list[Any] = [_loaded(_repeated(example, size)) for size in sizes]
    return StandIn(hold_out(Splits(*parts), section, recipe.seed))


def _in_memory(files: Any) -> Any:
    return files and _repeated(tuple(default_collate([files[0]])), len(files))


def _images(shape: tuple[int, ...], count: int) -> Arrays:
    return _repeated((torch.zeros(1, *shape, dtype=torch.uint8), torch.tensor([0])), count)


def _repeated(batch_of_one: Tree, count: int) -> Arrays:
    return Arrays(map_tensors(lambda column: column.expand(count, *column.shape[1:]), batch_of_one))


def _loaded(data: Arrays) -> Subset[Any]:
    """Like files, this is read an example at a time and never kept on the device."""
    return Subset(data, range(len(data)))


def _names(classes: int) -> list[str]:
    return [str(label) for label in range(classes)]


def _silent(_: str) -> None:
    """A run would say this, and a plan need not."""
