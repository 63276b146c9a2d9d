"""Finds the splits, classes and images in a folder as people really have it."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xlatrain.data.io.files import Report
from xlatrain.data.sources.vision.images import suffixes
from xlatrain.data.splits import TEST_NAMES, validation_name
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", *TEST_NAMES)  # In order of preference.
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(TRAIN_NAMES + VAL_NAMES)})(?![a-z])", re.IGNORECASE)
CLUTTER = ("__macosx", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini")
# Tiny-ImageNet keeps its validation images in one folder, and their classes in this file.
ANNOTATIONS = "val_annotations.txt"
EXPECTED = "Expected train/CLASS/IMAGE and val/CLASS/IMAGE, or CLASS/IMAGE."


@dataclass(frozen=True)
class Listing:
    """A split's images: their paths under `folder`, as bytes, and their labels."""

    folder: Path
    names: np.ndarray
    labels: np.ndarray


def scan(
    root: Path, section: Data, progress: Report, notice: Report
) -> tuple[list[str], list[Listing]]:
    """The class names, and the training images followed by the validation images, if any."""
    if not root.is_dir():
        raise InputError(f"data.root: {root} is not a folder. {EXPECTED}")
    train_folder, val_folder = _split_folders(root, section)
    train = _by_class(train_folder, progress, notice)
    if len(train) < 2:
        raise InputError(
            f"{train_folder} has {len(train)} class folder(s) with images, "
            f"but two or more are needed. {EXPECTED}"
        )
    classes = sorted(train)
    labels = {name.casefold(): label for label, name in enumerate(classes)}
    labels |= {name: label for label, name in enumerate(classes)}
    listings = [_listing(train_folder, train, labels)]
    if val_folder is None:
        return classes, listings
    val = _by_class(val_folder, progress, notice)
    if list(val) == ["images"] and "images" not in labels and (val_folder / ANNOTATIONS).is_file():
        val = _by_annotation(val["images"], val_folder / ANNOTATIONS)
    unknown = [name for name in val if name not in labels and name.casefold() not in labels]
    if len(unknown) == len(val) and val_folder.name.lower() in TEST_NAMES and not section.val_split:
        notice(f"{val_folder} is not used: its images are not in class folders.")
    elif len(unknown) == len(val) == 1:
        raise InputError(
            f"{val_folder} has all its images in '{unknown[0]}', which is not a class. Sort them "
            f"into folders named as those in {train_folder}. Or move {val_folder.name}/ away, and "
            "set data.val_fraction."
        )
    elif unknown:
        raise InputError(
            f"{val_folder} has {len(unknown)} class(es) with no images in {train_folder}, "
            f"such as '{unknown[0]}'. Rename or remove them."
        )
    elif not val:
        raise InputError(f"{val_folder} has no images in class folders. {EXPECTED}")
    else:
        listings.append(_listing(val_folder, val, labels))
    return classes, listings


def train_folder_in(root: Path) -> Path | None:
    """`train/`, unless it has no folders in it: then it is a class, with pictures of trains."""
    folder = _named(root, TRAIN_NAMES) if root.is_dir() else None
    return folder if folder and _folders(folder) else None


def training_images_in(root: Path) -> Path:
    """`train/` or `train_images/`, if a competition's folder has one; else the folder itself."""
    return _named(root, (*TRAIN_NAMES, "train_images")) or root


def images_in(folder: Path, progress: Report) -> list[str]:
    """The path from `folder` to each image under it, sorted."""
    start = len(str(folder / "_")) - 1
    files = _files(folder, (), progress)
    return sorted(path[start:] for path in files if path.lower().endswith(suffixes()))


def without_suffix(name: str) -> str:
    """Only an image's suffix goes, as an id such as 1.2.840 may have dots of its own."""
    return name.rpartition(".")[0] if name.lower().endswith(suffixes()) else name


def _split_folders(root: Path, section: Data) -> tuple[Path, Path | None]:
    root = _unwrapped(root)
    train, folders = train_folder_in(root), _folders(root)
    val = validation_name([folder.name for folder in folders if train], VAL_NAMES, section)
    if train:
        return _without_double(train), _without_double(root / val) if val else None
    # Training on "seg_train" against "seg_test" would run without complaint.
    splits = [folder for folder in folders if SPLIT_WORD.search(folder.name)]
    if splits and (len(splits) == len(folders) or any(map(_folders, splits))):
        raise InputError(
            f"{splits[0]} looks like a split, but there is no train/ with class folders. {EXPECTED}"
        )
    return root, None


def _unwrapped(folder: Path) -> Path:
    """Step into folders that only wrap another, as unpacking an archive leaves them."""
    while len(inside := _folders(folder)) == 1 and _folders(inside[0]):
        leads_back = folder.resolve().is_relative_to(inside[0].resolve())
        if leads_back or train_folder_in(folder):
            break
        folder = inside[0]
    return folder


def _without_double(split: Path) -> Path:
    return split / split.name if _folders(split) == [split / split.name] else split


def _named(root: Path, names: tuple[str, ...]) -> Path | None:
    folders = {folder.name.lower(): folder for folder in _folders(root)}
    return next((folders[name] for name in names if name in folders), None)


def _by_class(split: Path, progress: Report, notice: Report) -> dict[str, list[bytes]]:
    classes: dict[str, list[bytes]] = {}
    skipped = [e.path for e in _entries(split) if not e.is_dir() and e.name != ANNOTATIONS]
    start = len(os.fsencode(split / "_")) - 1
    for folder in _folders(split):
        images = []
        for path in _files(folder, (split.resolve(),), progress):
            if path.lower().endswith(suffixes()):
                images.append(os.fsencode(path)[start:])
            else:
                skipped.append(path)
        if images:
            # macOS stores accents as separate characters.
            classes.setdefault(unicodedata.normalize("NFC", folder.name), []).extend(images)
        else:
            notice(f"{folder} has no images, so it is skipped.")
    if skipped:
        kinds = Counter(Path(path).suffix.lower() or "no extension" for path in skipped)
        counts = ", ".join(f"{kind}: {count:,}" for kind, count in kinds.most_common(5))
        notice(
            f"Skipped {len(skipped):,} file(s) that are not images in a class folder, "
            f"such as {skipped[0]} ({counts})."
        )
    return classes


def _by_annotation(images: list[bytes], annotations: Path) -> dict[str, list[bytes]]:
    """Sorts images into classes by lines that start with a file's name and its class."""
    rows = (line.split() for line in annotations.read_text("utf-8-sig", "replace").splitlines())
    class_of = {row[0]: row[1] for row in rows if len(row) > 1}
    classes: dict[str, list[bytes]] = {}
    for image in images:
        if (name := Path(os.fsdecode(image)).name) not in class_of:
            raise InputError(
                f"{annotations} gives no class for {name}. Add it, or remove the image."
            )
        classes.setdefault(class_of[name], []).append(image)
    return classes


def _listing(folder: Path, classes: dict[str, list[bytes]], labels: dict[str, int]) -> Listing:
    order = sorted(classes)
    names = np.array([path for name in order for path in classes[name]])
    numbers = [labels[name if name in labels else name.casefold()] for name in order]
    return Listing(folder, names, np.repeat(numbers, [len(classes[name]) for name in order]))


def _files(folder: Path, ancestors: tuple[Path, ...], progress: Report) -> Iterator[str]:
    progress(f"Listing {folder}")
    real = folder.resolve()
    if real in ancestors:  # A link that leads back.
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(Path(entry.path), (*ancestors, real), progress)
        else:
            yield entry.path


def _folders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [e for e in entries if e.name[0] != "." and e.name.lower() not in CLUTTER]
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from error
    return sorted(visible, key=lambda entry: entry.name)
