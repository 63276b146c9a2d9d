"""The files that tell of a run, written as its events arrive."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from xlatrain.reporting.pages import render_report
from xlatrain.reporting.state import RunState
from xlatrain.reporting.tensorboard import TensorBoardLog
from xlatrain.runs.folder import RECIPE, REPORT, SUMMARY, RunFolder
from xlatrain.runs.metrics_log import MetricsLog
from xlatrain.worker.events import Event, Started, Stepped


class RunFiles:
    """Writes nothing until the cores have started, so a refused recipe leaves a run untouched."""

    def __init__(self, folder: RunFolder, run: RunState, warn: Callable[[str], None]) -> None:
        self._folder, self._run, self._warn = folder, run, warn
        self._log = MetricsLog(folder)
        self._board = TensorBoardLog(folder) if find_spec("tensorboard") else None

    def __call__(self, event: Event) -> None:
        """After the run's state has taken in the same event."""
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
        self._log.close()
        self._folder.write_json(SUMMARY, self._run.summary)
        self._to_board(TensorBoardLog.upload)
        with self._not_worth_the_run(REPORT):
            self._folder.write_text(REPORT, render_report([self._run]))

    def _rewrite_logs(self) -> None:
        self._log.reset(self._run.records)
        self._to_board(lambda board: board.reset(self._run.records))

    def _to_board(self, write: Callable[[TensorBoardLog], None]) -> None:
        """After one failure, the logs are given up."""
        board, self._board = self._board, None
        if board:
            with self._not_worth_the_run("TensorBoard logs"):
                write(board)
                self._board = board

    @contextmanager
    def _not_worth_the_run(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"Note: The run has no complete {what}: {error}")
