"""Applies a user's own transform to each image of a built-in data set, on the host."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch.utils.data import Dataset

from xlatrain.data.fetch.files import Report
from xlatrain.data.splits import Splits
from xlatrain.data.vision.images import ImageFiles, converted, picture, pixels, square
from xlatrain.errors import InputError
from xlatrain.recipe.lookup import resolve
from xlatrain.seeding import generator_states


@dataclass(frozen=True, eq=False)
class Transformed(Dataset[tuple[torch.Tensor, int]]):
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

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.from_originals:
            original, label = self.source.original(index)
        else:
            stored, label = self.source[index]
            original = picture(stored)
        image = _as_tensor(self.transform(original, **self.keywords))
        if self.dtype not in (None, image.dtype):
            raise InputError(
                "data.transform returns floats for some images but not for others, so only some "
                "would be normalized. Return the same kind for training and validation."
            )
        if self.side and image.shape[1:] != (self.side, self.side):
            image = pixels(square(picture(image), self.side))
        return image, int(label)


def with_transform(splits: Splits, reference: Any, size: int | None, notice: Report) -> Splits:
    """Both splits get the transform, so that validation cannot silently see other pixels."""
    transform = resolve(reference)
    if isinstance(transform, type):
        transform = transform()
    if not callable(transform):
        raise InputError(f"data.transform must be callable, not {type(transform).__name__}.")
    knows_split = (
        "training" in inspect.signature(getattr(transform, "forward", transform)).parameters
    )
    train = Transformed(
        splits.train,
        transform,
        {"training": True} if knows_split else {},
        from_originals=isinstance(splits.train, ImageFiles),
    )
    first = train[0][0]
    side = None
    if size and first.dtype == torch.uint8:  # Enlarging is left to the device.
        side = min(size, max(min(first.shape[1:]), splits.train[0][0].shape[-1]))
    train = replace(train, dtype=first.dtype, side=side)
    val = replace(train, source=splits.val, keywords={"training": False} if knows_split else {})
    read = splits.read_pictures
    assert read is not None
    splits = replace(splits, train=train, read_pictures=lambda new: replace(val, source=read(new)))
    if splits.val is None:
        return splits
    before = generator_states()
    val[0]
    if generator_states() != before:
        notice(
            "data.transform draws random numbers for validation images too. Give it a "
            "`training` parameter, and augment only when that is true."
        )
    return replace(splits, val=val)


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
