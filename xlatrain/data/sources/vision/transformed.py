"""Applies a user's own transform to each image of a built-in data set, on the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch.utils.data import Dataset

from xlatrain.data.sources.vision.images import as_label, converted, picture, pixels, square
from xlatrain.data.splits import Splits, takes_training
from xlatrain.data.targets import targets_of
from xlatrain.errors import InputError
from xlatrain.recipe.lookup import resolve
from xlatrain.recipe.schema import Data
from xlatrain.seeding import keeping_generators


@dataclass(frozen=True, eq=False)
class Transformed(Dataset[tuple[torch.Tensor, Any]]):
    """The labelled images of `source`, each passed through `transform`."""

    source: Any
    transform: Callable[..., Any]
    keywords: dict[str, bool]
    # What the first training example came out as; None while that is being found out.
    dtype: torch.dtype | None = None
    side: int | None = None
    # Files are given at their own size, and anything else as it is stored.
    from_originals: bool = False

    def __len__(self) -> int:
        return len(self.source)

    @property
    def targets(self) -> Any:
        return targets_of(self.source)

    def original(self, index: int) -> tuple[Image.Image, int]:
        if self.from_originals:
            return self.source.original(index)
        stored, label = self.source[index]
        return picture(stored), label

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        original, label = self.original(index)
        image = _as_tensor(self.transform(original, **self.keywords))
        if self.dtype not in (None, image.dtype):
            raise InputError(
                "data.transform returns floats for some images but not for others, so only some "
                "would be normalized. Return the same kind for training and validation."
            )
        if self.side and image.shape[1:] != (self.side, self.side):
            image = pixels(square(picture(image), self.side))
        return image, as_label(label)


def with_transform(splits: Splits, section: Data, size: int | None) -> tuple[Splits, int | None]:
    """Gives both splits `data.transform`, so that validation cannot silently see other pixels.

    Also returns the size that the device is to give the images: `size`, unless that is only a
    default and the transform has sized them itself.
    """
    transform = resolve(section.transform)
    if isinstance(transform, type):
        transform = transform()
    if not callable(transform):
        raise InputError(f"data.transform must be callable, not {type(transform).__name__}.")
    train, val = (
        Transformed(
            splits.train,
            transform,
            {"training": training} if takes_training(transform) else {},
            from_originals=hasattr(splits.train, "original"),
        )
        for training in (True, False)
    )
    first = train[0][0]
    sides: list[int | None] = [None, None]
    if size and first.dtype == torch.uint8:
        if section.image_size is None and (own := _own_size(train)):
            side, varies = own
            # Validation is made to match, unless the transform gives it one shape of its own.
            _, val_varies = _own_size(val) or (side, True)
            sides, size = [side if varies else None, side if val_varies else None], None
        else:  # Enlarging is left to the device.
            sides = [min(size, max(min(first.shape[1:]), splits.train[0][0].shape[-1]))] * 2
    train = replace(train, dtype=first.dtype, side=sides[0])
    val = replace(val, source=splits.val, dtype=first.dtype, side=sides[1])
    read = splits.read_pictures
    assert read is not None
    splits = replace(
        splits,
        train=train,
        val=None if splits.val is None else val,
        read_pictures=lambda new: replace(val, source=read(new)),
    )
    if splits.val is not None:
        val[0]  # A transform that scales only one split is refused before training.
    return splits, size


def _own_size(images: Transformed) -> tuple[int, bool] | None:
    """The shorter side that the transform gives any picture, and whether the longer one varies.

    None if it leaves the size to the picture.
    """
    original, _ = images.original(0)
    side = max(original.size)
    try:
        with keeping_generators():
            wide, tall = (
                _as_tensor(images.transform(original.resize(size), **images.keywords)).shape[1:]
                for size in ((side * 3 // 2 + 1, side), (side * 5 // 4 + 1, side * 2))
            )
    except Exception:  # It is written for the data's one size.
        return None
    return (min(wide), wide != tall) if min(wide) == min(tall) else None


def _as_tensor(image: Any) -> torch.Tensor:
    if isinstance(image, Image.Image):
        return pixels(converted(image, "L" if image.mode in ("1", "L") else "RGB"))
    if isinstance(image, torch.Tensor):
        image = image.as_subclass(torch.Tensor)
        if image.is_floating_point():
            return image.float()
        if image.dtype == torch.uint8 and image.ndim == 3 and len(image) in (1, 3):
            return image
    raise InputError(
        "data.transform must return a PIL image, a float tensor, or a uint8 tensor of shape "
        f"(1 or 3, height, width), not this {type(image).__name__}."
    )
