"""The recipe's `profile`."""

import tempfile
from pathlib import Path

from xlatrain.runs.folder import PROFILE, RunFolder
from xlatrain.training.hooks.hook import Hook
from xlatrain.training.step.programs import Execution
from xlatrain.worker.identity import Worker

_WARM_AFTER, _EXECUTIONS = 2, 3


class Profiler(Hook):
    """Has the master record a few warm executions, of every core in its process."""

    def __init__(self, worker: Worker, folder: RunFolder) -> None:
        self._worker, self._folder = worker, folder
        self._seen, self._is_done = 0, False
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def after_execution(self, execution: Execution) -> None:
        self._seen += 1
        if self._worker.is_master and self._seen == _WARM_AFTER:
            self._scratch = tempfile.TemporaryDirectory()
            self._worker.backend.start_profile(self._scratch.name)
        elif self._seen == _WARM_AFTER + _EXECUTIONS:
            self.finish()

    def finish(self) -> None:
        if self._is_done:
            return
        worker, self._is_done = self._worker, True
        if worker.is_master:
            self._write()
        with worker.waiting_for_hosts():
            worker.all_gather(None)

    def _write(self) -> None:
        worker, folder = self._worker, self._folder
        if self._scratch is None:
            worker.notice("The run was too short to profile: it never got warm.")
            return
        with worker.long_phase("profiling"), self._scratch as scratch:
            worker.backend.wait()
            worker.backend.stop_profile()
            folder.put(Path(scratch), PROFILE)
        worker.print(f"Wrote a profile to {folder.locate(PROFILE)}; open it in XProf.")
