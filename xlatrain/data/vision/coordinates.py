"""Telling labels, which hold however an image is moved, from boxes and key points."""

import math
from dataclasses import astuple
from typing import Any

import torch
from torch.utils._pytree import tree_flatten_with_path
from torch.utils.data import IterableDataset

from xlatrain.data.splits import Collate, Splits
from xlatrain.data.vision.views import View, is_map
from xlatrain.errors import InputError
from xlatrain.seeding import GENERATORS, keeping_generators

_EXAMPLES_READ = 32


def named_parts(batch: Any) -> dict[str, Any]:
    """A batch's leaves, each by its place from 0 or its key, as in "1.boxes"."""
    return {
        ".".join(str(*astuple(key)) for key in path): leaf  # type: ignore[call-overload]
        for path, leaf in tree_flatten_with_path(batch)[0]
    }


def rows_of_classes(splits: Splits) -> list[str]:
    """The parts that hold a 0 or 1, or a probability, for each class, going by a batch.

    A stream tells of none, as reading it could use it up.
    """
    train: Any = splits.train
    if isinstance(train, IterableDataset):
        return []
    rows = (
        torch.linspace(0, len(train) - 1, _EXAMPLES_READ).round().long().clamp(max=len(train) - 1)
    )
    with GENERATORS, keeping_generators():
        try:
            first = train[0]
            if not splits.collate and _has_one_label(first):
                return []  # The usual case, in which decoding more images would show nothing.
            examples = [first, *(train[row] for row in rows[1:].tolist())]
            batch = (splits.collate or Collate(None, None))(examples, training=True)
        except Exception:  # A true fault is met in its turn, and told of better there.
            return []
    (_, images), *others = named_parts(batch).items()
    pixels = math.prod(getattr(images, "shape", ())[2:])
    return [name for name, part in others if _is_row_of_classes(part, pixels)]


def refuse_coordinates(parts: dict[str, Any], view: View) -> None:
    """Raises InputError for a part that has several numbers for each image, and is no map."""
    for name, part in parts.items():
        if not isinstance(part, torch.Tensor) or is_map(part, view.source, view.size):
            continue
        # An example's list of numbers is collated into a list of tensors.
        listed, _, place = name.rpartition(".")
        is_listed = bool(listed) and place == "1" and part.ndim == 1
        if is_listed or part.shape[1:].numel() > 1:
            name, shape = (listed, "a list") if is_listed else (name, list(part.shape[1:]))
            raise InputError(
                f"data: flip, crop, resized_crop and image_size move the images, but cannot move "
                f"part {name} of an example ({shape}), which may hold boxes or key points. Remove "
                "them, and move both in your data set or in data.device_transform. A mask moves "
                f"by itself if its shape ends in {list(view.source)}. If the part holds however "
                f'its image is moved, as a caption does, set data.invariant: ["{name}"].'
            )


def _has_one_label(example: Any) -> bool:
    if not (isinstance(example, tuple) and len(example) == 2):
        return False
    return isinstance(example[1], int | float) or getattr(example[1], "ndim", None) == 0


def _is_row_of_classes(part: Any, pixels: int) -> bool:
    if not isinstance(part, torch.Tensor) or part.ndim > 2 or part.is_complex():
        return False
    if part.shape[1:] == (pixels,):  # A mask that was flattened.
        return False
    are_shares = part.ndim == 2 and (part >= 0).all() and ((part.sum(1) - 1).abs() < 1e-3).all()
    return bool(are_shares or ((part == 0) | (part == 1)).all())
