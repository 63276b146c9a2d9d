"""live.json, through which other processes see a run without touching its lock."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from xlatrain.errors import RunError
from xlatrain.reporting.state import RunState
from xlatrain.runs.folder import LIVE, RunFolder
from xlatrain.runs.lease import Holder

_RENEW_SECONDS = 5.0


@contextmanager
def published(folder: RunFolder, run: RunState) -> Iterator[None]:
    """From a thread, so that a run that compiles for minutes is still seen to live."""
    ended = threading.Event()

    def publish() -> None:
        # Copies, as the main thread goes on changing these.
        state = {"summary": dict(run.summary), "latest": dict(run.latest), "activity": run.activity}
        with suppress(RunError):
            folder.renew_json(LIVE, {"holder": asdict(Holder.this_process()), **state})

    def keep_publishing() -> None:
        while not ended.wait(_RENEW_SECONDS):
            publish()

    publish()
    thread = threading.Thread(target=keep_publishing, name="live", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with suppress(RunError):
            folder.remove(LIVE)
