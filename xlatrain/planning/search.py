"""Finding the largest batch that fits, in few compiles."""

from bisect import bisect_right
from collections.abc import Callable

from xlatrain.planning.plans import Plan

# Powers of two, and from 16 on the sizes halfway between: all fill a TPU's 8-row tiles.
SIZES = sorted([*(2**power for power in range(17)), *(3 * 2**power for power in range(3, 15))])


def largest_batch(plan_for: Callable[[int], Plan], first: Plan) -> Plan:
    """The plan for the largest of `SIZES` that fits; else that for one example."""
    untried = [size for size in SIZES if size <= first.batch_of_all_data]
    plan, best = first, None
    while True:
        if plan.fits:
            best, untried = plan, [size for size in untried if size > plan.batch_size]
        else:
            untried = [size for size in untried if size < plan.batch_size]
        if not untried:
            return best or plan
        plan = plan_for(untried[max(bisect_right(untried, likely_batch(plan)) - 1, 0)])


def likely_batch(plan: Plan) -> float:
    """The batch that would just fill the memory, if activations grew in step with it."""
    spare = plan.memory_limit_bytes - plan.memory_bytes
    return plan.batch_size * (1 + spare / max(plan.memory["activations"], 1))
