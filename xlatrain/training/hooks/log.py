"""What a run tells the caller as it goes: its banner, its records and its lines."""

import time
from typing import Any

import torch

from xlatrain.compiled.state import PackedState
from xlatrain.data.loading.base import BatchSource
from xlatrain.data.sources.predicting import data_facts
from xlatrain.reporting.wording import describe_bytes, describe_record
from xlatrain.training.build import Setup
from xlatrain.training.hooks.gauges import Gauges
from xlatrain.training.hooks.history import History, Record
from xlatrain.trees import flatten
from xlatrain.worker.events import Measured, Started, Stepped

# A small model makes a hundred records a second. All are stored, and these few are printed.
_SECONDS_BETWEEN_LINES = 1.0
_CPU_CORES = {"torch_xla": "CPU XLA", "torch_tpu": "CPU TorchTPU", "torch": "CPU"}


class Log:
    """Sends the caller the run's banner at once, and then each record."""

    def __init__(
        self, setup: Setup, feed: BatchSource, history: History, state: PackedState
    ) -> None:
        assert setup.run_schedule and setup.update
        self._setup, self._worker, self._feed, self._history = setup, setup.worker, feed, history
        self._update = setup.update
        self._total_steps = setup.run_schedule.total_steps
        self._printed_at = 0.0
        self.gauges = Gauges(setup.worker, history.steps_read)
        # By a callback.
        self.told_to_stop = False
        self._begin(state)

    def flush(self, leave_running: bool = False, hold_last: bool = False) -> None:
        """Read the steps' results from the device, as `History.read` does, and write them."""
        with self._worker.clock.waiting_for("device"):
            records = self._history.read(leave_running, hold_last)
        self.write(records)

    def _begin(self, state: PackedState) -> None:
        setup, worker, feed, history = self._setup, self._worker, self._feed, self._history
        recipe = setup.recipe
        hardware, weights = worker.hardware, list(setup.cpu_model.parameters())
        trained = sum(weight.numel() for weight in weights if weight.requires_grad)
        facts: dict[str, Any] = {
            "backend": hardware.backend,
            "device": hardware.device,
            "cores": hardware.cores,
            "global_batch_size": feed.share.global_batch_size,
            "total_steps": self._total_steps,
            "resumed_from_step": history.steps_read,
            "parameters": sum(weight.numel() for weight in weights),
            "trained_parameters": trained,
            "train_examples": feed.examples,
            "state_bytes": worker.backend.bytes_on_core(flatten(state)[1]),
            "classes": setup.data.classes,
            "test_split": setup.data.test_split,
            "model_facts": setup.inputs.model_facts,
            "data_facts": data_facts(setup.data, recipe.data) if worker.leads_host else None,
            "label_columns": setup.data.label_columns,
        }
        worker.tell(Started(facts, history.records))
        examples = "a stream of" if feed.examples is None else f"{feed.examples:,}"
        where = " kept on the device" if feed.table else ""
        device = "TPU" if hardware.device == "tpu" else _CPU_CORES[hardware.backend]
        hosts = f" of {hardware.hosts} hosts" if hardware.hosts > 1 else ""
        worker.print(
            f"Training {trained:,} parameters on {hardware.cores} {device} "
            f"core{'s' * (hardware.cores > 1)}{hosts}, with {examples} examples{where}.\n"
            f"Global batch {facts['global_batch_size']:,}; steps per execution: "
            f"{setup.executions.describe(feed.capacity)}.\n"
            f"Compute in {recipe.precision}, all-reduce in {recipe.reduce_dtype}; weights, "
            "optimizer state, loss and metrics in fp32."
        )
        if frozen := [weight for weight in weights if not weight.requires_grad]:
            worker.print(_describe_frozen(frozen))
        if mesh := setup.placement.mesh:
            axes = " x ".join(f"{axis} {size}" for axis, size in mesh.axes)
            whole = describe_bytes(sum(tensor.nbytes for tensor in flatten(state)[1]))
            worker.print(
                f"{recipe.parallel} over a mesh of {axes}. Each core holds "
                f"{describe_bytes(facts['state_bytes'])} of the {whole} of weights and state."
            )
        for line in setup.inputs.modes:
            worker.print(line)
        if history.steps_read:
            worker.print(f"Resuming from step {history.steps_read}.")

    def write(self, records: list[Record], ends_evaluation: bool = False) -> None:
        """Complete `records`, keep them, send them to the caller, and print the last."""
        history = self._history
        if not self._worker.leads_host:
            return
        self.gauges.count_compiles(in_training=not ends_evaluation)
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
            self._worker.tell(Measured(self.gauges.totals()))
            self._worker.print(describe_record(history.records[-1], self._total_steps))

    def _complete(self, records: list[Record], steps_read: int) -> None:
        reading = self.gauges.read(steps_read) if records else {}
        for record in records:
            record |= self._update.learning_rates(record["step"] - 1)
            record |= self._pace(record) | (reading if record is records[-1] else {})

    def _amend(self, history: History, scores: Record) -> None:
        """Add scores to a record that is written already, as after a callback's stop."""
        if scores.keys() - history.records[-1].keys():
            history.records[-1] = scores | history.records[-1]
            self._send(history.steps_read, history.records[-1:], amends=True)

    def _send(self, step: int, records: list[Record], amends: bool = False) -> None:
        link, event = self._worker.link, Stepped(step, records, amends)
        if records and self._setup.job.has_callbacks:
            with self._worker.clock.during("callbacks"):
                stop = link.ask(event)
            self.told_to_stop |= stop
        else:
            link.send(event)

    def _pace(self, record: Record) -> Record:
        rate, share = self.gauges.steps_per_second, self._feed.share
        if rate is None:  # A resumed run began with the evaluation that was due.
            return {"examples_per_second": None}
        pace = {"examples_per_second": rate * share.global_batch_size}
        if "train_tokens" in record:
            batches = share.accumulate * self._worker.replicas
            pace["tokens_per_second"] = rate * batches * record["train_tokens"]
        if self._total_steps is not None:
            pace["left_seconds"] = round((self._total_steps - record["step"]) / rate, 1)
        return pace


def _describe_frozen(weights: list[torch.nn.Parameter]) -> str:
    count, size = sum(w.numel() for w in weights), describe_bytes(sum(w.nbytes for w in weights))
    narrow = sum(w.numel() for w in weights if w.dtype == torch.bfloat16)
    dtype = "bf16" if 2 * narrow > count else "fp32"
    return f"{count:,} more parameters are frozen, and held in {dtype} ({size})."
