"""The one caller that holds a run's folder and writes to it."""

from collections.abc import Callable
from contextlib import ExitStack

from xlatrain.errors import InputError
from xlatrain.reporting.files import RunFiles
from xlatrain.reporting.live import published
from xlatrain.reporting.state import RunState
from xlatrain.runs.checkpoints import CheckpointStore
from xlatrain.runs.folder import METRICS, WEIGHTS, RunFolder
from xlatrain.runs.lock import hold
from xlatrain.worker.events import Event


class Writer:
    """Does nothing until `take_folder`, which on a pod only the master's host calls."""

    def __init__(self, folder: RunFolder, run: RunState, say: Callable[[str], None]) -> None:
        self._folder, self._run, self._say = folder, run, say
        self._stack = ExitStack()
        self._files: RunFiles | None = None

    @property
    def is_writing(self) -> bool:
        return self._files is not None

    def take_folder(self) -> None:
        folder = self._folder
        self._check_lock = self._stack.enter_context(hold(folder))
        if folder.claim() and not CheckpointStore(folder, 1).has_any():
            if folder.exists(WEIGHTS):
                raise InputError(
                    f"{folder.location} holds a trained model but no checkpoint to resume. "
                    "Choose another output_dir, and set init_from to start from its weights."
                )
            if folder.exists(METRICS):
                self._say(f"The run in {folder.location} saved nothing; starting it again.")
        self._stack.enter_context(published(folder, self._run))
        self._files = RunFiles(folder, self._run, self._say)

    def __call__(self, event: Event) -> None:
        if self._files:
            self._check_lock()
            self._files(event)

    def finish(self) -> None:
        if self._files:
            self._check_lock()
            self._files.close()

    def close(self) -> None:
        self._stack.close()
