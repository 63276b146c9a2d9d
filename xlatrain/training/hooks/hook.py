"""The interface of a hook, and the result of an evaluation that it is handed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xlatrain.compiled.state import PackedState
from xlatrain.training.step.programs import Execution


@dataclass(frozen=True)
class Evaluation:
    """What one evaluation found. It is complete before any hook sees it."""

    step: int
    # The merged model that was scored. The next step may reuse its memory, so do not keep it.
    model: PackedState
    # The line of metrics.jsonl: the training means, the `val_` metrics and any of a callback.
    record: Mapping[str, Any]
    # On the master, with `eval.keep_outputs`: the validation set's outputs and targets.
    outputs: Mapping[str, Any]
    # The value of `eval.metric`, if it may steer the run.
    score: float | None
    best_step: int | None

    @property
    def is_best(self) -> bool:
        return self.best_step == self.step


class Hook:
    """Watches a run, and cannot reach the loop or another hook, so hooks may run in any order.

    Every core calls each method at the same step, so any of them may all-gather on the host. All
    hooks have seen an evaluation before its checkpoint is saved.
    """

    def after_execution(self, execution: Execution) -> None:
        """Called once an execution's steps are launched. They may still be running."""

    def after_evaluation(self, evaluation: Evaluation) -> None:
        """Called after each evaluation, the last of which is at the run's last step."""

    def details(self) -> dict[str, Any]:
        """Plain values for the checkpoint and the summary, under keys of this hook's own."""
        return {}

    def finish(self) -> None:
        """Called at the end of a run that was not interrupted, before the last save."""
