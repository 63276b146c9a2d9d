"""Merging the cores' states into one model, and scoring it on the validation data."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset

from xlatrain.backends.protocols import Program
from xlatrain.compiled.function import StateFunction
from xlatrain.compiled.state import PackedState, TrainState
from xlatrain.hf.wrappers import is_plain
from xlatrain.optim.averaging import averaged
from xlatrain.training.build import Setup
from xlatrain.training.evaluation.passes import DataPass, Stopped
from xlatrain.training.evaluation.scoring import mistakes
from xlatrain.training.evaluation.scoring.rows import Convention
from xlatrain.training.evaluation.scoring.scorer import Gathered, Scorer, as_arrays
from xlatrain.training.objectives.metrics import HostSums, add_up, means
from xlatrain.training.objectives.reductions import Reduction
from xlatrain.training.step.whole_batch.forward import WholeBatchForward
from xlatrain.training.step.whole_batch.trial import find_reduction
from xlatrain.training.step.whole_batch.validation import WholeSetLoss
from xlatrain.trees import Named, map_tensors

T = TypeVar("T")

# Before the end of a run, BatchNorm's statistics are refreshed on this many batches a core.
# At the end it is an epoch, or as many batches as the run had steps: a stream may never end.
_REFRESH_BATCHES = 32
# A normalization layer's. Any other buffer, such as a queue, may mean nothing once averaged.
_STATISTICS = ("running_mean", "running_var")


class Evaluator:
    """Makes the model that is validated and saved, and scores it."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._worker, self._packing = setup, setup.worker, setup.packing
        self.averages_weights = bool(setup.update and setup.update.averages_weights)
        self._initial_buffers = setup.initial_state.buffers
        self._pick_average: Program | None = None
        # Of the last evaluation: rows are the true classes, and columns the predicted ones.
        self.confusion: list[list[int]] | None = None
        # Also of the last, and on the master alone: `by_class`, `worst` and `answers` for the
        # report, and with `eval.keep_outputs` the arrays.
        self.details: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}
        self._scorer = _scorer(setup)
        forward, data = setup.forward, setup.data
        self.validation = self._refresh = None
        if forward.objective is None:
            if data.val is not None:
                self._worker.notice("Nothing is validated. Beside `step`, set loss or objective.")
            return
        if data.val is not None:
            self._reduction = find_reduction(setup, is_training=False)
            self.validation = _validation(setup, self._reduction, self._scorer)
        if self.averages_weights and forward.norms:
            feed = setup.feed(data.train)
            self._refresh = DataPass(setup, "Refreshing BatchNorm", forward.statistics, feed)

    def changed_buffers(self, state: PackedState) -> list[Named]:
        """For each core, the buffers that training has moved."""
        mine = self._packing.download(state.only("buffers")).buffers
        moved = {n: b.clone() for n, b in mine.items() if not b.equal(self._initial_buffers[n])}
        return self._worker.from_replicas(moved)

    def merge_buffers(self, by_core: list[Named]) -> Named:
        """Average the cores' running statistics, and take every other buffer from core 0."""
        buffers = self._initial_buffers | by_core[0]
        for name in {name for changed in by_core for name in changed}:
            if name.rpartition(".")[2] in _STATISTICS:
                copies = torch.stack([c.get(name, self._initial_buffers[name]) for c in by_core])
                buffers[name] = copies.double().mean(0).to(copies.dtype)
        return buffers

    def model(self, state: PackedState, step: int, final: bool) -> PackedState:
        """The weights, or their average if an optimizer keeps one, with the merged buffers."""
        weights, buffers = self._weights(state), self.merge_buffers(self.changed_buffers(state))

        def with_buffers() -> PackedState:
            uploaded = self._packing.upload(TrainState({}, buffers, {}, {}))
            return uploaded._replace(weights=weights, frozen=state.frozen)

        if self._refresh is not None:
            buffers |= self._fresh_statistics(self._refresh, with_buffers(), step, final)
        return with_buffers()

    def score(self, model: PackedState, step: int) -> dict[str, float]:
        """The `val_` metrics over the whole validation set; none if there is no such set."""
        if (validation := self.validation) is None:
            return {}

        worker, gathered = self._worker, Gathered()
        kept = WholeSetLoss.of(self._setup, self._reduction)

        def my_totals() -> tuple[int, HostSums, Any, bool]:
            chunks = validation.feed.in_order(self._setup.recipe.eval.max_examples)
            examples, is_sum = 0, False
            rows: list[HostSums] = []
            confusion: Any = 0
            for size, result in validation(model, chunks, step):
                examples, is_sum = examples + size, result.is_sum
                gathered.add(
                    place := worker.replica + len(rows) * worker.replicas, result.output or {}
                )
                if kept:
                    kept.add(place, size, result.scored)
                rows.append({name: pair.tolist() for name, pair in (result.sums or {}).items()})
                if result.predictions:
                    labels, predicted, classes = result.predictions
                    cells = (labels * classes + predicted)[labels >= 0]
                    confusion += cells.bincount(minlength=classes**2).view(classes, classes)
            return examples, add_up(rows), confusion, is_sum

        counts, totals, confusions, are_sums = zip(*self._from_all_cores(my_totals), strict=True)
        confusion = sum(confusions)
        self.confusion = confusion.tolist() if isinstance(confusion, torch.Tensor) else None
        summed = {"val_loss": add_up(totals)["loss"][0]} if any(are_sums) else {}
        summed |= means(kept.sums(), "val_") if kept else {}
        whole = self._over_whole_set(self._scorer, gathered) if self._scorer and sum(counts) else {}
        return means(totals, "val_") | summed | whole | {"val_examples": sum(counts)}

    def _over_whole_set(self, scorer: Scorer, mine: Gathered) -> dict[str, float]:
        """The master computes `eval.metrics` for all, so that no two cores can disagree."""
        worker, data, metrics = self._worker, self._setup.data, None
        with worker.patiently("scoring"):
            # Under SPMD every host has seen all of the batches.
            parts = worker.all_gather.to_master(
                mine if worker.ordinal < worker.replicas else Gathered()
            )
            if worker.is_master:
                gathered = reduce(Gathered.merge, parts)
                metrics, by_class = scorer.score(gathered)
                worst = [mistakes.described(m, data.val, data.val_ids) for m in gathered.worst]
                self.details = self.details | {"by_class": by_class, "worst": worst}
                if self._setup.recipe.eval.keep_outputs:
                    self.outputs = as_arrays(gathered, data.val_ids)
            return worker.all_gather(metrics)[0] or {}

    def _weights(self, state: PackedState) -> list[torch.Tensor]:
        if not self.averages_weights:
            return state.weights

        def pick(state: PackedState) -> PackedState:
            named = self._packing.unpack(state)
            weights = averaged(named.weights, named.optimizer)
            return self._packing.pack(TrainState(weights, {}, {}, {}))

        state = state.changing()
        if self._pick_average is None:
            with self._worker.long_phase("compiling"):
                self._pick_average = self._worker.backend.compile(pick, state)
        return self._pick_average(state).weights

    def _fresh_statistics(
        self, refresh: DataPass, model: PackedState, step: int, final: bool
    ) -> Named:
        """Measure BatchNorm's statistics anew: the live weights' are wrong for their average."""

        def my_totals() -> tuple[int, Named]:
            count = 0
            totals: Named = {}
            chunks = refresh.feed.epoch(0, 0, max(step * final, _REFRESH_BATCHES))
            for _, result in refresh(model, chunks, step):
                count += 1
                found = map_tensors(torch.Tensor.double, result.output)
                totals = {name: t + totals.get(name, 0) for name, t in found.items()}
            return count, totals

        counts, totals = zip(*self._from_all_cores(my_totals), strict=True)
        return {
            name: torch.stack([t[name] for t in totals]).sum(0).div(sum(counts)).to(like.dtype)
            for name, like in self._initial_buffers.items()
            if name in totals[0]
        }

    def _from_all_cores(self, work: Callable[[], T]) -> list[T]:
        """Do `work` and give every core's result. If any core was stopped, all are."""
        try:
            mine: T | None = work()
        except Stopped:
            mine = None
        with self._worker.waiting_for_hosts():
            results = self._worker.from_replicas(mine)
        if any(result is None for result in results):
            raise Stopped
        return results  # type: ignore[return-value]


def _validation(setup: Setup, reduction: Reduction, scorer: Scorer | None) -> DataPass:
    """An objective that does not add up over batches is scored on batches as large as a step's."""
    forward, batches = setup.forward, 1
    scores: StateFunction = forward.scores
    if reduction.kind == "whole" and not reduction.most_scored_examples:
        scores, batches = WholeBatchForward.alone(setup, reduction).scores, forward.batches_in_step
    observing = partial(scores, reduction=reduction, observe=scorer.observe if scorer else None)
    return DataPass(setup, "Evaluation", observing, setup.feed(setup.data.val, batches=batches))


def _scorer(setup: Setup) -> Scorer | None:
    recipe, data = setup.recipe, setup.data
    if not (recipe.eval.metrics or recipe.eval.keep_outputs):
        return None
    is_text = isinstance(recipe.data.name, str) and recipe.data.name == "text"
    convention = Convention.of(recipe.loss, classes_last=is_text or is_plain(setup.cpu_model))
    has_pictures = data.read_pictures is not None and not isinstance(data.val, IterableDataset)
    return Scorer(recipe.eval, convention, has_pictures and setup.job.task != "evaluate")
