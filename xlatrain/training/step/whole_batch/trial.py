"""Deciding by trial whether a loss adds up over batches.

Before the first step, the master runs the loss in plain PyTorch on a few real examples, and on two
parts of them. If the parts' values and gradients add up to the whole's, each core and each round of
accumulation can compute its own loss. If not, the loss is computed on the whole batch.
"""

import traceback
from contextlib import suppress

from torch.utils._pytree import tree_leaves

from xlatrain.compiled.transforms.remat import modules_to_recompute
from xlatrain.data.loading.batches import EVALUATION_EPOCH, Fetcher
from xlatrain.origins import users_line
from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import GENERATORS, keeping_generators
from xlatrain.training.build import Inputs
from xlatrain.training.objectives.metrics import Denominator
from xlatrain.training.objectives.objective import is_known_to_add_up
from xlatrain.training.objectives.reductions import UNTRIED, Reduction, RowwiseCalls
from xlatrain.training.step.batches import Batch
from xlatrain.training.step.update import Update
from xlatrain.training.step.whole_batch.examples import Examples
from xlatrain.training.step.whole_batch.host import (
    DrawsAlike,
    host_model,
    like_layers,
    with_rows_apart,
)
from xlatrain.training.step.whole_batch.plain import PlainLoss, Result
from xlatrain.training.step.whole_batch.slicing import LeakFinder, Modules, RowwiseFinder
from xlatrain.training.step.whole_batch.structure import Structure
from xlatrain.trees import tensors_in
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job

# How many examples are tried: the first number that the loss accepts, in parts too. `topk(32)`
# needs many, and `squeeze()` two. They are primes, so that no other axis is taken for the rows.
_ROWS, _FEW_ROWS = (13, 53, 211), (3, 7, 13)
# Past either, the model or an example counts as large, and the trial is kept small.
MANY_PARAMETERS, _MANY_VALUES = 30_000_000, 50_000
# Shares of the value and of the gradient. In a large net, rounding flips a few ReLUs.
_VALUE_GAP, _GRADIENT_GAP, _LARGE_GRADIENT_GAP = 3e-5, 1e-3, 2e-2
_MOST_SCORED_BYTES = 2**31
# A loss that fails with layers skipped is tried with all, up to so many parameters.
MOST_PARAMETERS_RUN = 1_000_000_000
_MOST_DEPTHS_TRIED = 4

_WHOLE = "The loss does not add up over batches, so it is computed on each step's whole batch."
_UNSLICED = (
    " No call of the model could be split by rows, so each core computes all of that batch. To "
    "share the work, have the modules return tensors with a row for each example."
)


def find_reduction(worker: Worker, job: Job, inputs: Inputs, update: Update | None) -> Reduction:
    """Try what `update` trains on, or with None what is validated. All cores call this together."""
    recipe, task, is_training = job.recipe, job.task, update is not None
    is_shared = worker.replicas * recipe.accumulate > 1
    is_needed = task == "train" and is_shared if is_training else task in ("train", "evaluate")
    is_known = not (is_training and recipe.step) and is_known_to_add_up(recipe, inputs.cpu_model)
    if not is_needed or recipe.whole_batch_loss is False or is_known:
        return UNTRIED
    with worker.long_phase("loading"):
        worker.all_gather(None)  # Cores on other threads now leave the user's globals alone.
        mine = _decide(worker, recipe, inputs, update) if worker.is_master else UNTRIED
        found = worker.all_gather(mine)[0]
    if found.kind == "whole" and is_training:
        worker.notice(_WHOLE + _UNSLICED * (not found.rowwise_calls))
    return found


def _decide(worker: Worker, recipe: Recipe, inputs: Inputs, update: Update | None) -> Reduction:
    data = inputs.data
    dataset, epoch = (data.train, 0) if update else (data.val, EVALUATION_EPOCH)
    examples = Examples(Fetcher(dataset, data.collate, recipe.seed), epoch)
    parameters = sum(weight.numel() for weight in inputs.cpu_model.parameters())
    is_deep = parameters > MANY_PARAMETERS
    runs = like_layers(inputs.cpu_model) if is_deep else []
    with GENERATORS, keeping_generators(), worker.backend.without_collectives() as collectives:
        found = _Trial(recipe, inputs, update, examples, is_deep, runs).decide()
        # Like layers may each halve their input, or each leave a term for the loss.
        if found.kind == "unknown" and runs and parameters <= MOST_PARAMETERS_RUN:
            found = _Trial(recipe, inputs, update, examples, is_deep, []).decide()
    # One that runs collectives has its own idea of the whole batch.
    return UNTRIED if collectives else found


def describe(error: Exception) -> str:
    line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    return f"{type(error).__name__}: {error}" + (f"\n  at {line}" if line else "")


class _Trial:
    """Compares a batch's loss with its parts'. Of each of `runs`, only one layer is computed."""

    def __init__(
        self,
        recipe: Recipe,
        inputs: Inputs,
        update: Update | None,
        examples: Examples,
        is_deep: bool,
        runs: list[list[str]],
    ) -> None:
        self._recipe, self._examples, self._runs = recipe, examples, runs
        self._of_step = update is not None and recipe.step is not None
        first = tensors_in(list(examples.read(1).values()))
        self.is_large = is_deep or sum(tensor.numel() for tensor in first) > _MANY_VALUES
        model, self._draws = with_rows_apart(host_model(inputs.cpu_model, runs)), DrawsAlike()
        self._loss = PlainLoss(recipe, inputs, update, model, self._draws)

    def decide(self) -> Reduction:
        found, failure = None, ""
        for rows in _FEW_ROWS if self.is_large else _ROWS:
            if len(chosen := self._examples.read(rows)) < 2:
                return UNTRIED
            try:
                found, is_final = self._decide_on(*self._examples.batch_and_parts(chosen))
                if is_final:
                    break
            except Exception as error:  # If it is a fault of the loss, the run raises it again.
                failure = failure or describe(error)
        return found or Reduction("unknown", failure=failure)

    def _decide_on(self, batch: Batch, parts: list[Batch]) -> tuple[Reduction, bool]:
        """The reduction, and whether it is final: if a part failed, more rows may show another."""
        results = self._try(parts[:1])
        whole = results[0] if results and _is_weighed(results[0]) else self._loss(batch)
        if _is_weighed(whole):
            return UNTRIED, True
        # Only two sizes show along which axis random numbers have their rows.
        results = self._try(parts) if self._draws.changes else results + self._try(parts[1:])
        structure, found = Structure(), None
        if len(results) == len(parts):
            structure = Structure.of(results[-1].graphs, whole.graphs, results[-1].rows, whole.rows)
            is_suspect = structure.is_nonlinear or structure.most_compared is not None
            if not is_suspect and self._recipe.whole_batch_loss == "auto":
                found = self._adding_up(whole, results, structure)
        found = found or Reduction(
            "whole",
            rowwise_calls=self._rowwise_calls(batch, whole),
            most_scored_examples=_most_scored(whole, structure),
        )
        return found, len(results) == len(parts)

    def _try(self, parts: list[Batch]) -> list[Result]:
        """Run the loss on each part. Gives no results if it needs more rows than one has."""
        with suppress(Exception):
            return list(map(self._loss, parts))
        return []

    def _adding_up(
        self, whole: Result, parts: list[Result], structure: Structure
    ) -> Reduction | None:
        """How the parts add up to the whole, if they do. A user's step can only be averaged."""
        by_examples = [part.rows / whole.rows for part in parts]
        if not whole.denominators:
            if not structure.selects_evenly and self._agree(whole, parts, by_examples):
                return Reduction("examples")
            is_sum = not self._of_step and self._agree(whole, parts, [1.0] * len(parts))
            return Reduction("sum") if is_sum else None
        if not all(part.denominators for part in parts):
            return None

        total, *counts = (float(result.denominators[0].last.count) for result in (whole, *parts))
        by_count, is_alone = (
            [count / (total or 1) for count in counts],
            whole.denominators[0].is_alone,
        )
        is_even = abs(by_count[0] - by_examples[0]) < 1e-6
        if not self._of_step and (is_alone or not is_even):
            fits = (is_alone and not total) or self._agree(whole, parts, by_count)
            return Reduction("denominator") if fits else None
        # Its terms have other denominators, which these examples happen to keep in proportion.
        every = [one for found in whole.denominators for one in found.by_key.values()]
        if self._stay_even(every, whole.rows) and self._agree(whole, parts, by_examples):
            return Reduction("examples", tuple({float(d.count) / whole.rows for d in every}))
        return None

    def _stay_even(self, denominators: list[Denominator], rows: int) -> bool:
        """Whether all are of cross entropies that weigh every example of the data alike."""
        kinds = {(one.ignore_index, float(one.count) == rows) for one in denominators}
        return all(i is not None and self._examples.have_even_labels(i, one) for i, one in kinds)

    def _agree(self, whole: Result, parts: list[Result], weights: list[float]) -> bool:
        """Whether the parts, so weighed, add up to the whole."""
        # A mean over nothing is NaN.
        counted = [(part, weight) for part, weight in zip(parts, weights, strict=True) if weight]
        values = [part.value * weight for part, weight in counted]
        gradient = sum(part.gradient * weight for part, weight in counted)
        gap = _LARGE_GRADIENT_GAP if self.is_large else _GRADIENT_GAP
        return _can_tell(whole) and bool(
            abs(sum(values) - whole.value) <= _VALUE_GAP * sum(map(abs, values)) + 1e-7
            and (whole.gradient - gradient).norm() <= gap * whole.gradient.norm()
        )

    def _rowwise_calls(self, batch: Batch, whole: Result) -> RowwiseCalls:
        """The outermost calls that can run in slices, and leave the loss as it is."""
        # `remat` runs these again in the backward pass, where they would not be sliced.
        recomputed = modules_to_recompute(self._loss.model, self._recipe.remat)
        inner = {id(part) for module in recomputed for part in list(module.modules())[1:]}
        modules = {name: m for name, m in self._loss.modules.items() if id(m) not in inner}
        for _ in range(_MOST_DEPTHS_TRIED):
            finder = RowwiseFinder(modules, whole.rows)
            self._loss(batch, finder.active())
            leaks = LeakFinder(modules, finder.found)
            with suppress(Exception):
                sliced = self._loss(batch, leaks.active())
                is_same = not _can_tell(whole) or self._agree(whole, [sliced], [1.0])
                if is_same and not leaks.leaking:
                    return self._in_skipped_layers(finder.found, modules)
            # The parts of a module that leaves a tensor behind may leave none.
            failed = leaks.leaking or {name for name, _ in finder.found}
            modules = {name: module for name, module in modules.items() if name not in failed}
        return {}

    def _in_skipped_layers(self, calls: RowwiseCalls, modules: Modules) -> RowwiseCalls:
        """Add to `calls` that each skipped layer is called as the first of its run is."""
        for first, *others in ([f"0.{layer}" for layer in run] for run in self._runs):
            calls = calls | {
                (alike, arguments): has_rows
                for (name, arguments), has_rows in calls.items()
                for other in others
                if f"{name}.".startswith(f"{first}.")
                if (alike := other + name.removeprefix(first)) in modules
            }
        return calls


def _is_weighed(result: Result) -> bool:
    """Whether the user has said, with `weight`, what the loss is a mean over."""
    return result.scores.normalizer is not None


def _can_tell(result: Result) -> bool:
    """Whether a result is finite and not all zero, so that comparing with it shows something."""
    is_finite = result.value.isfinite() and result.gradient.isfinite().all()
    return bool(is_finite and (result.value != 0 or result.gradient.any()))


def _most_scored(whole: Result, structure: Structure) -> int:
    """Of how many examples the host can compute a `loss`; 0 if their outputs do not join."""
    leaves = [leaf for leaf in tree_leaves(whole.scores.scored) if leaf is not None]
    if not leaves or not all(
        getattr(leaf, "ndim", 0) and len(leaf) % whole.rows == 0 for leaf in leaves
    ):
        return 0
    most = _MOST_SCORED_BYTES * whole.rows // sum(leaf.nbytes for leaf in leaves)
    return min(most, structure.most_compared or most)
