"""The training loop, as every core runs it."""

import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from xlatrain.backends.xla import runtime
from xlatrain.data.feed.chunks import Chunk
from xlatrain.errors import InputError
from xlatrain.training.checkpointing import Checkpoints, find_checkpoint
from xlatrain.training.evaluation import Evaluator
from xlatrain.training.history import Diverged, Execution
from xlatrain.training.layout import Layout, State
from xlatrain.training.log import Log
from xlatrain.training.profiling import Profiler
from xlatrain.training.progress import Timetable, too_few_examples
from xlatrain.training.replica import Replica
from xlatrain.training.step import Step
from xlatrain.training.sweep import Stopped
from xlatrain.training.update import Update, initial_groups
from xlatrain.training.windows import DeviceChunk, pace, to_device
from xlatrain.trees import Signature
from xlatrain.worker.identity import Worker, once_per_process
from xlatrain.worker.job import Job
from xlatrain.worker.rendezvous import share_folder


def map_fn(worker: Worker, job: Job) -> dict[str, Any]:
    run = Run(worker, job)
    try:
        with worker.clock.during("host"):
            run.train()
    except Stopped:
        return run.interrupt()
    except Diverged:
        if not worker.leads_host:
            threading.Event().wait()  # One core reports it, once the last good save is whole.
        run.checkpoints.wait()
        raise
    return run.finish()


class Proposal(NamedTuple):
    """What one core would do next. All follow the same rule from everyone's proposals."""

    form: Signature
    is_retraced: bool
    steps: int
    save: bool
    stop: bool
    finish: bool


class Run:
    def __init__(self, worker: Worker, job: Job) -> None:
        assert job.folder is not None
        self.worker, self.job, recipe = worker, job, job.recipe
        share_folder(worker, job.folder)
        checkpoint = find_checkpoint(worker, job)
        # Downloads behind a rendezvous, then builds the same model on every core.
        self.replica = replica = Replica(worker, job, None if checkpoint else recipe.init_from)
        if recipe.early_stopping and replica.data.val is None:
            raise InputError("early_stopping needs validation data. Set data.val_fraction.")
        with worker.long_phase("loading"):
            batch = job.batch_size * worker.hardware.cores * recipe.accumulate
            self.timetable = Timetable(recipe, replica.examples, batch)
            total = self.timetable.total_steps
            self.feed = replica.feed(replica.data.train, for_training=True)
            if not (self.feed.is_paced or recipe.unroll):
                self.feed.send_indices_ahead()
            update = Update(recipe, replica.host, replica.model, self.timetable)
            fresh = initial_groups(replica.host, update)
            replica.layout = Layout(fresh, replica.placement)
            self.step = Step(replica, update, self.feed.table)
            self.evaluator = Evaluator(replica, bool(recipe.optimizer.swa or recipe.optimizer.ema))
            self.checkpoints = Checkpoints(job, replica, update, self.evaluator, total)
            start = self.checkpoints.start(fresh, checkpoint)
            self.state: State = replica.layout.upload(start.groups)
            worker.exchange(None)
            once_per_process("checkpoint", list).clear()
        self.at, self.history = start.position, start.history
        self.log = Log(job, replica, update, self.feed, total)
        self.profiler = Profiler(worker, job.folder, recipe.profile)
        self._began = self.at.step, worker.clock.training_seconds()
        self._told_to_finish = False
        self._model: State | None = None
        self.log.begin(self.history, self.state)

    def train(self) -> None:
        at = self.at
        if at.step:
            self.pause()  # The earlier process may have stopped with an evaluation due.
            if self.is_finished():
                self.worker.print("The run had already ended. More epochs or max_steps extend it.")
        while not self.is_finished():
            at.begin_epoch()
            # A DistributedSampler's order for this epoch, through a ParallelLoader.
            chunks = self.chunks_of_epoch()
            for chunk in to_device(chunks, self.feed, self.replica.placement, self.worker):
                row = 0
                while row < chunk.steps:
                    row += self.execute(chunk, row)
                    self.pause()
                    if self.is_finished():
                        return
            if not at.epoch_is_over:
                raise too_few_examples(f"run out in epoch {at.epoch + 1}, with", self.batch_size)

    @property
    def batch_size(self) -> int:
        return self.feed.share.global_batch_size

    def is_finished(self) -> bool:
        return self._told_to_finish or self.timetable.is_finished(self.at)

    def chunks_of_epoch(self) -> Iterator[Chunk]:
        at = self.at
        chunks = self.feed.epoch(at.epoch, at.step_in_epoch, self.timetable.steps_left(at))

        def numbered(step: int) -> Iterator[Chunk]:
            for chunk in chunks:
                yield self.step.with_extras(chunk, step)
                step += chunk.steps

        return numbered(at.step)

    def execute(self, chunk: DeviceChunk, row: int) -> int:
        """Agree with the other cores on what comes next, do it, and give the number of steps."""
        at = self.at
        proposals = self.worker.exchange(self.propose(chunk, row))
        if any(proposal.stop for proposal in proposals):
            raise Stopped
        if any(proposal.finish for proposal in proposals):
            self._told_to_finish = True
            self.worker.print(f"A callback stopped the run at step {at.step}.")
            return 0
        if any(proposal.save for proposal in proposals):
            self.save()
            return 0

        steps = min(proposal.steps for proposal in proposals)
        same_form = all(proposal.form == chunk.form for proposal in proposals)
        if self.worker.hardware.is_spmd and not same_form:
            raise InputError(
                "The hosts' batches differ in shape, and under spmd and fsdp they make one batch. "
                "Pad them to a fixed length."
            )
        can_fuse = same_form and not any(proposal.is_retraced for proposal in proposals)
        program = self.step.fused(self.state, chunk, steps) if can_fuse else None
        if program is None or self.step.runs_singly(chunk):
            steps = 1
        with self.worker.clock.waiting_for("device" if program else "host"):
            if program:
                self.state, results = self.step.replay(program, self.state, chunk, row, row + steps)
            else:
                self.state, results = self.step.in_stages(self.state, chunk, row, at.step)
        at.advance(steps, ends_epoch=chunk.ends_epoch and row + steps == chunk.steps)
        self.log.gauges.count(self.step.gradients.graphs, chunk, steps)
        rows = range(row, row + steps) if program else None
        self.history.add(Execution(at.step, at.epoch, rows, results))
        self._model = None
        self.profiler.after_execution()
        return steps

    def propose(self, chunk: DeviceChunk, row: int) -> Proposal:
        due = self.timetable.steps_until_due(self.at, self.job.has_callbacks)
        steps = int(min(chunk.steps - row, due, self.feed.capacity))
        if self.feed.is_paced:
            step, seconds = self._began
            done = self.history.steps_read - step
            steps = min(steps, pace(done, self.worker.clock.training_seconds() - seconds))
        save = self.checkpoints.is_overdue() and self.history.has_unread
        stop, finish = self.worker.tick(), self.log.callback_asked_to_stop
        return Proposal(chunk.form, self.step.is_retraced, steps, save, stop, finish)

    def pause(self) -> None:
        """Log, evaluate and save, as far as any of them is due."""
        at, timetable = self.at, self.timetable
        has_validation = self.replica.data.val is not None
        is_due = self.is_finished() or (has_validation and timetable.evaluation_is_due(at))
        if is_due and at.evaluated_step != at.step:
            self.evaluate()
        elif timetable.checkpoint_is_due(at):
            self.save()
        elif self.job.has_callbacks and at.step % self.job.recipe.log_every == 0:
            self.read_scores()
        elif self.feed.is_paced or self.history.is_due():
            self.read_scores(leave_running=True)

    def read_scores(self, leave_running: bool = False) -> None:
        with self.worker.clock.waiting_for("device"):
            records = self.history.read(leave_running)
        self.log.write(self.history, records)

    def evaluate(self) -> None:
        at, history = self.at, self.history
        with self.worker.clock.waiting_for("device"):
            records = history.read(hold_last=True)
        self.log.write(history, records)
        with self.worker.clock.during("evaluating"):
            self._model = self.evaluator.model(self.state, at.step, final=self.is_finished())
            metrics = self.evaluator.score(self._model, at.step)
        at.evaluated_step = at.step
        record = history.close_record(at.epoch) | metrics
        is_best = bool(metrics) and self.timetable.judge(at, record)
        self.log.write(history, [record], last=True)
        is_best &= self.job.recipe.checkpoint.best
        if is_best or self.timetable.checkpoint_is_due(at):
            self.save(is_best)

    def save(self, best: bool = False) -> None:
        self.read_scores()
        self.checkpoints.save(self.state, self.at, self.history, self._model, best)

    def interrupt(self) -> dict[str, Any]:
        self.save()
        self.checkpoints.wait()
        return self.outcome("interrupted")

    def finish(self) -> dict[str, Any]:
        self.profiler.finish()
        self.save()
        model = self._model or self.evaluator.model(self.state, self.at.step, final=True)
        self.checkpoints.save_model(model, self.at.step)
        self.checkpoints.wait()
        return self.outcome("finished")

    def outcome(self, status: str) -> dict[str, Any]:
        at, clock = self.at, self.worker.clock
        scored = next((r for r in reversed(self.history.records) if "val_examples" in r), {})
        validation = {name: value for name, value in scored.items() if name.startswith("val_")}
        return {
            "status": status,
            "steps": at.step,
            "examples_per_second": at.step * self.batch_size / max(clock.training_seconds(), 1e-9),
            "compiles": runtime.compiles()[0],
            "replayed": not self.step.is_retraced,
            "seconds": dict(clock.seconds),
            "best_step": at.best_step,
            "metrics": self.history.recent_means() | validation,
            **({"confusion": self.evaluator.confusion} if self.evaluator.confusion else {}),
        }
