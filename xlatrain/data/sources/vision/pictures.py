"""New pictures for a trained model, read as its built-in data set's own were."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from xlatrain.data.sources.arrays import as_tensor, is_array
from xlatrain.data.sources.vision.images import (
    as_label,
    converted,
    decode,
    picture,
    pixels,
    square,
    upright,
)
from xlatrain.errors import InputError


@dataclass(frozen=True, eq=False)
class Pictures(Dataset[tuple[torch.Tensor, Any]]):
    """A data set of paths, PIL images or uint8 tensors, each alone or before a target."""

    examples: Any
    channels: int
    side: int

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        image, label = self._read(index, at_least=self.side)
        return pixels(square(image, self.side)), label

    def original(self, index: int) -> tuple[Image.Image, Any]:
        return self._read(index)

    def _read(self, index: int, at_least: int | None = None) -> tuple[Image.Image, Any]:
        image = without_target(example := self.examples[index])
        if isinstance(image, str | os.PathLike):
            image = decode(Path(image).expanduser(), at_least)
        elif isinstance(image, Image.Image):
            image = upright(image)
        elif is_bytes(image) and image.ndim == 3 and len(image) in (1, 3):
            image = picture(as_tensor(image))
        else:
            found = (
                f"{image.dtype} {list(image.shape)}" if is_array(image) else type(image).__name__
            )
            raise InputError(
                f"predict: example {index} is {found}. Give paths, PIL images, or uint8 shaped "
                "(channels, height, width)."
            )
        # A collate_fn written for training expects a label.
        label = as_label(example[1]) if has_target(example) else 0
        return converted(image, "L" if self.channels == 1 else "RGB"), label


def has_target(example: Any) -> bool:
    """Whether it is a picture followed by numbers."""
    is_pair = isinstance(example, tuple | list) and len(example) == 2
    return is_pair and np.asarray(example[1]).dtype.kind in "biuf"


def without_target(example: Any) -> Any:
    return example[0] if isinstance(example, tuple | list) and example else example


def is_picture(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | Image.Image)


def is_bytes(value: Any) -> bool:
    return is_array(value) and as_tensor(value).dtype == torch.uint8
