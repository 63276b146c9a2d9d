"""MNIST and Fashion-MNIST, from their IDX files."""

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xlatrain.data.io.download import fetch
from xlatrain.data.io.files import Report
from xlatrain.data.sources.arrays import labelled
from xlatrain.data.splits import Splits
from xlatrain.errors import InputError

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
LARGEST_BYTES = 2**31


@dataclass(frozen=True)
class Edition:
    folder: str  # As torchvision names it.
    home: str
    md5s: tuple[str, ...]
    classes: tuple[str, ...]


EDITIONS = {
    "mnist": Edition(
        "MNIST",
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        tuple("0123456789"),
    ),
    "fashion_mnist": Edition(
        "FashionMNIST",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    ),
}


def load_mnist(name: str, root: Path, mirror: str | None, progress: Report) -> Splits:
    edition = EDITIONS[name]
    raw = root / edition.folder / "raw"
    paths = _present([raw, raw.parent, root / "raw", root]) or [
        fetch(
            f"{file}.gz",
            raw,
            home=edition.home,
            md5=md5,
            mirror=mirror,
            check=read_idx,
            progress=progress,
        )
        for file, md5 in zip(FILES, edition.md5s, strict=True)
    ]
    splits = []
    for images_path, labels_path in (paths[:2], paths[2:]):
        progress(f"Reading {images_path}")
        images, labels = read_idx(images_path), read_idx(labels_path)
        if (images.ndim, labels.ndim) != (3, 1):
            raise InputError(
                f"{images_path} and {labels_path.name} hold arrays of shapes {images.shape} and "
                f"{labels.shape}, not images and labels. Get the files again."
            )
        splits.append(labelled(images[:, None], labels, len(edition.classes), labels_path.parent))
    return Splits(splits[0], splits[1], classes=list(edition.classes))


def read_idx(path: Path) -> np.ndarray:
    """An IDX file of bytes. Browsers unzip without renaming, so the name is not trusted."""
    try:
        with path.open("rb") as file:
            opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
        with opener(path, "rb") as stream:
            magic, dimensions = struct.unpack(">3sB", stream.read(4))
            if magic != b"\0\0\x08":
                raise ValueError("wrong header")
            shape = struct.unpack(f">{dimensions}I", stream.read(4 * dimensions))
            size = math.prod(shape)
            if size > LARGEST_BYTES:
                raise ValueError(f"shape {shape} is over the limit of 2 GiB")
            values = stream.read(size + 1)
            if len(values) != size:
                raise ValueError(f"its length does not suit its shape {shape}")
            return np.frombuffer(values, np.uint8).reshape(shape).copy()
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(
            f"{path} is not a whole IDX file ({error}). Delete it, or get it again."
        ) from error


def _present(folders: list[Path]) -> list[Path] | None:
    """The four files from the first folder that has them all, as both sets use the same names."""
    for folder in folders:
        found = [path for file in FILES if (path := _find(folder, file))]
        if len(found) == len(FILES):
            return found
    return None


def _find(folder: Path, file: str) -> Path | None:
    spellings = (file, file.replace("-idx", ".idx"))
    paths = (folder / f"{name}{suffix}" for suffix in ("", ".gz") for name in spellings)
    return next(filter(Path.is_file, paths), None)
