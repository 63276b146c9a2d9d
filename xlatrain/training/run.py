"""A training run on one worker: its parts, and where it stands."""

from collections.abc import Iterator
from typing import Any

from xlatrain.compiled.state import PackedState
from xlatrain.data.loading.chunks import Chunk
from xlatrain.errors import InputError
from xlatrain.reporting.wording import TO_VALIDATE
from xlatrain.runs.checkpoints import Checkpoint
from xlatrain.training.build import Source, build
from xlatrain.training.checkpoint.checkpointing import Checkpoints, find_checkpoint
from xlatrain.training.evaluation.evaluator import Evaluator
from xlatrain.training.hooks.log import Log
from xlatrain.training.progress import too_few_examples
from xlatrain.training.step.batches import DeviceChunk, to_device
from xlatrain.training.step.own_step import make_step
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job
from xlatrain.worker.rendezvous import share_folder


class Run:
    """Starts from the newest checkpoint in the job's folder, or else from the beginning."""

    def __init__(self, worker: Worker, job: Job) -> None:
        assert job.folder is not None
        self.worker, self.job, self.recipe = worker, job, job.recipe
        share_folder(worker, job.folder)
        checkpoint = find_checkpoint(worker, job)
        source = Source(worker, job.recipe)
        source.resumes_whole = checkpoint is not None and not checkpoint.meta.get("base")
        source.is_new = checkpoint is None
        weights_from = None if checkpoint else job.recipe.init_from
        self.setup = setup = build(worker, job, weights_from, source)
        assert setup.run_schedule is not None
        self.run_schedule = setup.run_schedule
        with worker.long_phase("loading"):
            self.feed = setup.feed(setup.data.train, for_training=True)
            if setup.executions.can_share_chunks:
                self.feed.send_indices_ahead()
            self.step = make_step(setup, self.feed.table)
            self.evaluator = Evaluator(setup)
            self.is_validated = bool(self.evaluator.validation or job.lends_model)
            plateau = "A plateau schedule" if self.step.update.plateaus else None
            # What cannot do without `eval.metric`, if anything.
            self.needs_score = "early_stopping" if job.recipe.early_stopping else plateau
            # Whether its scores may choose the best checkpoint, and stop the run.
            self.validation_decides = not setup.data.test_split or self._has_decided(checkpoint)
            if not job.lends_model:  # A callback may give the score.
                self.require_validation()
            self.checkpoints = Checkpoints(
                setup, self.evaluator, self.feed, self.validation_decides
            )
            start = self.checkpoints.start(checkpoint)
            self.state: PackedState = setup.packing.upload(start.state)
            worker.all_gather(None)
            worker.once.forget()  # The checkpoint is as large as the state.
        self.position, self.history = start.position, start.history
        self.log = Log(setup, self.feed, self.history, self.state)
        self._tell_what_decides()
        # The model of the last evaluation, until the next step; and whether it is the best yet.
        self.evaluated: PackedState | None = None
        self.is_best = False
        # The score of the last evaluation, until a schedule has followed it.
        self.score: float | None = None
        self.status = "finished"
        self.was_told_to_finish = False

    @property
    def is_finished(self) -> bool:
        return self.was_told_to_finish or self.run_schedule.is_finished(self.position)

    def require_validation(self) -> None:
        """Raises InputError if the recipe needs a score that the data cannot give."""
        if self.needs_score and not self.is_validated:
            raise InputError(f"{self.needs_score} needs validation data. Set data.val_fraction.")
        is_of_validation = self.recipe.eval.metric.startswith("val_")
        if self.needs_score and is_of_validation and not self.validation_decides:
            raise InputError(
                f"{self.needs_score} needs validation data, but there is only "
                f"{self.setup.data.test_split}, whose score would then be too good. {TO_VALIDATE}"
            )

    def epochs(self) -> Iterator[Iterator[DeviceChunk]]:
        """Yield each epoch's chunks on the device, from where the run stands."""
        at = self.position
        while not self.is_finished:
            at.begin_epoch()
            chunks = self.feed.epoch(at.epoch, at.step_in_epoch, self.run_schedule.steps_left(at))
            numbered = self._with_scalars(chunks, at.step)
            yield to_device(numbered, self.feed, self.setup.placement, self.worker.clock)
            if not (at.epoch_is_over or self.is_finished):
                batch_size = self.feed.share.global_batch_size
                raise too_few_examples(f"run out in epoch {at.epoch + 1}, with", batch_size)

    def outcome(self) -> dict[str, Any]:
        """What the caller is told at the end."""
        at, clock, confusion = self.position, self.worker.clock, self.evaluator.confusion
        records = reversed(self.history.records)
        scores = ({name: v for name, v in r.items() if name.startswith("val_")} for r in records)
        validation: dict[str, Any] = next(filter(None, scores), {})
        examples = at.step * self.feed.share.global_batch_size
        return {
            "status": self.status,
            "steps": at.step,
            "examples_per_second": examples / max(clock.training_seconds(), 1e-9),
            "compiles": self.worker.backend.compiles()[0],
            "replayed": not self.step.is_retraced,
            "seconds": dict(clock.seconds),
            "best_step": at.best_step,
            "metrics": self.history.recent_means() | validation,
            **({"confusion": confusion} if confusion else {}),
            **self.evaluator.details,
        }

    def _has_decided(self, checkpoint: Checkpoint | None) -> bool:
        """A stored run that its validation data has steered must go on as it began."""
        if checkpoint is None:
            return False
        is_steered = self.needs_score or checkpoint.meta["position"]["best_step"]
        return checkpoint.meta.get("validation_decides", bool(is_steered))

    def _tell_what_decides(self) -> None:
        worker, test_split = self.worker, self.setup.data.test_split
        if not self.evaluator.validation:
            return
        if not self.validation_decides:
            worker.notice(
                f"The val_ metrics score {test_split}. As that is for testing, they choose no "
                f"checkpoint and stop nothing. {TO_VALIDATE}"
            )
            return
        worker.print(self.run_schedule.describe_metric())
        if test_split:
            worker.notice(
                f"The val_ metrics score {test_split}. This run began with that as its validation "
                "data, and goes on so. Its best score is therefore too good for a test score."
            )

    def _with_scalars(self, chunks: Iterator[Chunk], step: int) -> Iterator[Chunk]:
        for chunk in chunks:
            yield self.step.with_scalars(chunk, step)
            step += chunk.steps
