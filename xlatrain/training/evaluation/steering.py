"""How `eval.metric` steers a run: its best checkpoint, early stopping and plateau schedules."""

import math
from collections.abc import Mapping
from typing import Any

from xlatrain.errors import InputError
from xlatrain.recipe.lookup import suggest
from xlatrain.reporting.wording import TO_VALIDATE
from xlatrain.training.progress import RESTART, Position
from xlatrain.training.step.update import Update
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job


class Steering:
    """Follows each evaluation's score, and keeps what it learns in the run's `Position`.

    `test_split` names the validation data if that is meant for testing, and so may steer nothing.
    `stored` is the `meta` of the checkpoint that the run resumes from.
    """

    def __init__(
        self,
        job: Job,
        update: Update,
        has_validation: bool,
        test_split: str | None,
        stored: dict[str, Any] | None,
    ) -> None:
        self._recipe, self._has_callback_scores = job.recipe, job.lends_model
        self._plateaus, self._rises = update.plateaus, update.schedule.metric_rises
        self._has_validation, self._test_split = has_validation, test_split
        plateau = "A plateau schedule" if update.plateaus else None
        # What cannot do without `eval.metric`, if anything.
        self._needs_score = "early_stopping" if job.recipe.early_stopping else plateau
        self.is_validated = has_validation or job.lends_model
        # Whether the `val_` metrics may choose the best checkpoint, and stop the run.
        self.validation_decides = not test_split or self._has_decided(stored)
        if not job.lends_model:  # Otherwise a callback may give the score.
            self._require_validation()

    def explain(self, worker: Worker) -> None:
        """Tell the user what chooses the best checkpoint."""
        if not self._has_validation:
            return
        scored = f"The val_ metrics score {self._test_split}."
        if not self.validation_decides:
            worker.notice(
                f"{scored} As that is for testing, they choose no checkpoint and stop nothing. "
                f"{TO_VALIDATE}"
            )
            return
        best = "highest" if self._rises else "lowest"
        worker.print(f"The best checkpoint has the {best} {self._recipe.eval.metric}.")
        if self._test_split:
            worker.notice(
                f"{scored} This run began with that as its validation data, and goes on so. Its "
                "best score is therefore too good for a test score."
            )

    def score_in(self, record: Mapping[str, Any], validated: Mapping[str, float]) -> float | None:
        """The record's `eval.metric`, if it may steer. `validated` has the validation's metrics."""
        metric = self._recipe.eval.metric
        if metric in validated and not self.validation_decides:
            self._require_validation()
            return None
        if not (
            validated or (self._has_callback_scores and (self._needs_score or metric in record))
        ):
            return None
        if metric not in record:
            raise InputError(
                f"eval.metric is '{metric}', but the metrics are {', '.join(record)}."
                + suggest(metric, record)
            )
        return record[metric]

    def rank(self, at: Position, score: float) -> None:
        """Update the best score, and early stopping's count of evaluations that did not gain."""

        def beats(other: float | None, margin: float = 0.0) -> bool:
            gain = math.inf if other is None else (score - other) * (1 if self._rises else -1)
            return math.isfinite(score) and gain > margin

        if (stopping := self._recipe.early_stopping) is not None:
            at.stale += 1
            if beats(at.score_to_beat, stopping.min_delta):
                at.stale, at.score_to_beat = 0, score
        if beats(at.best_score):
            at.best_score, at.best_step = score, at.step

    def step_plateaus(self, at: Position, score: float) -> bool:
        """Give the plateau schedules a score. Says whether a learning rate drops."""
        if not self._plateaus:
            return False
        at.scores.append((at.step, score if math.isfinite(score) else None))
        return self._follow(*at.scores[-1])

    def replay_plateaus(self, at: Position) -> None:
        """Bring the plateau schedules of a resumed run to where they were."""
        for step, score in at.scores:
            if step == RESTART:
                for plateau in self._plateaus:
                    plateau.forget_scores()
            else:
                self._follow(step, score)

    def _follow(self, step: int, score: float | None) -> bool:
        drops = [p.follow(step, math.nan if score is None else score) for p in self._plateaus]
        return any(drops)

    def _require_validation(self) -> None:
        """Raises InputError if the recipe needs a score that the data cannot give."""
        if not self._needs_score:
            return
        if not self.is_validated:
            raise InputError(f"{self._needs_score} needs validation data. Set data.val_fraction.")
        if self._recipe.eval.metric.startswith("val_") and not self.validation_decides:
            raise InputError(
                f"{self._needs_score} needs validation data, but there is only "
                f"{self._test_split}, whose score would then be too good. {TO_VALIDATE}"
            )

    def _has_decided(self, stored: dict[str, Any] | None) -> bool:
        """A stored run that its validation data has steered must go on as it began."""
        if stored is None:
            return False
        is_steered = self._needs_score or stored["position"]["best_step"]
        return stored.get("validation_decides", bool(is_steered))
