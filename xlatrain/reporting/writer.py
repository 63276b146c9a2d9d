"""Writes a run's recipe, logs, summary, report and live.json, as its events arrive."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib.util import find_spec

from xlatrain.errors import InputError, RunError
from xlatrain.reporting.pages import render_report
from xlatrain.reporting.run_state import RunState
from xlatrain.reporting.tensorboard import TensorBoardLog
from xlatrain.runs.checkpoints import CheckpointStore
from xlatrain.runs.folder import LIVE, METRICS, RECIPE, REPORT, SUMMARY, RunFolder
from xlatrain.runs.lease import Holder, repeating
from xlatrain.runs.lock import hold
from xlatrain.runs.metrics_log import MetricsLog
from xlatrain.worker.events import Event, Started, Stepped

_RENEW_SECONDS = 5.0


class Writer:
    """Holds a run's folder and writes to it.

    It does nothing until `take_folder`, which on a pod only the master's host calls.
    """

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
            if folder.final_weights():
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


class RunFiles:
    """The recipe, the logs, the summary and the report.

    Nothing is written until the cores have started, so a refused recipe leaves a run untouched.
    """

    def __init__(self, folder: RunFolder, run: RunState, warn: Callable[[str], None]) -> None:
        self._folder, self._run, self._warn = folder, run, warn
        self._log = MetricsLog(folder)
        self._board = TensorBoardLog(folder) if find_spec("tensorboard") else None

    def __call__(self, event: Event) -> None:
        """Write what the event changes. Call it after `RunState.update` has had the event."""
        if isinstance(event, Started):
            with suppress(FileNotFoundError, ValueError, TypeError):
                self._run.earlier_summary = dict(self._folder.read_json(SUMMARY))
            self._folder.write_text(RECIPE, self._run.recipe_text)
            self._rewrite_logs()
            for name in (SUMMARY, REPORT):  # They told of an end that is no longer the run's.
                self._folder.remove(name)
        elif isinstance(event, Stepped) and event.amends:
            self._rewrite_logs()
        elif isinstance(event, Stepped) and event.records:
            self._log.append(event.records)
            self._to_board(lambda board: board.append(event.records))

    def close(self) -> None:
        if not self._run.has_started:
            return
        self._log.flush()
        self._folder.write_json(SUMMARY, self._run.summary)
        self._to_board(TensorBoardLog.flush)
        with self._warning_on_failure(REPORT):
            self._folder.write_text(REPORT, render_report([self._run]))

    def _rewrite_logs(self) -> None:
        self._log.reset(self._run.records)
        self._to_board(lambda board: board.reset(self._run.records))

    def _to_board(self, write: Callable[[TensorBoardLog], None]) -> None:
        """Write to TensorBoard's log. After one failure, nothing more is written to it."""
        board, self._board = self._board, None
        if board:
            with self._warning_on_failure("TensorBoard logs"):
                write(board)
                self._board = board

    @contextmanager
    def _warning_on_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"Note: The run has no complete {what}: {error}")


@contextmanager
def published(folder: RunFolder, run: RunState) -> Iterator[None]:
    """Keep live.json fresh, through which other processes see a run without touching its lock.

    A thread does it, so that a run that compiles for minutes is still seen to live.
    """

    def publish() -> None:
        # Copies, as the main thread goes on changing these.
        state = {"summary": dict(run.summary), "latest": dict(run.latest), "activity": run.activity}
        with suppress(RunError):
            folder.renew_json(LIVE, {"holder": asdict(Holder.this_process()), **state})

    publish()
    try:
        with repeating(publish, _RENEW_SECONDS):
            yield
    finally:
        with suppress(RunError):
            folder.remove(LIVE)
