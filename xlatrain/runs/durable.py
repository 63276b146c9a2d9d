"""Replacing a local file so that neither a kill nor a power cut leaves half of it."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_PREFIX = ".xlatrain-draft-"


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write. It becomes `target` only if the block succeeds."""
    _make_directory(target.parent)
    # A whole directory, because some writers put temporary files of their own beside the path.
    with tempfile.TemporaryDirectory(
        prefix=DRAFT_PREFIX, dir=target.parent, ignore_cleanup_errors=True
    ) as drafts:
        draft = Path(drafts, target.name)
        yield draft
        _sync(draft)
        draft.replace(target)
    _sync(target.parent)


def discard_drafts(directory: Path) -> None:
    """Remove what killed writers left behind."""
    for drafts in directory.glob(f"{DRAFT_PREFIX}*"):
        shutil.rmtree(drafts, ignore_errors=True)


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
