"""The run's records, from scores that stay on the device until they are logged."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from xlatrain.backends.xla.transfer import download
from xlatrain.errors import RunError
from xlatrain.training.scores import add_up, means, refuse_bad_indices
from xlatrain.trees import Tree

Record = dict[str, Any]

# The final training metrics are means over at most this many steps.
_MOST_RECENT = 100


class Diverged(RunError):
    """Every core raises this at the same step, as all of them read the same sums."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}, so the run was stopped, and these weights were not saved. Lower the learning "
            "rate, set optimizer.clip_norm, or look for a NaN in the data."
        )


@dataclass(frozen=True)
class Execution:
    last_step: int
    epoch: int
    # The rows of `results` that it filled; None if they are one step's, with no rows.
    rows: range | None
    results: Tree


class History:
    def __init__(self, log_every: int, step: int = 0) -> None:
        self.records: list[Record] = []
        self.steps_read = step
        self._log_every = log_every
        self._unread: deque[Execution] = deque()
        # Each step's sums: since the last record, and for the last few.
        self._since_record: list[dict[str, list[float]]] = []
        self._recent: deque[dict[str, list[float]]] = deque(maxlen=min(log_every, _MOST_RECENT))

    def add(self, execution: Execution) -> None:
        self._unread.append(execution)

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def is_due(self) -> bool:
        """Whether a step to log lies before the execution that is still running."""
        if len(self._unread) < 2:
            return False
        return self._unread[-2].last_step // self._log_every > self.steps_read // self._log_every

    def read(self, leave_running: bool = False, hold_last: bool = False) -> list[Record]:
        """Read the scores from the device, and give the records that they complete.

        Waiting for the newest execution would leave the device idle, hence `leave_running`.
        With `hold_last`, the last step's record is left for its evaluation to close.
        """
        executions = [self._unread.popleft() for _ in range(len(self._unread) - leave_running)]
        records = []
        for execution, results in zip(
            executions, download([e.results for e in executions]), strict=True
        ):
            bad_indices = results["bad_indices"]
            for found in bad_indices if isinstance(bad_indices, list) else [bad_indices]:
                refuse_bad_indices(found)
            rows = execution.rows
            filled = None if rows is None else slice(rows.start, rows.stop)
            sums = {name: column[filled].tolist() for name, column in results["sums"].items()}
            for pairs in zip(*sums.values(), strict=True):
                self._count(dict(zip(sums, pairs, strict=True)))
                is_held = hold_last and self.steps_read == executions[-1].last_step
                if self.steps_read % self._log_every == 0 and not is_held:
                    records.append(self.close_record(execution.epoch))
        return records

    def close_record(self, epoch: int) -> Record:
        """The mean of the steps since the last record."""
        record = {
            "step": self.steps_read,
            "epoch": epoch + 1,
            **means(self._since_record, "train_"),
        }
        self._since_record = []
        return record

    def recent_means(self) -> dict[str, float]:
        return means(self._recent, "train_")

    def _count(self, row: dict[str, list[float]]) -> None:
        self.steps_read += 1
        if not all(map(math.isfinite, row["loss"])):
            raise Diverged(f"The loss became {row['loss'][0]} at step {self.steps_read}")
        self._since_record.append(row)
        self._recent.append(row)

    def save(self) -> dict[str, Any]:
        return {
            "records": list(self.records),
            "since_record": [add_up(self._since_record)],
            "recent": list(self._recent),
        }

    def load(self, saved: dict[str, Any]) -> None:
        self.records = list(saved["records"])
        self._since_record = list(saved["since_record"])
        self._recent.extend(saved["recent"])
