"""One run to a folder."""

import errno
import fcntl
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from weakref import WeakSet

from xlatrain.runs import durable
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.lease import Lease, in_use

LOCK_FILE = ".xlatrain.lock"
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK, errno.EINVAL)

_lock_files: WeakSet[FileIO] = WeakSet()


@contextmanager
def hold(folder: RunFolder) -> Iterator[Callable[[], None]]:
    """Keep other runs out of the folder, or raise InputError if one is in it.

    Yields a cheap check, which raises RunError if another run has taken the folder over. That
    happens only where locks are leases, after this host was cut off for longer than one lasts.
    """
    with ExitStack() as stack:
        lease = Lease(folder)
        with folder.as_output_dir():
            if not (folder.is_local and stack.enter_context(_flock(folder))):
                stack.enter_context(lease.held())
        if folder.is_local:
            durable.discard_drafts(Path(folder.location))
        yield lease.check


@contextmanager
def _flock(folder: RunFolder) -> Iterator[bool]:
    """Yield whether the file system can lock. The kernel frees the lock when its holder dies."""
    Path(folder.location).mkdir(parents=True, exist_ok=True)
    # The file is never removed: two runs could then lock two different files of this name.
    with Path(folder.locate(LOCK_FILE)).open("a+b", buffering=0) as file:
        _lock_files.add(file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise in_use(folder, file.read().decode(errors="replace") or "just starting") from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            locked = False
        else:
            locked = True
            with suppress(OSError):  # A full disk is for the run's own writes to report.
                file.truncate(0)
                file.write(f"host {socket.gethostname()}, pid {os.getpid()}".encode())
        yield locked


def _close_inherited_locks() -> None:
    """A forked child would otherwise keep the lock after its parent was killed."""
    for file in _lock_files:
        file.close()


os.register_at_fork(after_in_child=_close_inherited_locks)
