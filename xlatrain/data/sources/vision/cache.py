"""Decodes a split's images once, into a file that every process maps into memory."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from xlatrain.data.io.files import Report, digest, ensure_cache, users_cache
from xlatrain.data.sources.arrays import from_columns
from xlatrain.data.sources.vision.images import ImageFiles
from xlatrain.data.splits import Arrays
from xlatrain.errors import InputError

# Raise this when decoding changes, so that older caches are not used.
DECODER_VERSION = 1
IMAGES_AT_ONCE = 256
MOST_NAMED = 100


def cached(images: ImageFiles, root: Path, split: str, progress: Report) -> Arrays:
    """The images as arrays. The file is in `root`, or in the user's cache if that is read-only."""
    shape = (len(images), 3, images.side, images.side)
    name = f"{split}-{images.side}px-{_fingerprint(images, progress)}.uint8"
    path = root / ".xlatrain-cache" / name
    if not path.exists() and not os.access(path.parent if path.parent.exists() else root, os.W_OK):
        path = users_cache() / digest(str(root.resolve())) / name

    def decoded(row: int) -> bytes | InputError:
        try:
            return images[row][0].numpy().tobytes()
        except InputError as error:
            return error

    def decode_all(partial: Path) -> None:
        failures: list[str] = []
        # Written and not mapped: a full disk is then an error, and not a SIGBUS.
        with partial.open("wb") as file, ThreadPoolExecutor(os.cpu_count()) as threads:
            for start in range(0, len(images), IMAGES_AT_ONCE):
                progress(f"Decoding {images.folder}: {start:,} of {len(images):,} images")
                rows = range(len(images))[start : start + IMAGES_AT_ONCE]
                for image in threads.map(decoded, rows):
                    if isinstance(image, InputError):
                        failures.append(str(image))
                    elif not failures:
                        file.write(image)
                if len(failures) > MOST_NAMED:
                    failures[MOST_NAMED:] = ["More images cannot be read."]
                    break
        if failures:
            raise InputError("\n".join(failures))

    ensure_cache(path, decode_all, lambda: path.stat().st_size == np.prod(shape), progress)
    return from_columns((np.memmap(path, np.uint8, "r", shape=shape), images.labels))


def _fingerprint(images: ImageFiles, progress: Report) -> str:
    hashed = hashlib.sha256(b"%d" % DECODER_VERSION)
    for name, status in zip(images.names, images.statuses(progress), strict=True):
        hashed.update(b"%s\0%d\0%d\0" % (name, status.st_size, status.st_mtime_ns))
    return hashed.hexdigest()[:16]
