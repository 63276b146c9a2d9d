"""Makes files, folders and caches that are whole or absent, whoever else is making them."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from xlatrain.errors import InputError

# Takes a line of text: a heartbeat during long work, or a notice for the user.
Report = Callable[[str], None]


def ensure(
    target: Path, make: Callable[[Path], object], progress: Report, remedy: str = "Set data.root"
) -> None:
    """Unless `target` exists, have `make` write it under another name, then move it into place."""
    if target.exists():
        return
    partial = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target, progress):
            if target.exists():
                return
            _remove(partial)  # A killed run may have left one.
            try:
                make(partial)
                _flush(partial)
                partial.rename(target)
            finally:
                _remove(partial)
    except OSError as error:
        raise InputError(
            f"Cannot write {target}: {error.strerror or error}. "
            f"{remedy} to a writable folder with enough space."
        ) from error


def ensure_cache(
    target: Path,
    make: Callable[[Path], object],
    is_whole: Callable[[], bool],
    progress: Report,
    remedy: str = "Set data.root",
) -> None:
    """`ensure` for a cache named FAMILY-VERSION. Making it deletes the family's other versions.

    A cache that exists but fails `is_whole`, such as a copy that was cut short, is made again.
    """

    def discard(path: Path) -> None:
        with suppress(OSError):
            _remove(path)

    def replace_stale(partial: Path) -> None:
        for stale in target.parent.glob(f"{target.name.rpartition('-')[0]}-*"):
            discard(stale)
        make(partial)

    if target.exists() and not is_whole():
        discard(target)
    ensure(target, replace_stale, progress, remedy)


def digest(content: str | bytes, length: int = 16) -> str:
    """The first hex digits of the SHA-256, for the name of a cache or in a fingerprint."""
    content = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    return hashlib.sha256(content).hexdigest()[:length]


def users_cache() -> Path:
    """The user's cache folder, or a temporary one if that cannot be written to."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if os.access(nearest, os.W_OK) or "XDG_CACHE_HOME" in os.environ:
        return folder / "xlatrain"
    return Path(tempfile.gettempdir(), f"xlatrain-{os.getuid()}")


def shown(location: str) -> str:
    """A path as it is, and a URL without the parts that may hold a password or a token."""
    if "://" not in location:
        return location
    scheme, _, rest = location.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


@contextmanager
def _locked(target: Path, progress: Report) -> Iterator[None]:
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            progress(f"Waiting for another run to make {target}")
    try:
        yield
    finally:
        lock.release()


def _flush(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
