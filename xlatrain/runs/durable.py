"""Writing and removing local files, so that neither a kill nor a power cut leaves half of one.

The folder may be a mounted Google Drive, which keeps all that is removed or replaced in its trash,
and counts it against the quota.
"""

import errno
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT_PREFIX = ".xlatrain-draft-"


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write. It becomes `target` only if the block succeeds."""
    _make_directory(target.parent)
    # A whole directory, because some writers put temporary files of their own beside the path.
    drafts = Path(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=target.parent))
    try:
        yield drafts / target.name
        _publish(drafts / target.name, target)
    finally:
        with suppress(OSError):
            remove(drafts)


def write_bytes(target: Path, content: bytes) -> None:
    """As `replacing`, for a small file: no directory is made for the draft."""
    _make_directory(target.parent)
    draft = target.with_name(DRAFT_PREFIX + secrets.token_hex(8))
    try:
        draft.write_bytes(content)
        _publish(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def overwrite(target: Path, text: bytes) -> None:
    """Write over a small JSON file in place, with one call, so that it is never seen empty."""
    try:
        with target.open("r+b", buffering=0) as file:
            file.write(text.ljust(os.fstat(file.fileno()).st_size))
    except FileNotFoundError:
        write_bytes(target, text)


def remove(path: Path) -> None:
    """Remove a file or a tree. Files are emptied first, so that a trash keeps none of them."""
    status = path.lstat()
    if stat.S_ISDIR(status.st_mode):
        for child in list(path.iterdir()):
            remove(child)
        path.rmdir()
        return
    # A link, hard or symbolic, shares its bytes with a copy that somebody wants. And a kill
    # must not leave a JSON file empty, which would look like damage.
    if stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and path.suffix != ".json":
        with suppress(OSError):
            os.truncate(path, 0)
    path.unlink()


def discard_drafts(directory: Path) -> None:
    """Remove what killed writers left behind."""
    for draft in directory.glob(f"{DRAFT_PREFIX}*"):
        with suppress(OSError):
            remove(draft)


def _publish(draft: Path, target: Path) -> None:
    _sync(draft)
    draft.replace(target)
    _sync(target.parent)


def _make_directory(directory: Path) -> None:
    if not directory.is_dir():
        _make_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        _sync(directory.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE mounts cannot sync a directory.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)
