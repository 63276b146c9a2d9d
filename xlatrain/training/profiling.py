"""An XLA trace of a few warm executions."""

import tempfile
from pathlib import Path

from xlatrain.backends.xla import runtime
from xlatrain.backends.xla.program import wait_for_device
from xlatrain.runs.folder import PROFILE, RunFolder
from xlatrain.worker.identity import Worker

_WARM_AFTER, _EXECUTIONS = 2, 3


class Profiler:
    """Every core calls it, and the master records; the trace covers every core of its process."""

    def __init__(self, worker: Worker, folder: RunFolder, wanted: bool) -> None:
        self._worker, self._folder = worker, folder
        self._wanted = wanted
        self._seen = 0
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def after_execution(self) -> None:
        self._seen += 1
        if self._wanted and self._worker.is_master and self._seen == _WARM_AFTER:
            self._scratch = tempfile.TemporaryDirectory()
            runtime.start_profile(self._scratch.name)
        elif self._seen == _WARM_AFTER + _EXECUTIONS:
            self.finish()

    def finish(self) -> None:
        if not self._wanted:
            return
        self._wanted = False
        if self._worker.is_master:
            self._write()
        with self._worker.waiting_for_hosts():
            self._worker.exchange(None)

    def _write(self) -> None:
        if self._scratch is None:
            self._worker.notice("The run was too short to profile: it never got warm.")
            return
        with self._worker.long_phase("profiling"), self._scratch as scratch:
            wait_for_device()
            runtime.stop_profile()
            self._folder.put(Path(scratch), PROFILE)
        self._worker.print(f"Wrote a profile to {self._folder.locate(PROFILE)}; open it in XProf.")
