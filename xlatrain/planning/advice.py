"""What to change, going by a plan's numbers, and the search for the largest batch that fits."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator

from xlatrain.planning.plans import Plan
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import Recipe
from xlatrain.reporting.wording import describe_bytes

# A TPU keeps arrays in tiles of 8 x 128, and pads what does not fill them.
_TILE_ROWS, _TILE_COLUMNS = 8, 128
# A share of the time, or of the memory, that is worth a word.
_NOTABLE = 0.15
_FEW_BYTES = 64 * 2**20
_SHORTEST_EXECUTION_SECONDS = 0.005
# Powers of two, and from 16 on the sizes halfway between: all fill a TPU's 8-row tiles.
SIZES = sorted([*(2**power for power in range(17)), *(3 * 2**power for power in range(3, 15))])


def advise(plan: Plan, recipe: Recipe) -> list[str]:
    return [*(_for_speed if plan.fits else _for_memory)(plan, recipe), *_on_optimizer(plan, recipe)]


def _for_memory(plan: Plan, recipe: Recipe) -> Iterator[str]:
    memory, limit = plan.memory, plan.memory_limit_bytes
    lora = recipe.model.lora  # Its base has no gradients.
    fixed = (1 if lora else 2) * memory["weights"] + memory["optimizer"]
    if lora and recipe.model.frozen_dtype != "nf4" and memory["weights"] > _NOTABLE * limit:
        size_now = describe_bytes(memory["weights"])
        yield f"model.frozen_dtype=nf4 would shrink the weights, which take {size_now}."
    if fixed > limit:
        can_shard = recipe.parallel != "fsdp" and plan.cores > 1
        way = "parallel=fsdp shards them" if can_shard else "Choose a larger TPU"
        yield (
            f"Weights, gradients and the optimizer take {describe_bytes(fixed)} at any batch size, "
            f"on every core. {way}; or train less of the model, with model.freeze."
        )
        return
    if plan.batch_size > 1:
        likely = min(max(likely_batch(plan), 1), plan.batch_size - 1)
        size = next(n for n in range(int(likely), 0, -1) if plan.batch_size % n == 0)
        yield (
            f"Try batch_size={size} accumulate={plan.batch_size // size * recipe.accumulate}: "
            "the same global batch, in smaller parts. --max-batch finds the largest that fits."
        )
    if recipe.precision == "fp32":
        size_now = describe_bytes(memory["activations"])
        yield f"precision=bf16 would shrink the activations, which take {size_now}."
    if not recipe.remat:
        yield "remat=true recomputes each layer's activations, in place of keeping them."
    if memory["data"] > _NOTABLE * limit:
        yield (
            f"Data takes {describe_bytes(memory['data'])}. data.on_device=false and a lower "
            "steps_per_execution keep less of it on the device."
        )


def _for_speed(plan: Plan, recipe: Recipe) -> Iterator[str]:
    if plan.step_seconds is None or plan.communication_seconds is None:
        return
    if plan.step_seconds * plan.steps_per_execution < _SHORTEST_EXECUTION_SECONDS:
        yield (
            "An execution is over so soon that the host would set the pace. Expect less than this "
            "speed, or raise the batch size or steps_per_execution."
        )
    if recipe.precision == "fp32" and plan.memory["activations"] > max(
        plan.memory["weights"], _FEW_BYTES
    ):
        yield "Try precision=bf16: it halves the activations that each step writes and reads."
    # Sequences and their features fill the tiles by themselves. Images do so by their batch.
    tile = _TILE_ROWS if plan.tokens_per_second else _TILE_COLUMNS
    for multiple in (tile, _TILE_ROWS):
        filling = math.ceil(plan.batch_size / multiple) * multiple
        if plan.batch_size < filling <= min(likely_batch(plan), plan.batch_of_all_data):
            yield (
                f"A batch of {plan.batch_size} leaves the TPU's {_TILE_ROWS} x {_TILE_COLUMNS} "
                f"tiles part empty. batch_size={filling} should fit, and do more each second."
            )
            break
    if (share := plan.communication_seconds / plan.step_seconds) > _NOTABLE:
        halving = ", and reduce_dtype=bf16 halves it" if recipe.reduce_dtype == "fp32" else ""
        how = f"A larger batch_size or accumulate makes it rarer{halving}."
        if recipe.parallel != "replicas":
            how = "A larger batch_size gives the cores more to do meanwhile."
        yield f"Communication among the cores takes {share:.0%} of a step. {how}"


def _on_optimizer(plan: Plan, recipe: Recipe) -> Iterator[str]:
    name, size = recipe.optimizer.name, plan.memory["optimizer"]
    is_heavy = size > _NOTABLE / 2 * plan.memory_limit_bytes
    if is_heavy and is_builtin(name) and name in ("adam", "adamw", "rmsprop"):
        yield f"{name} keeps {describe_bytes(size)}. optimizer=adafactor needs almost none of that."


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
