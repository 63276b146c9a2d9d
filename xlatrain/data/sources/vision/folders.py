"""The `image_folder` data set."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset

from xlatrain.data.holdout import hold_out
from xlatrain.data.io.archives import unpack
from xlatrain.data.io.download import download
from xlatrain.data.io.files import Report, digest, ensure, shown
from xlatrain.data.sources.vision.cache import cached
from xlatrain.data.sources.vision.images import ImageFiles, opened
from xlatrain.data.sources.vision.labels import read_labels
from xlatrain.data.sources.vision.listing import scan, train_folder_in, without_suffix
from xlatrain.data.splits import TEST_NAMES, Splits
from xlatrain.recipe.schema import Data, LabelType

DEFAULT_SIZE = 224
HEADERS_TO_READ = 128


def load_folder(
    section: Data, seed: int, progress: Report, notice: Report, label_type: LabelType = "class"
) -> Splits:
    root = Path(section.root).expanduser().absolute()
    if section.url and not train_folder_in(root):
        root = _unpacked(section.url, root, progress)
    size = section.image_size or DEFAULT_SIZE
    table = read_labels(section, label_type, progress, notice) if section.labels else None
    classes, listings = (
        (table.classes, [table.listing]) if table else scan(root, section, progress, notice)
    )
    parts = [ImageFiles(part.folder, part.names, part.labels, size) for part in listings]
    side = _side_to_send(parts, size, progress)
    train, *val = (replace(part, side=side) for part in parts)
    name = listings[-1].folder.name
    test_split = f"the folder {name}/" if val and name.lower() in TEST_NAMES else None
    found = Splits(train, val[0] if val else None, classes, test_split=test_split)
    splits = hold_out(found, section, seed)
    if splits.val is not None:
        source = listings[-1 if splits.is_held_out is None else 0]
        ids = table.ids if table else _ids(source.names)
        splits = replace(splits, val_ids=ids if splits.val_ids is None else ids[splits.val_ids])

    def finished(split: Any, name: str) -> Any:
        if isinstance(split, Subset):
            rows = split.indices
            split = replace(train, names=train.names[rows], labels=train.labels[rows])
        return cached(split, root, name, progress) if split and section.cache else split

    first = finished(splits.train, "train")
    # Under `eval --whole` both splits are the same images.
    second = first if splits.val is splits.train else finished(splits.val, "val")
    return replace(splits, train=first, val=second, label_columns=table.columns if table else None)


def _ids(names: np.ndarray) -> np.ndarray:
    """Each image's path in its split, without the suffix: classes may have files of one name."""
    return np.array([without_suffix(os.fsdecode(name)) for name in names])


def _unpacked(url: str, root: Path, progress: Report) -> Path:
    name = shown(url).rpartition("/")[2]
    # The digest keeps two archives of one name apart.
    folder = root / f"{name.partition('.')[0][:40] or 'images'}-{digest(url, 8)}"

    def make(partial: Path) -> None:
        partial.mkdir()
        if (root / name).is_file():
            unpack(root / name, partial, str(root / name), progress)
        else:
            archive = partial / f".{folder.name}.download"
            download(url, archive, progress)
            unpack(archive, partial, shown(url), progress)
            archive.unlink()

    ensure(folder, make, progress)
    return folder


def _side_to_send(parts: list[ImageFiles], size: int, progress: Report) -> int:
    """Small images of one size travel as they are, and the device enlarges them.

    Opening a million files is too slow, so this opens a spread of them and then the largest ones:
    a picture with more detail than the rest is a larger file.
    """
    sizes: set[tuple[int, int]] = set()

    def all_small(images: ImageFiles, rows: np.ndarray) -> bool:
        for row in rows:
            progress(f"Measuring the images in {images.folder}")
            with opened(images.path(row)) as image:
                sizes.add(image.size)
            if len(sizes) > 1 or min(image.size) >= size:
                return False
        return True

    for images in parts:
        if not all_small(images, np.arange(0, len(images), len(images) // HEADERS_TO_READ + 1)):
            return size
        lengths = np.fromiter((status.st_size for status in images.statuses(progress)), np.int64)
        if not all_small(images, lengths.argsort(kind="stable")[-HEADERS_TO_READ:]):
            return size
    return min(sizes.pop())
