"""Decodes image files on the host."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch.utils.data import Dataset

from xlatrain.data.fetch.files import Report
from xlatrain.errors import InputError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pillow goes by content, and hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


@dataclass(frozen=True, eq=False)
class ImageFiles(Dataset[tuple[torch.Tensor, int]]):
    """Labelled files, read as uint8 RGB squares of `side` pixels."""

    folder: Path
    # Two arrays and no list: a million examples stay small, and quick to send to a worker.
    names: np.ndarray
    labels: np.ndarray
    side: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = decode(self.path(index), at_least=self.side)
        return pixels(square(image, self.side)), int(self.labels[index])

    def original(self, index: int) -> tuple[Image.Image, int]:
        return decode(self.path(index)), int(self.labels[index])

    def path(self, index: int) -> Path:
        return self.folder / os.fsdecode(self.names[index])

    def statuses(self, progress: Report) -> Iterator[os.stat_result]:
        folder, label = os.fsencode(self.folder), f"Checking the files in {self.folder}"
        for name in self.names:
            progress(label)
            try:
                yield os.stat(folder + b"/" + name)  # noqa: PTH116 - a Path for each file is slow
            except OSError as error:
                raise _unreadable(self.folder / os.fsdecode(name), error) from error


def decode(path: Path, at_least: int | None = None) -> Image.Image:
    """The picture as a viewer shows it, in RGB. A JPEG may come smaller, down to `at_least`."""
    with opened(path) as image:
        if at_least:
            image.draft("RGB", (at_least, at_least))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return converted(image, "RGB")


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory and garbles a rotated one.
        with path.open("rb") as file, Image.open(file, formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError as error:
        raise _unreadable(path, "unknown format") from error
    except Exception as error:  # Pillow's decoders raise many types.
        raise _unreadable(path, error) from error


def _unreadable(path: Path, reason: object) -> InputError:
    return InputError(f"Cannot read the image {path} ({reason}). Replace or remove it.")


def converted(image: Image.Image, mode: str) -> Image.Image:
    """`Image.convert`, but it scales 16-bit values and shows white behind transparent pixels."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise InputError("its pixels have no known range: only 8 and 16 bits are read")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def square(image: Image.Image, side: int) -> Image.Image:
    """Resize the shorter side and keep the centre, as torchvision does, but in one pass."""
    if image.size == (side, side):
        return image
    edges = []
    for length in image.size:
        scaled = side * length // min(image.size)
        start = round((scaled - side) / 2)
        edges.append((start * length / scaled, (start + side) * length / scaled))
    (left, right), (top, bottom) = edges
    return image.resize((side, side), Image.Resampling.BILINEAR, (left, top, right, bottom))


def pixels(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy())


def picture(image: torch.Tensor) -> Image.Image:
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())
