"""Finds and reads a data set's files in place, on a disk or at any fsspec URL."""

import glob
import io
import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any, TypeVar

import fsspec

from xlatrain.data.io import download
from xlatrain.data.io.files import shown
from xlatrain.errors import InputError
from xlatrain.runs.folder import require_backend

T = TypeVar("T")
# Each file's path or URL, and a text that changes when the file does.
Files = dict[str, str]

VALIDATION_NAMES = ("val", "valid", "validation", "dev")
# A remote file is fetched a block at a time, and a block that fails is asked for again.
_BUFFERING = {
    "block_size": 8 * 2**20,
    "cache_type": "blockcache",
    "cache_options": {"maxblocks": 2},
}
# What each kind of store calls it.
_VERSION_KEYS = ("size", "mtime", "ETag", "etag", "Last-Modified", "LastModified", "blob_id")


def absolute(location: str) -> str:
    return shown(location) if "://" in location else _reach(location)[1]


def depth_in(folder: str) -> int:
    """How many slashes the path of a file that lies directly in `folder` has."""
    return absolute(folder).rstrip("/").count("/") + 1


def suffix_of(location: str) -> str:
    """Such as `.jsonl`, in lower case, and also if `.gz` or the like follows it."""
    path = PurePosixPath(shown(location).lower())
    return (path.with_suffix("") if fsspec.utils.infer_compression(path.name) else path).suffix


def list_files(root: str) -> tuple[Files, bool]:
    """The file that `root` names, those that it matches, or those in it and its subfolders.

    Also says whether it is a folder.
    """
    store, path = _reach(root)

    def look() -> tuple[dict[str, Any], bool]:
        try:
            info = store.info(path)
        except FileNotFoundError:
            if not glob.has_magic(shown(root)):
                raise
            return store.glob(path, detail=True), False
        if info["type"] == "directory":
            return store.find(path, maxdepth=2, detail=True), True
        return {path: info}, False

    found, is_folder = _retried(look, root, "data.root: cannot read")
    files = {}
    for name, info in sorted(found.items()):
        if name != path and PurePosixPath(name).name.startswith("."):
            continue
        if info.get("islink") and os.path.exists(name):  # noqa: PTH110 - fsspec's paths are text
            info = store.info(os.path.realpath(name))
        if info["type"] != "directory":
            if all(info.get(key) is None for key in _VERSION_KEYS):  # Listed by a web page.
                info = _retried(partial(store.info, name), root, "data.root: cannot read")
            location = store.unstrip_protocol(name) if "://" in root else name
            version = repr([str(info.get(key)) for key in _VERSION_KEYS])
            files[root if name == path else location] = version
    return files, is_folder


def by_split(files: Files, folder: str | None = None, needs_name: bool = False) -> list[Files]:
    """The training files, and the validation files if there are any, as their names tell.

    A name is read from `folder` on, or else from where the files' paths part. Test files are left
    out. Files that name no split are for training, unless `needs_name`.
    """
    parts = {name: shown(name).split("/") for name in files}
    shared = itertools.takewhile(
        lambda names: len(set(names)) == 1, zip(*parts.values(), strict=False)
    )
    start = depth_in(folder) if folder else len(list(shared))

    def named(words: Sequence[str]) -> Files:
        pattern = re.compile(rf"(?<![a-z])({'|'.join(words)})(?![a-z])", re.IGNORECASE)
        return {
            name: files[name] for name in files if any(map(pattern.search, parts[name][start:]))
        }

    val, held = named(VALIDATION_NAMES), named((*VALIDATION_NAMES, "test"))
    candidates = named(("train", "training")) or ({} if needs_name else files)
    train = {name: version for name, version in candidates.items() if name not in held}
    if not train:  # A pattern may pick the validation files alone, to score them.
        return [candidates]
    return [train, val] if val else [train]


def open_file(location: str) -> IO[bytes]:
    """The file's bytes, unpacked if its name ends in `.gz` or the like."""
    file = io.BufferedReader(_RetryingFile(location), 2**16)
    compression = fsspec.utils.infer_compression(shown(location))
    return fsspec.compression.compr[compression](file, mode="rb") if compression else file


class _RetryingFile(io.RawIOBase):
    """A file that, when a read fails, is opened again and read on from the same byte."""

    def __init__(self, location: str) -> None:
        self._location, self._position = location, 0
        self._file: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            self._position = self._attempted(lambda file: file.seek(offset, whence))
        else:
            self._position = offset + self._position * (whence == io.SEEK_CUR)
        return self._position

    def readinto(self, buffer: Any) -> int:
        def read(file: Any) -> bytes:
            if file.tell() != self._position:
                file.seek(self._position)
            content = file.read(len(buffer))
            if not content and self._position < (getattr(file, "size", None) or 0):
                raise ConnectionError("it was cut off")
            return content

        content = self._attempted(read)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def close(self) -> None:
        self._let_go()
        super().close()

    def _attempted(self, work: Callable[[Any], T]) -> T:
        def attempt() -> T:
            try:
                if self._file is None:
                    store, path = _reach(self._location)
                    self._file = store.open(path, "rb", **_BUFFERING)
                return work(self._file)
            except Exception:
                self._let_go()
                raise

        return _retried(attempt, self._location, "Cannot read")

    def _let_go(self) -> None:
        file, self._file = self._file, None
        with suppress(Exception):
            file.close()


def _reach(location: str) -> tuple[Any, str]:
    if "://" not in location:
        return fsspec.filesystem("file"), fsspec.filesystem("file")._strip_protocol(location)
    require_backend(location)
    return fsspec.url_to_fs(location, use_listings_cache=False)


def _retried(attempt: Callable[[], T], location: str, failure: str) -> T:
    pauses = iter(download.PAUSES_BEFORE_RETRIES if "://" in location else ())
    while True:
        try:
            return attempt()
        except InputError:
            raise
        except Exception as error:  # Each store's client has error classes of its own.
            # Over HTTP, fsspec reports any failure as a missing file, with the true one as cause.
            is_missing = isinstance(error, FileNotFoundError) and not (
                location.startswith("http") and getattr(error.__cause__, "status", 0) != 404
            )
            is_lasting = is_missing or isinstance(error, PermissionError)
            if is_lasting or (pause := next(pauses, None)) is None:
                # Their messages may repeat the URL with its secrets.
                reason = getattr(error, "strerror", None) or type(error).__name__
                reason = "its server sends no ranges" if "range requests" in str(error) else reason
                reason = "there is no such file or folder" if is_missing else reason
                raise InputError(f"{failure} {shown(location)}: {reason}.") from None
            time.sleep(pause)
