"""Decodes image files on the host."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch.utils.data import Dataset

from xlatrain.data.io.files import Report
from xlatrain.errors import InputError

# Pillow runs an outside program for EPS, as it would for one inside IPTC. The rest it only names.
_NOT_DECODED = ("EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
# What turns a picture upright, by its EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HOLD_ORIENTATION = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")


@cache
def formats() -> tuple[str, ...]:
    """The formats that the installed Pillow decodes by itself, the common ones first."""
    Image.preinit()
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_DECODED)


@cache
def suffixes() -> tuple[str, ...]:
    """How the names of those formats' files end."""
    read = (*formats(), "MPO")  # The JPEG reader opens these.
    return tuple(suffix for suffix, name in Image.registered_extensions().items() if name in read)


@dataclass(frozen=True, eq=False)
class ImageFiles(Dataset[tuple[torch.Tensor, Any]]):
    """Labelled files, read as uint8 RGB squares of `side` pixels."""

    folder: Path
    # Two arrays and no list: a million examples stay small, and quick to send to a worker.
    names: np.ndarray
    # A class for each image, or a row of floats.
    labels: np.ndarray
    side: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        image = decode(self.path(index), at_least=self.side)
        return pixels(square(image, self.side)), as_label(self.labels[index])

    def original(self, index: int) -> tuple[Image.Image, Any]:
        return decode(self.path(index)), as_label(self.labels[index])

    @property
    def targets(self) -> np.ndarray:
        return self.labels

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


def as_label(value: Any) -> int | torch.Tensor:
    """A class as a Python number, and anything else as a tensor."""
    array = np.asarray(value)
    return int(array) if array.ndim == 0 and array.dtype.kind != "f" else torch.tensor(array)


def decode(
    path: Path | str, at_least: int | None = None, content: bytes | None = None
) -> Image.Image:
    """The picture as a viewer shows it, in RGB. A JPEG may come smaller, down to `at_least`.

    Given its `content`, `path` only names it in errors.
    """
    with opened(path, content) as image:
        if at_least:
            image.draft("RGB", (at_least, at_least))
        image.load()
        return converted(upright(image), "RGB")


def upright(image: Image.Image) -> Image.Image:
    """The picture turned as its EXIF says, or as it is if that cannot be read.

    `ImageOps.exif_transpose` also writes the EXIF anew, and fails on any tag that is mistyped.
    """
    image.load()  # Pillow turns a TIFF as it loads it.
    try:
        turned = image.transpose(_TURNS[image.getexif()[ExifTags.Base.Orientation]])
    except Exception:  # It has no orientation, or broken EXIF, which raises many types.
        return image
    turned.info = {key: item for key, item in image.info.items() if key not in _HOLD_ORIENTATION}
    return turned


@contextmanager
def opened(path: Path | str, content: bytes | None = None) -> Iterator[Image.Image]:
    """Opens an image file. Whatever fails within the block is an InputError that names it."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory and garbles a rotated one.
        with Path(path).open("rb") if content is None else io.BytesIO(content) as file:
            try:
                image: Image.Image = Image.open(file, formats=formats())
            except (UnidentifiedImageError, ValueError):
                image = _without_metadata(file)
            yield image
    except UnidentifiedImageError as error:
        raise _unreadable(path, "unknown format") from error
    except Exception as error:  # Pillow's decoders raise many types.
        raise _unreadable(path, error) from error


def _without_metadata(file: IO[bytes]) -> Image.Image:
    """Some broken metadata keeps Pillow from opening a JPEG or a PNG. torchvision skips it."""
    from torchvision.io import decode_image  # Slow to import, and seldom needed.

    file.seek(0)
    content = bytearray(file.read())
    for magic, mode in ((b"\xff\xd8\xff", "RGB"), (b"\x89PNG", "RGBA")):
        if content.startswith(magic):
            with suppress(RuntimeError, TypeError):
                return picture(decode_image(torch.frombuffer(content, dtype=torch.uint8), mode))
    raise UnidentifiedImageError


def _unreadable(path: Path | str, reason: object) -> InputError:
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
