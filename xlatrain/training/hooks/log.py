"""Sends the caller a run's records as it goes, and prints a few of them."""

import time

from xlatrain.data.loading.base import Share
from xlatrain.reporting.wording import describe_record
from xlatrain.training.history import History, Record
from xlatrain.training.hooks.gauges import Gauges
from xlatrain.training.hooks.hook import Evaluation, Hook
from xlatrain.training.progress import steps_until
from xlatrain.training.step.executions import ExecutionPolicy
from xlatrain.training.step.programs import Execution
from xlatrain.training.step.update import Update
from xlatrain.worker.events import Measured, Stepped
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job

# A small model makes a hundred records a second. All are stored, and these few are printed.
_SECONDS_BETWEEN_LINES = 1.0


class Log(Hook):
    """Reads the steps' results from the device, as late as it can, and writes their records."""

    def __init__(
        self,
        worker: Worker,
        job: Job,
        update: Update,
        share: Share,
        history: History,
        gauges: Gauges,
    ) -> None:
        self._worker, self._update, self._share = worker, update, share
        self._history, self._gauges = history, gauges
        self._total_steps, self._executions = (
            update.schedule.total_steps,
            ExecutionPolicy(job.recipe),
        )
        # Callbacks may stop the run, so they get each record before the next step.
        self._ask_every = job.recipe.log_every if job.has_callbacks else None
        self._began = history.steps_read, worker.clock.training_seconds()
        self._printed_at = 0.0
        # By a callback.
        self.told_to_stop = False

    def after_execution(self, execution: Execution) -> None:
        self._gauges.count(execution)

    def after_evaluation(self, evaluation: Evaluation) -> None:
        self._write([dict(evaluation.record)], ends_evaluation=True)

    def most_steps(self, step: int) -> float:
        """How many steps may run from `step` on, if the log and the callbacks are to keep up."""
        first_step, first_seconds = self._began
        seconds = self._worker.clock.training_seconds() - first_seconds
        paced = self._executions.most_steps(self._history.steps_read - first_step, seconds)
        return min(paced, steps_until(self._ask_every, step))

    def flush_if_due(self, step: int) -> None:
        if not self._history.has_unread:
            return
        if self._ask_every and step % self._ask_every == 0:
            self.flush()
        elif self._executions.follows_clock or self._history.is_due():
            self.flush(leave_running=True)

    def flush(self, leave_running: bool = False, hold_last: bool = False) -> None:
        """Read the steps' results from the device, as `History.read` does, and write them."""
        with self._worker.clock.waiting_for("device"):
            records = self._history.read(leave_running, hold_last)
        self._write(records)

    def _write(self, records: list[Record], ends_evaluation: bool = False) -> None:
        """Complete `records`, keep them, send them to the caller, and print the last."""
        history = self._history
        if not self._worker.leads_host:
            return
        self._gauges.count_compiles(in_training=not ends_evaluation)
        if records and history.records and records[0]["step"] == history.records[-1]["step"]:
            self._amend(history, records[0])
        else:
            self._complete(records, history.steps_read)
            history.records += records
            self._send(history.steps_read, records)
        if not records:
            return
        if ends_evaluation or time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            self._worker.tell(Measured(self._gauges.totals()))
            self._worker.print(describe_record(history.records[-1], self._total_steps))

    def _complete(self, records: list[Record], steps_read: int) -> None:
        reading = self._gauges.read(steps_read) if records else {}
        for record in records:
            record |= self._update.learning_rates(max(record["step"] - 1, 0))
            record |= self._pace(record) | (reading if record is records[-1] else {})

    def _amend(self, history: History, scores: Record) -> None:
        """Add scores to a record that is written already, as after a callback's stop."""
        if scores.keys() - history.records[-1].keys():
            history.records[-1] = scores | history.records[-1]
            self._send(history.steps_read, history.records[-1:], amends=True)

    def _send(self, step: int, records: list[Record], amends: bool = False) -> None:
        link, event = self._worker.link, Stepped(step, records, amends)
        if records and self._ask_every:
            with self._worker.clock.during("callbacks"):
                stop = link.ask(event)
            self.told_to_stop |= stop
        else:
            link.send(event)

    def _pace(self, record: Record) -> Record:
        rate, share = self._gauges.steps_per_second, self._share
        if rate is None:  # A resumed run began with the evaluation that was due.
            return {"examples_per_second": None}
        pace = {"examples_per_second": rate * share.global_batch_size}
        if "train_tokens" in record:
            batches = share.accumulate * self._worker.replicas
            pace["tokens_per_second"] = rate * batches * record["train_tokens"]
        if self._total_steps is not None:
            pace["left_seconds"] = round((self._total_steps - record["step"]) / rate, 1)
        return pace
