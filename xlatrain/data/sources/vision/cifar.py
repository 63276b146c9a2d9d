"""CIFAR-10 and CIFAR-100, in their Python or binary version, packed or unpacked."""

import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xlatrain.data.io.archives import members
from xlatrain.data.io.download import fetch
from xlatrain.data.io.files import Report
from xlatrain.data.sources.arrays import labelled
from xlatrain.data.splits import Arrays, Splits
from xlatrain.errors import InputError

HOME = "https://www.cs.toronto.edu/~kriz"
IMAGE_SHAPE = (3, 32, 32)
IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class Edition:
    stem: str
    md5: str
    num_classes: int
    folders: tuple[str, ...]
    batches: tuple[str, ...]  # The last one is for validation. The binary version adds ".bin".
    label_bytes: int
    labels_key: str
    meta: str
    names_key: str
    names_file: str


EDITIONS = {
    "cifar10": Edition(
        stem="cifar-10",
        md5="c58f30108f718f92721af3b95e74349a",
        num_classes=10,
        folders=("cifar-10-batches-py", "cifar-10-batches-bin"),
        batches=(*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"),
        label_bytes=1,
        labels_key="labels",
        meta="batches.meta",
        names_key="label_names",
        names_file="batches.meta.txt",
    ),
    "cifar100": Edition(
        stem="cifar-100",
        md5="eb9058c3a382ffc7106e4002c42a8d85",
        num_classes=100,
        folders=("cifar-100-python", "cifar-100-binary"),
        batches=("train", "test"),
        label_bytes=2,
        labels_key="fine_labels",
        meta="meta",
        names_key="fine_label_names",
        names_file="fine_label_names.txt",
    ),
}


def load_cifar(name: str, root: Path, mirror: str | None, progress: Report) -> Splits:
    edition = EDITIONS[name]
    source = _present(edition, root) or fetch(
        f"{edition.stem}-python.tar.gz",
        root,
        home=HOME,
        md5=edition.md5,
        mirror=mirror,
        check=lambda archive: _read(edition, archive, progress),
        progress=progress,
    )
    return _read(edition, source, progress)


def _present(edition: Edition, root: Path) -> Path | None:
    for folder in (*(root / name for name in edition.folders), root):
        for suffix in ("", ".bin"):
            if all((folder / f"{batch}{suffix}").is_file() for batch in edition.batches):
                return folder
    archives = (
        root / f"{edition.stem}-{version}{suffix}"
        for version in ("python", "binary")
        for suffix in (".tar.gz", ".tar", ".zip")
    )
    return next(filter(Path.is_file, archives), None)


def _read(edition: Edition, source: Path, progress: Report) -> Splits:
    files = _contents(edition, source, progress)

    def split(batches: tuple[str, ...]) -> Arrays:
        parts = [_batch(edition, files, batch) for batch in batches]
        images, labels = map(np.concatenate, zip(*parts, strict=True))
        return labelled(images, labels, edition.num_classes, source)

    try:
        train, val = split(edition.batches[:-1]), split(edition.batches[-1:])
        return Splits(train, val, classes=_class_names(edition, files))
    except InputError:
        raise
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        raise InputError(
            f"{source} is not a whole copy of {edition.stem.upper()} ({error!r}). "
            "Delete it, or get it again."
        ) from error


def _contents(edition: Edition, source: Path, progress: Report) -> dict[str, bytes]:
    wanted = {edition.meta, edition.names_file}
    wanted |= {batch + suffix for batch in edition.batches for suffix in ("", ".bin")}
    if source.is_dir():
        return {name: (source / name).read_bytes() for name in wanted if (source / name).is_file()}
    files = {}
    for path, chunks in members(source, str(source)):
        progress(f"Reading {path}")
        if path.name in wanted:
            files[path.name] = b"".join(chunks)
    return files


def _batch(edition: Edition, files: dict[str, bytes], name: str) -> tuple[np.ndarray, np.ndarray]:
    if f"{name}.bin" in files:
        start = edition.label_bytes
        rows = np.frombuffer(files[f"{name}.bin"], np.uint8).reshape(-1, start + IMAGE_BYTES)
        images, labels = rows[:, start:], rows[:, start - 1]
    else:
        batch = _unpickle(files[name])
        images, labels = batch["data"], np.asarray(batch[edition.labels_key])
    return images.astype(np.uint8, casting="no").reshape(len(labels), *IMAGE_SHAPE), labels


def _class_names(edition: Edition, files: dict[str, bytes]) -> list[str]:
    names = []
    if edition.meta in files:
        names = [_text(name) for name in _unpickle(files[edition.meta])[edition.names_key]]
    elif edition.names_file in files:
        names = files[edition.names_file].decode("utf-8-sig").split()
    if len(names) == edition.num_classes:
        return names
    return [str(label) for label in range(edition.num_classes)]


class _ArraysOnly(pickle.Unpickler):
    """Builds NumPy arrays and plain containers, and calls nothing else."""

    ALLOWED = frozenset(
        {
            "numpy.ndarray",
            "numpy.dtype",
            "numpy.core.multiarray._reconstruct",
            "numpy.core.multiarray.scalar",
            "numpy.core.numeric._frombuffer",
            "_codecs.encode",
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}".replace("numpy._core", "numpy.core") not in self.ALLOWED:
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return super().find_class(module, name)


def _unpickle(data: bytes) -> dict[str, Any]:
    entries = _ArraysOnly(io.BytesIO(data), encoding="latin1").load()
    return {_text(key): value for key, value in entries.items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
