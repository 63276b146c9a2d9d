"""What a recipe leaves in doubt, where going on would be a guess at what its author meant."""

from collections.abc import Iterator

from xlatrain.recipe.schema import Recipe
from xlatrain.training.progress import RunSchedule
from xlatrain.training.step.forward import Forward
from xlatrain.training.step.update import Update


def doubts(
    recipe: Recipe, forward: Forward, update: Update, run_schedule: RunSchedule
) -> Iterator[str]:
    """Each one's cause and way out. A new run is refused for any, and a resumed one is told."""
    for key, function in (("loss", forward.objective), ("step", forward.own_step)):
        if function and function.untrained:
            yield (
                f"The {key} has parameters ({', '.join(function.untrained[:3])}) that would not be "
                "trained, as only the model's are. Move them into the model, or freeze them with "
                "requires_grad_(False)."
            )
    for optimizer in update.optimizers:
        yield from optimizer.doubts
    if run_schedule.metric_rises is None:
        yield (
            f"The name {recipe.eval.metric} does not tell which way is better. Set eval.mode to "
            "min or max."
        )
