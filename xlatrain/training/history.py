"""The run's records, from scores that stay on the device until they are logged."""

import math
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from xlatrain.compiled.asserts import raise_if_failed
from xlatrain.errors import RunError
from xlatrain.training.objectives.metrics import HostSums, add_up, means
from xlatrain.training.step.train_step import StepResult
from xlatrain.worker.events import Record
from xlatrain.worker.identity import Worker

# The final training metrics are means over at most this many steps.
_MOST_RECENT = 100


class Diverged(RunError):
    """The loss or a weight is not finite. All cores read the same sums, so all raise it."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}, so the run was stopped, and these weights were not saved. Lower the learning "
            "rate, set optimizer.clip_norm, or look for a NaN in the data."
        )


@dataclass(frozen=True)
class UnreadResult:
    """What an execution reported, still on the device."""

    last_step: int
    epoch: int
    # The rows of `result` that it filled; None if it is one step's, with no rows.
    rows: range | None
    result: StepResult
    # What the host has measured of each of its steps.
    from_host: HostSums = field(default_factory=dict)


class History:
    """Turns the steps' results into records of their means."""

    def __init__(self, worker: Worker, log_every: int, step: int = 0) -> None:
        self._worker = worker
        self.records: list[Record] = []
        self.steps_read = step
        self._log_every = log_every
        self._unread: deque[UnreadResult] = deque()
        # Each step's sums: since the last record, and for the last few.
        self._since_record: list[HostSums] = []
        self._recent: deque[HostSums] = deque(maxlen=min(log_every, _MOST_RECENT))

    def add(self, result: UnreadResult) -> None:
        self._unread.append(result)

    def add_from_host(self, sums: HostSums) -> None:
        """Log these with the newest execution's own metrics."""
        self._unread[-1] = replace(self._unread[-1], from_host=sums)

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
        results = self._worker.backend.download([execution.result for execution in executions])
        for execution, result in zip(executions, results, strict=True):
            for asserts in result.asserts:
                raise_if_failed(asserts)
            rows = execution.rows
            filled = None if rows is None else slice(rows.start, rows.stop)
            sums = {name: column[filled].tolist() for name, column in result.sums.items()}
            for pairs in zip(*sums.values(), strict=True):
                self._count(dict(zip(sums, pairs, strict=True)) | execution.from_host)
                is_held = hold_last and self.steps_read == executions[-1].last_step
                if self.steps_read % self._log_every == 0 and not is_held:
                    records.append(self.close_record(execution.epoch))
        return records

    def close_record(self, epoch: int) -> Record:
        """Make a record of the means since the last one."""
        record = {
            "step": self.steps_read,
            "epoch": epoch + 1,
            **means(self._since_record, "train_"),
        }
        self._since_record = []
        return record

    def final_metrics(self) -> dict[str, float]:
        """The training means of the last few steps, and the latest `val_` metrics."""
        records = reversed(self.records)
        scores = ({name: v for name, v in r.items() if name.startswith("val_")} for r in records)
        return means(self._recent, "train_") | next(filter(None, scores), {})

    def _count(self, row: HostSums) -> None:
        self.steps_read += 1
        if not all(map(math.isfinite, row["loss"])):
            raise Diverged(f"The loss became {row['loss'][0]} at step {self.steps_read}")
        self._since_record.append(row)
        self._recent.append(row)

    def save(self) -> dict[str, Any]:
        return {
            "since_record": [add_up(self._since_record)],
            "recent": list(self._recent),
        }

    def load(self, saved: dict[str, Any], records: list[Record]) -> None:
        self.records = list(records)
        self._since_record = list(saved["since_record"])
        self._recent.extend(saved["recent"])
