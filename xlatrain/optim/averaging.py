"""Weight averaging and Lookahead, around any optimizer."""

from collections.abc import Callable

import numpy as np
import torch

from xlatrain.optim.schedules import Steps, Values
from xlatrain.recipe.schema import Optimizer
from xlatrain.trees import Named

AVERAGE, SLOW = "average", "slow"


def rates(section: Optimizer) -> dict[str, Callable[[Steps], Values]]:
    """How far each kept copy of the weights moves toward the live ones, at each step.

    As numbers fed to the step, "every fifth step" needs no branch in the program.
    """
    curves: dict[str, Callable[[Steps], Values]] = {}
    if ema := section.ema:
        curves[AVERAGE] = lambda steps: np.where(steps == 0, 1.0, 1 - ema.decay)
    if swa := section.swa:

        def equal_shares(steps: Steps) -> Values:
            taken, since = np.divmod(np.maximum(steps + 1 - swa.start_step, 0), swa.every_steps)
            # Until its first sample, the average follows the weights.
            return np.where(taken == 0, 1.0, (since == 0) / np.maximum(taken, 1))

        curves[AVERAGE] = equal_shares
    if ahead := section.lookahead:
        curves[SLOW] = lambda steps: ahead.alpha * ((steps + 1) % ahead.every_steps == 0)
    return curves


def slot(kind: str, name: str) -> str:
    return f"{name}/xlatrain_{kind}"


def follow(names: list[str], weights: Named, slots: Named, rate: Named) -> None:
    """Update the average from the new weights, then apply Lookahead. Call it after each step."""
    for name in names:
        weight = weights[name]
        for kind in filter(rate.__contains__, (AVERAGE, SLOW)):
            if (key := slot(kind, name)) in slots:
                moved = slots[key] + rate[kind] * (weight - slots[key])
                slots[key] = moved.to(weight.dtype)
                if kind == SLOW:
                    weights[name] = torch.where(rate[kind] > 0, slots[key], weight)


def averaged(weights: Named, slots: Named) -> Named:
    return {name: slots.get(slot(AVERAGE, name), weight) for name, weight in weights.items()}
