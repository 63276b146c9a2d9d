"""The training loop, as every core runs it under `xmp.spawn`."""

import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from xlatrain.compiled.state import PackedState
from xlatrain.data.loading.base import BatchSource
from xlatrain.data.loading.chunks import Chunk
from xlatrain.runs.checkpoints import Checkpoint
from xlatrain.training.agreement import Proposal, Request, agree
from xlatrain.training.build import Inputs, Source, build
from xlatrain.training.checkpoint.checkpointing import Checkpoints, Start, find_checkpoint
from xlatrain.training.checkpoint.final_model import ModelWriter
from xlatrain.training.checkpoint.timer import SaveTimer
from xlatrain.training.evaluation.answering.answerer import Answerer
from xlatrain.training.evaluation.evaluator import Evaluator, Validator
from xlatrain.training.evaluation.merging import Merger
from xlatrain.training.evaluation.passes import Stopped
from xlatrain.training.evaluation.steering import Steering
from xlatrain.training.feeds import Feeds
from xlatrain.training.history import Diverged, UnreadResult
from xlatrain.training.hooks.answers import SampleAnswers, settings_of
from xlatrain.training.hooks.banner import announce
from xlatrain.training.hooks.gauges import Gauges
from xlatrain.training.hooks.hook import Evaluation, Hook
from xlatrain.training.hooks.log import Log
from xlatrain.training.hooks.outputs import OutputWriter
from xlatrain.training.hooks.profiler import Profiler
from xlatrain.training.padding.finding import pad_if_ragged
from xlatrain.training.progress import steps_until, too_few_examples
from xlatrain.training.step.batches import DeviceChunk, to_device
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.training.step.own_step import step_type
from xlatrain.training.step.programs import Execution
from xlatrain.training.step.whole_batch.trial import find_reduction
from xlatrain.worker.events import Evaluated, Record
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job
from xlatrain.worker.rendezvous import share_folder


def map_fn(worker: Worker, job: Job, loop_type: "type[Loop]") -> dict[str, Any]:
    loop = loop_type(worker, job)  # A guarded download, the model, optimizers, a checkpoint.
    with loop.saving_at_the_end():
        loop.resume()
        for chunks in loop.epochs():  # DistributedSampler, ParallelLoader.
            for execution in loop.executions(chunks):
                loop.train(execution)  # train_step, many times.
                loop.evaluate_and_save()  # Whichever is due; master_print.
    return loop.outcome()


def make_hooks(
    worker: Worker,
    job: Job,
    inputs: Inputs,
    forward: Forward,
    compiler: StepCompiler,
    log: Log,
    details: dict[str, Any] | None,
) -> list[Hook]:
    """The hooks that the recipe asks for. `details` are what a resumed run's hooks had kept."""
    assert job.folder is not None
    recipe, hooks = job.recipe, list[Hook]([log])
    if recipe.profile:
        hooks.append(Profiler(worker, job.folder))
    if recipe.eval.prompts:
        settings, rounds = (
            settings_of(recipe),
            None if details is None else details.get("answers", []),
        )
        answerer = Answerer("eval.prompts", worker, job, inputs, forward, compiler, settings)
        hooks.append(SampleAnswers(worker, recipe, answerer, rounds))
    if recipe.eval.keep_outputs:
        hooks.append(OutputWriter(worker, job.folder))
    return hooks


class Loop:
    """Holds the state and the position, and calls a run's parts in order. No part is given it.

    It starts from the newest checkpoint in the job's folder, or else from the beginning.
    """

    def __init__(self, worker: Worker, job: Job) -> None:
        assert job.folder is not None
        share_folder(worker, job.folder)
        checkpoint = find_checkpoint(worker, job)
        stored = checkpoint.meta if checkpoint else None
        source = Source(worker, job.recipe)
        source.is_new, source.resumes_whole = not stored, bool(stored and not stored.get("base"))
        weights_from = self._weights_from(job, checkpoint)
        job, inputs, forward, update, compiler = build(worker, job, weights_from, source)
        assert update is not None
        recipe, data, packing = job.recipe, inputs.data, compiler.packing
        self._worker, self._job, self._schedule = worker, job, update.schedule
        self._inputs, self._placement = inputs, packing.placement

        with worker.long_phase("loading"):
            feeds = Feeds(worker, job, data, packing.placement.mesh)
            feed, self._evaluator = self._read_data(inputs, forward, compiler, feeds)
            self._feed = feed
            if compiler.executions.can_share_chunks:
                feed.send_indices_ahead()
            pad_if_ragged(worker, recipe, inputs, feed, update)
            reduction = find_reduction(worker, job, inputs, update)
            self._step = step_type(recipe, reduction)(
                worker, recipe, forward, update, compiler, feed.table, reduction
            )
            self._merger = Merger(worker, recipe.seed, inputs, forward, update, compiler, feeds)
            has_validation = self._evaluator.has_data
            self._steering = Steering(job, update, has_validation, data.test_split, stored)
            self._model_writer = ModelWriter(worker, job, inputs, packing)
            self._checkpoints = Checkpoints(
                worker,
                job,
                inputs,
                forward.python_state,
                update,
                packing,
                self._merger,
                feed,
                self._steering.validation_decides,
            )
            start = self._start(checkpoint)
            self._state = packing.upload(start.state)
            worker.all_gather(None)
            worker.once.forget()  # The checkpoint is as large as the state.

        self._at, self._history = at, history = start.position, start.history
        self._confusion, self._details = start.confusion, start.details
        total_steps, mesh = update.schedule.total_steps, packing.placement.state_mesh
        self._gauges = gauges = Gauges(worker, at.step, self._step.count_flops)
        announce(worker, recipe, inputs, total_steps, mesh, feed, history, self._state)
        self._steering.explain(worker)
        self._steering.replay_plateaus(at)
        self._log = Log(worker, job, update, feed.share, history, gauges)
        kept = start.details if stored else None
        self._hooks = make_hooks(worker, job, inputs, forward, compiler, self._log, kept)
        saves = recipe.checkpoint
        self._timer = SaveTimer(saves.every_steps, saves.every_minutes, at.step)
        # The model of the last evaluation, until the next step.
        self._evaluated: PackedState | None = None
        self._status, self._was_told_to_finish = "finished", False

    @contextmanager
    def saving_at_the_end(self) -> Iterator[None]:
        """Save the final model after the last step, or a checkpoint after a signal."""
        try:
            with self._worker.clock.during("host"):
                yield
        except Stopped:
            self._status = "interrupted"
            self._save()
        except Diverged:
            if not self._worker.leads_host:
                threading.Event().wait()  # One core reports it, once the last good save is whole.
            self._checkpoints.wait()
            raise
        else:
            for hook in self._hooks:
                hook.finish()
            self._save()
            model = self._evaluated or self._merger.model(self._state, self._at.step, final=True)
            self._model_writer.save(model, self._at.step)
        self._checkpoints.wait()

    def resume(self) -> None:
        """Do what the earlier process may have left due, or in a new run try generating."""
        if self._at.step:
            self.evaluate_and_save()
            if self._is_finished():
                self._worker.print(self._schedule.describe_end(self._at))
        else:
            self._evaluator.try_out(self._state)

    def epochs(self) -> Iterator[Iterator[DeviceChunk]]:
        """Yield each epoch's chunks on the device, from where the run stands."""
        at, feed = self._at, self._feed
        while not self._is_finished():
            at.begin_epoch()
            chunks = feed.epoch(at.epoch, at.step_in_epoch, self._schedule.steps_left(at))
            yield self._to_device(self._step.with_scalars(chunks, at.step))
            if not (at.epoch_is_over or self._is_finished()):
                batch_size = feed.share.global_batch_size
                raise too_few_examples(f"run out in epoch {at.epoch + 1}, with", batch_size)

    def executions(self, chunks: Iterator[DeviceChunk]) -> Iterator[Execution]:
        """Cut `chunks` into executions, the same on every core, until they end or the run does."""
        for chunk in chunks:
            row = 0
            while row < chunk.steps:
                proposals = self._worker.all_gather(self._propose(chunk, row))
                if requests := {request for theirs in proposals for request in theirs.requests}:
                    self._grant(requests)
                else:
                    steps, fused = agree(proposals, self._step, self._state, chunk)
                    yield Execution(chunk, range(row, row + steps), self._at.step, fused)
                    row += steps
                if self._is_finished():
                    return

    def train(self, execution: Execution) -> None:
        """Launch an execution. Its losses stay on the device until the log reads them."""
        self._state, result = self._step(self._state, execution)
        at, self._evaluated = self._at, None
        at.advance(len(execution.rows), execution.ends_epoch)
        rows = execution.rows if execution.fused else None
        self._history.add(UnreadResult(at.step, at.epoch, rows, result))
        for hook in self._hooks:
            hook.after_execution(execution)

    def evaluate_and_save(self) -> None:
        """Evaluate, follow the score, save and log: whichever is due at this step, in order."""
        at, recipe, is_best = self._at, self._job.recipe, False
        is_due = self._steering.is_validated and self._schedule.evaluation_is_due(at)
        if (is_due or self._is_finished()) and at.evaluated_step != at.step:
            evaluation = self._evaluate()
            for hook in self._hooks:
                hook.after_evaluation(evaluation)
            if evaluation.score is not None and self._steering.step_plateaus(at, evaluation.score):
                self._step.reschedule()
                self._worker.print(f"{recipe.eval.metric} has stalled, so the learning rate drops.")
            is_best = evaluation.is_best and recipe.checkpoint.best
        if is_best or self._timer.is_due_by_steps(at.step):
            self._save(is_best)
        self._log.flush_if_due(at.step)

    def outcome(self) -> dict[str, Any]:
        """What the caller is told at the end."""
        at, clock = self._at, self._worker.clock
        examples = at.step * self._feed.share.global_batch_size
        return {
            "status": self._status,
            "steps": at.step,
            "examples_per_second": examples / max(clock.training_seconds(), 1e-9),
            "compiles": self._worker.backend.compiles()[0],
            "replayed": not self._step.is_retraced,
            "seconds": dict(clock.seconds),
            "best_step": at.best_step,
            "metrics": self._history.final_metrics(),
            **({"confusion": self._confusion} if self._confusion else {}),
            **self._all_details(),
        }

    def _weights_from(self, job: Job, checkpoint: Checkpoint | None) -> str | None:
        return None if checkpoint else job.recipe.init_from

    def _read_data(
        self, inputs: Inputs, forward: Forward, compiler: StepCompiler, feeds: Feeds
    ) -> tuple[BatchSource, Validator]:
        """What gives the training batches, and what scores the model."""
        feed = feeds.of(inputs.data.train, for_training=True)
        return feed, Evaluator(self._worker, self._job, inputs, forward, compiler, feeds)

    def _to_device(self, chunks: Iterator[Chunk]) -> Iterator[DeviceChunk]:
        return to_device(chunks, self._feed, self._placement, self._worker.clock)

    def _start(self, checkpoint: Checkpoint | None) -> Start:
        return self._checkpoints.start(checkpoint)

    def _is_finished(self) -> bool:
        return self._was_told_to_finish or self._schedule.is_finished(self._at)

    def _propose(self, chunk: DeviceChunk, row: int) -> Proposal:
        worker, step = self._worker, self._at.step
        steps = min(
            chunk.steps - row,
            self._feed.capacity,
            self._schedule.most_steps(self._at),
            steps_until(self._timer.every_steps, step),
            self._log.most_steps(step),
        )
        decides_auto = not self._checkpoints.is_writing() and worker.is_master
        wishes = {
            Request.STOP: worker.tick(),
            Request.FINISH: self._log.told_to_stop,
            Request.SAVE: self._timer.is_due_by_clock(step, decides_auto),
        }
        requests = {request for request, is_wished in wishes.items() if is_wished}
        return Proposal(chunk.form, chunk.bucket, self._step.is_retraced, int(steps), requests)

    def _grant(self, requests: set[Request]) -> None:
        if Request.STOP in requests:
            raise Stopped
        if Request.FINISH in requests:
            self._was_told_to_finish = True
            self._worker.print(f"A callback stopped the run at step {self._at.step}.")
        else:
            self._save()
        self.evaluate_and_save()

    def _evaluate(self) -> Evaluation:
        at = self._at
        self._log.flush(hold_last=True)
        with self._worker.clock.during("evaluating"):
            self._evaluated = model = self._merger.model(self._state, at.step, self._is_finished())
            found = self._evaluator.validate(model, at.step)
        at.evaluated_step = at.step
        if found.metrics:
            self._confusion, self._details = found.confusion, {**self._details, **found.details}
        record = {**self._history.close_record(at.epoch), **found.metrics}
        if self._job.lends_model:
            record |= self._ask_callbacks(model, record)
        if (score := self._steering.score_in(record, found.metrics)) is not None:
            self._steering.rank(at, score)
        read_only = MappingProxyType(record), MappingProxyType(found.outputs)
        return Evaluation(at.step, model, *read_only, score, at.best_step)

    def _ask_callbacks(self, model: PackedState, record: Record) -> dict[str, float]:
        """Lend the master's caller the weights. Gives every core the metrics that come back."""
        worker, metrics = self._worker, {}
        with worker.long_phase("callbacks"):
            if (weights := self._model_writer.state_dict(model, record["step"])) is not None:
                copies = {name: tensor.clone() for name, tensor in weights.items()}  # No views.
                metrics = worker.link.ask(Evaluated(record, pickle.dumps(copies)))
            return worker.all_gather(metrics)[0]

    def _save(self, best: bool = False) -> None:
        self._log.flush()
        with self._timer.saving(self._at.step):
            report = self._confusion, self._all_details()
            self._checkpoints.save(
                self._state, self._at, self._history, self._evaluated, best, *report
            )

    def _all_details(self) -> dict[str, Any]:
        return self._details | {k: v for hook in self._hooks for k, v in hook.details().items()}
