"""Saving checkpoints while training goes on."""

import threading

from xlatrain.runs.checkpoints import Checkpoint, CheckpointStore
from xlatrain.runs.folder import Heartbeat, unwatched


class BackgroundSaver:
    """One save at a time. Its failure is raised once, by the next `submit`, `wait` or `check`."""

    def __init__(self, store: CheckpointStore, progress: Heartbeat | None = None) -> None:
        self._store = store
        self._progress = progress or unwatched
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def submit(self, checkpoint: Checkpoint, best: bool = False) -> None:
        """Start saving. Nothing is copied: leave the tensors and `meta` as they are until done."""
        self.wait()
        # A daemon, so that it never delays a forced exit. A save may be cut off at any moment.
        self._thread = threading.Thread(
            target=self._save, args=(checkpoint, best), name="checkpoint", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.check()

    def check(self) -> None:
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure

    def _save(self, checkpoint: Checkpoint, best: bool) -> None:
        try:
            self._store.save(checkpoint, best, self._progress)
        except BaseException as failure:  # A panic in a Rust library is no Exception.
            self._failure = failure
