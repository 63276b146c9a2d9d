"""Scoring a model on the validation data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.data import IterableDataset

from xlatrain.compiled.function import StateFunction
from xlatrain.compiled.state import PackedState
from xlatrain.hf.wrappers import is_plain
from xlatrain.training.build import Inputs
from xlatrain.training.evaluation.answering.answerer import Answerer
from xlatrain.training.evaluation.answering.validation import AnswerValidator
from xlatrain.training.evaluation.passes import DataPass, from_all_replicas
from xlatrain.training.evaluation.scoring import mistakes
from xlatrain.training.evaluation.scoring.rows import Convention
from xlatrain.training.evaluation.scoring.scorer import Gathered, Scorer, as_arrays
from xlatrain.training.feeds import Feeds
from xlatrain.training.objectives.metrics import HostSums, add_up, means
from xlatrain.training.objectives.outputs import only_tensors, outputs_and_targets
from xlatrain.training.padding.finding import pad_if_ragged
from xlatrain.training.padding.host import Score
from xlatrain.training.step.batches import Batch
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.training.step.whole_batch.forward import WholeBatchForward
from xlatrain.training.step.whole_batch.trial import find_reduction
from xlatrain.training.step.whole_batch.validation import WholeSetLoss
from xlatrain.trees import Tree
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job


@dataclass(frozen=True)
class Validation:
    """What one pass over the validation data found. It is empty if there is no such data."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    # Rows are the true classes, and columns the predicted ones.
    confusion: list[list[int]] | None = None
    # On the master alone: the report's tables, and `eval.keep_outputs`' arrays.
    details: Mapping[str, Any] = field(default_factory=dict)
    outputs: Mapping[str, Any] = field(default_factory=dict)


class Validator(Protocol):
    """What scores a run's model. Every core calls its methods together."""

    @property
    def has_data(self) -> bool: ...

    def try_out(self, model: PackedState) -> None:
        """Before a run's first step: raise whatever would keep it from scoring later."""

    def validate(self, model: PackedState, step: int) -> Validation: ...


class Evaluator:
    """Scores a model on the validation data. `data_pass` is None if nothing can be scored."""

    def __init__(
        self,
        worker: Worker,
        job: Job,
        inputs: Inputs,
        forward: Forward,
        compiler: StepCompiler,
        feeds: Feeds,
    ) -> None:
        self._worker, self._recipe, self._data = worker, job.recipe, inputs.data
        self._scorer = scorer = _scorer(job, inputs)
        self.data_pass: DataPass | None = None
        self._answers: AnswerValidator | None = None
        if inputs.data.val is None:
            if job.recipe.eval.generate:
                worker.notice("eval.generate has no validation set to answer.")
            return
        if forward.objective is None:
            worker.notice("Nothing is validated. Beside `step`, set loss or objective.")
            return
        self._reduction = reduction = find_reduction(worker, job, inputs, None)
        scores: StateFunction = forward.scores
        batches = 1
        if reduction.kind == "whole" and not reduction.most_scored_examples:
            # An objective that does not add up is scored on batches as large as a step's.
            scores = WholeBatchForward.alone(forward, reduction).scores
            batches = forward.batches_in_step
        scores = partial(scores, reduction=reduction, observe=scorer.observe if scorer else None)
        feed = feeds.of(inputs.data.val, batches=batches)
        if job.task != "plan":
            pad_if_ragged(worker, job.recipe, inputs, feed, keep=self._kept)
        self.data_pass = DataPass(worker, compiler, "Evaluation", scores, feed)
        if (section := job.recipe.eval.generate) and job.task != "plan":
            answerer = Answerer("eval.generate", worker, job, inputs, forward, compiler, section)
            self._answers = AnswerValidator(worker, job.recipe.eval, inputs.data, feed, answerer)

    @property
    def has_data(self) -> bool:
        return self.data_pass is not None

    def try_out(self, model: PackedState) -> None:
        """Before a run's first step: raise whatever would keep it from generating later."""
        if self._answers:
            with self._worker.clock.during("evaluating"):
                self._answers.try_out(model)

    def _kept(self, model: nn.Module, score: Score, batch: Batch) -> Tree:
        """For a trial on the host: the `output` and `scored` that `Forward.scores` would give."""
        (scores, outputs), observed = score(), None
        if self._scorer:
            named = only_tensors(scores.compared)
            compared = named or outputs_and_targets(model, outputs, batch["examples"])
            observed = self._scorer.observe(compared[0], compared[1], batch["indices"])
        is_scored = self._reduction.most_scored_examples
        return {"output": observed, "scored": scores.scored if is_scored else None}

    def validate(self, model: PackedState, step: int) -> Validation:
        """Compute the `val_` metrics over the whole validation set. Every core calls this."""
        if (data_pass := self.data_pass) is None:
            return Validation()

        worker, recipe, gathered = self._worker, self._recipe, Gathered()
        kept = WholeSetLoss.of(recipe, self._reduction, worker)

        def my_totals() -> tuple[int, HostSums, Any, bool]:
            chunks = data_pass.feed.in_order(recipe.eval.max_examples)
            examples, is_sum = 0, False
            rows: list[HostSums] = []
            confusion: Any = 0
            for size, result in data_pass(model, chunks, step, recipe.seed):
                examples, is_sum = examples + size, result.is_sum
                place = worker.replica + len(rows) * worker.replicas
                gathered.add(place, result.output or {})
                if kept:
                    kept.add(place, size, result.scored)
                rows.append({name: pair.tolist() for name, pair in (result.sums or {}).items()})
                if result.predictions:
                    labels, predicted, classes = result.predictions
                    cells = (labels * classes + predicted)[labels >= 0]
                    confusion += cells.bincount(minlength=classes**2).view(classes, classes)
            return examples, add_up(rows), confusion, is_sum

        everyones = from_all_replicas(worker, my_totals)
        counts, totals, confusions, are_sums = zip(*everyones, strict=True)
        metrics = means(totals, "val_")
        metrics |= {"val_loss": add_up(totals)["loss"][0]} if any(are_sums) else {}
        metrics |= means(kept.sums(), "val_") if kept else {}
        whole = Validation()
        if self._scorer and sum(counts):
            whole = self._over_whole_set(self._scorer, gathered)
        if self._answers and sum(counts):
            scores, details, outputs = self._answers.validate(model)
            whole = Validation(
                {**whole.metrics, **scores}, None, {**whole.details, **details}, outputs
            )
        confusion = sum(confusions)
        return replace(
            whole,
            metrics={**metrics, **whole.metrics, "val_examples": sum(counts)},
            confusion=confusion.tolist() if isinstance(confusion, torch.Tensor) else None,
        )

    def _over_whole_set(self, scorer: Scorer, mine: Gathered) -> Validation:
        """The master computes `eval.metrics` for all, so that no two cores can disagree."""
        worker, data, found = self._worker, self._data, Validation()
        with worker.patiently("scoring"):
            # Under SPMD every host has seen all of the batches.
            parts = worker.all_gather.to_master(
                mine if worker.ordinal < worker.replicas else Gathered()
            )
            if worker.is_master:
                gathered = reduce(Gathered.merge, parts)
                metrics, by_class = scorer.score(gathered)
                worst = [mistakes.described(m, data.val, data.val_ids) for m in gathered.worst]
                is_kept = self._recipe.eval.keep_outputs and not self._answers
                outputs = as_arrays(gathered, data.val_ids) if is_kept else {}
                found = Validation(metrics, None, {"by_class": by_class, "worst": worst}, outputs)
            return replace(found, metrics=worker.all_gather(found.metrics)[0])


def _scorer(job: Job, inputs: Inputs) -> Scorer | None:
    recipe, data = job.recipe, inputs.data
    section, of_answers = recipe.eval, recipe.eval.answer_metrics()
    if section.generate:  # The answers are what is kept.
        metrics = {name: m for name, m in section.metrics.items() if name not in of_answers}
        section = section.model_copy(update={"metrics": metrics, "keep_outputs": False})
    if not (section.metrics or section.keep_outputs):
        return None
    is_text = isinstance(recipe.data.name, str) and recipe.data.name == "text"
    convention = Convention.of(recipe.loss, classes_last=is_text or is_plain(inputs.cpu_model))
    has_pictures = data.read_pictures is not None and not isinstance(data.val, IterableDataset)
    return Scorer(section, convention, has_pictures and job.task != "evaluate")
