"""A run's step and epoch, and when it evaluates and ends."""

import math
from dataclasses import dataclass, field

from xlatrain.errors import InputError
from xlatrain.recipe.schema import Recipe
from xlatrain.training.objectives.metrics import is_higher_better

# In place of a step among `Position.scores`: a plateau schedule forgets those before it.
RESTART = 0


@dataclass
class Position:
    """How far a run has come. Checkpoints store it as it is."""

    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    epoch_is_over: bool = False
    evaluated_step: int = 0
    best_score: float | None = None
    best_step: int | None = None
    # Evaluations since the score last improved by early stopping's `min_delta`, and that score.
    stale: int = 0
    score_to_beat: float | None = None
    # Each evaluation's step and score, if a schedule follows them. None is NaN.
    scores: list[tuple[int, float | None]] = field(default_factory=list)

    def advance(self, steps: int, ends_epoch: bool) -> None:
        self.step += steps
        self.step_in_epoch += steps
        self.epoch_is_over = ends_epoch

    def forget_scores(self) -> None:
        """Compare later scores only with each other, as other code computes them."""
        self.best_score, self.score_to_beat, self.stale = None, None, 0
        self.scores.append((RESTART, None))

    def begin_epoch(self) -> None:
        if self.epoch_is_over:
            self.epoch, self.step_in_epoch, self.epoch_is_over = self.epoch + 1, 0, False


class RunSchedule:
    """Says what is due. That follows from the recipe and the position, so all cores agree."""

    def __init__(self, recipe: Recipe, examples: int | None, global_batch_size: int) -> None:
        self._recipe, self.examples = recipe, examples
        self.steps_per_epoch = None
        if examples is not None:
            self.steps_per_epoch = _steps_per_epoch(recipe, examples, global_batch_size)
        by_epochs = self.steps_per_epoch and recipe.epochs and self.steps_per_epoch * recipe.epochs
        self.total_steps = min(filter(None, (by_epochs, recipe.max_steps)), default=None)
        mode = recipe.eval.mode
        self.metric_rises = (
            is_higher_better(recipe.eval.metric) if mode == "auto" else mode == "max"
        )

    def is_finished(self, at: Position) -> bool:
        recipe = self._recipe
        return (
            (recipe.max_steps is not None and at.step >= recipe.max_steps)
            or (recipe.epochs is not None and at.epoch + at.epoch_is_over >= recipe.epochs)
            or self.has_stopped_early(at)
        )

    def steps_left(self, at: Position) -> int | None:
        return None if self._recipe.max_steps is None else self._recipe.max_steps - at.step

    def most_steps(self, at: Position) -> float:
        """How many steps may run before the run ends or is evaluated."""
        recipe = self._recipe
        return min(steps_until(n, at.step) for n in (recipe.max_steps, recipe.eval.every_steps))

    def evaluation_is_due(self, at: Position) -> bool:
        every = self._recipe.eval.every_steps
        return at.epoch_is_over if every is None else at.step % every == 0

    def has_stopped_early(self, at: Position) -> bool:
        stopping = self._recipe.early_stopping
        return stopping is not None and at.stale >= stopping.patience

    def describe_end(self, at: Position) -> str:
        """Tell a user who starts a finished run again what would make it go on."""
        if self.has_stopped_early(at):
            return (
                "The run had already stopped early, and more epochs do not extend it. To train "
                "on, choose another output_dir, and set init_from to this one."
            )
        return "The run had already ended. More epochs or max_steps extend it."


def _steps_per_epoch(recipe: Recipe, examples: int, global_batch_size: int) -> int:
    """Under GRPO an example is a prompt, and a batch counts completions."""
    rows, uses, has = examples, 1, f"{examples} examples,"
    if grpo := recipe.grpo:
        if global_batch_size % grpo.num_generations:
            raise InputError(
                f"A step has {global_batch_size} completions (batch_size x cores x accumulate), "
                f"which do not divide into groups of grpo.num_generations, {grpo.num_generations}."
            )
        rows, uses = examples * grpo.num_generations, grpo.num_iterations
        has = f"{examples} prompts, which make {rows} completions:"
    if rows < global_batch_size:
        raise too_few_examples(has, global_batch_size)
    return rows // global_batch_size * uses


def steps_until(every: int | None, step: int) -> float:
    """From `step` to the next multiple of `every`. With no `every` that never comes."""
    return every - step % every if every else math.inf


def too_few_examples(has: str, global_batch_size: int) -> InputError:
    return InputError(
        f"The training data has {has} fewer than one global batch of {global_batch_size} "
        "(batch_size x cores x accumulate). Lower the batch size, or use fewer cores."
    )
