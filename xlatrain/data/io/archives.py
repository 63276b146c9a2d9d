"""Reads zip and tar archives that nobody has vouched for."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from xlatrain.data.io.files import Report
from xlatrain.errors import InputError

# An archive may unpack to this many times its size, plus the allowance.
LARGEST_RATIO = 200
ALLOWANCE_BYTES = 256 * 2**20
DISK_BLOCK_BYTES = 4096
CHUNK_BYTES = 2**20
ZIP_UTF8_FLAG = 0x800
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)


def unpack(archive: Path, folder: Path, label: str, progress: Report) -> None:
    for count, (path, chunks) in enumerate(members(archive, label), start=1):
        target = folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            for chunk in chunks:
                file.write(chunk)
                progress(f"Unpacking {label}: {count:,} files")


def members(archive: Path, label: str) -> Iterator[tuple[PurePosixPath, Iterator[bytes]]]:
    """Each file's path, which stays inside the archive, and its contents. Errors name `label`."""
    total = 0
    try:
        limit = ALLOWANCE_BYTES + LARGEST_RATIO * archive.stat().st_size
        with archive.open("rb") as file:
            reader = _zip_entries if file.read(4) == b"PK\x03\x04" else _tar_entries
        for name, size, stream in reader(archive):
            path = PurePosixPath(name.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts or PureWindowsPath(name).root:
                raise InputError(f"{label} is unsafe: {name!r} would unpack outside its folder.")
            total += max(size, DISK_BLOCK_BYTES)
            if total > limit:
                raise InputError(
                    f"{label} unpacks to over {LARGEST_RATIO} times its size. "
                    "If you trust it, unpack it yourself and set data.root."
                )
            if stream is None:
                raise InputError(
                    f"{label} holds a link or special file, {name!r}. "
                    "If you trust it, unpack it yourself and set data.root."
                )
            yield path, _chunks(stream, label)
    except (*DAMAGE, RuntimeError) as error:  # zipfile raises the last for a password.
        raise _damaged(label, error) from error


def _zip_entries(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    with zipfile.ZipFile(archive) as zipped:
        for entry in zipped.infolist():
            name = entry.filename
            if not entry.flag_bits & ZIP_UTF8_FLAG:
                with suppress(UnicodeError):  # macOS writes UTF-8 names without saying so.
                    name = name.encode("cp437").decode()
            if not name.endswith(("/", "\\")):
                with zipped.open(entry) as stream:
                    yield name, entry.file_size, stream


def _tar_entries(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    if not tarfile.is_tarfile(archive):
        raise tarfile.ReadError("unknown format")
    with tarfile.open(archive) as tar:
        for entry in tar:
            if not entry.isdir():
                yield entry.name, entry.size, tar.extractfile(entry) if entry.isreg() else None
        # tarfile takes a cut or damaged header for the end. Reading on also checks gzip's CRC.
        assert tar.fileobj is not None
        if tar.fileobj.tell() - tar.offset < tarfile.BLOCKSIZE or any(tar.fileobj.read(2**24)):
            raise tarfile.ReadError("it ends early")


def _chunks(stream: IO[bytes], label: str) -> Iterator[bytes]:
    try:
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk
    except DAMAGE as error:
        raise _damaged(label, error) from error


def _damaged(label: str, error: Exception) -> InputError:
    return InputError(f"{label} is not a whole zip or tar archive ({error}). Get it again.")
