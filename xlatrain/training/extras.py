"""What each step needs besides its data. These are inputs, so that none of them is a constant."""

import torch

from xlatrain.optim.schedules import Steps
from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import Purpose, derive
from xlatrain.training.update import Update
from xlatrain.trees import Named


def step_extras(recipe: Recipe, update: Update, steps: Steps, replica: int) -> Named:
    """A row for each of `steps`, as `FusedSteps` reads them."""
    numbers, rounds = steps.tolist(), range(recipe.accumulate)
    seeds = [[round_seed(recipe, step, replica, r) for r in rounds] for step in numbers]
    return {
        "step": torch.from_numpy(steps),
        "seeds": torch.tensor(seeds),
        "shared_seed": torch.tensor([shared_seed(recipe, step) for step in numbers]),
        "scheduled": torch.from_numpy(update.scheduled(steps)).float(),
    }


def round_seed(recipe: Recipe, step: int, replica: int, round_: int) -> int:
    """For one replica's batch in one round of accumulation."""
    return derive(recipe.seed, Purpose.STEP, step, replica, round_)


def shared_seed(recipe: Recipe, step: int) -> int:
    """An optimizer that adds noise must add the same on every core."""
    return derive(recipe.seed, Purpose.STEP, step, -1)
