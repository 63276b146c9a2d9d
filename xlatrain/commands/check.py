"""`xlatrain check RECIPE`."""

from argparse import Namespace
from contextlib import closing
from typing import Any

from xlatrain.commands._arguments import Commands, add_recipe, read_recipe
from xlatrain.errors import InputError

# Rounding alone moves a deep net's gradients by about a hundredth of their length.
_LOSS_GAP, _GRADIENT_GAP, _UPDATE_GAP = 1e-3, 5e-2, 2e-2


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("check", help="compare a few steps with plain PyTorch")
    add_recipe(parser)
    parser.add_argument("--steps", type=int, default=5, help="how many steps to compare")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> int:
    from xlatrain.launching.hardware import batch_size_per_core, choose_hardware
    from xlatrain.launching.supervisor import supervise
    from xlatrain.reporting.console import Console
    from xlatrain.tpu.chips import find_chips
    from xlatrain.worker.job import Job

    if arguments.steps < 1:
        raise InputError("--steps must be at least 1.")
    recipe = read_recipe(arguments)
    chips = find_chips()
    hardware = choose_hardware(recipe, chips)
    batch_size = batch_size_per_core(recipe, hardware.cores)
    recipe = recipe.model_copy(update={"backend": hardware.backend})
    exact = {"precision": "fp32", "reduce_dtype": "fp32", "matmul_precision": "highest"}
    whole = {"cores": 1, "parallel": "replicas", "mesh": {}, "sharding": {}, "remat": []}
    plain = {"lookahead": None}
    optimizer = recipe.optimizer.model_copy(update=plain)
    whole["optimizers"] = {
        name: o.model_copy(update=plain) for name, o in recipe.optimizers.items()
    }
    recipe = recipe.model_copy(
        update={"accumulate": 1, "callbacks": [], "optimizer": optimizer, **whole, **exact}
    )
    job = Job("check", recipe, {}, batch_size, steps=arguments.steps)
    with closing(Console()) as console:
        outcome = supervise(job, choose_hardware(recipe, chips), console).outcome

    print(f"One core, batch {batch_size}, fp32, with dropout off and random draws held fixed.")
    print("step        loss  plain PyTorch  gradient gap  update gap")
    for step, row in enumerate(outcome["rows"], 1):
        mark = "" if _agrees(row) else "  <-"
        print(
            f"{step:>4}  {row['loss']:>10.6g}  {row['plain_loss']:>13.6g}  "
            f"{row['gradient_gap']:>12.1e}  {row['update_gap']:>10.1e}{mark}"
        )
    print("The step can be replayed." if outcome["replayed"] else "The step is traced each time.")
    if all(map(_agrees, outcome["rows"])):
        print("It agrees with plain PyTorch.")
        return 0
    hint = " Python inside the step runs once: try capture=false." * outcome["replayed"]
    print(f"It does NOT agree with plain PyTorch.{hint}")
    return 1


def _agrees(row: dict[str, Any]) -> bool:
    return (
        abs(row["loss"] - row["plain_loss"]) <= _LOSS_GAP * abs(row["plain_loss"]) + 1e-6
        and row["gradient_gap"] <= _GRADIENT_GAP
        and row["update_gap"] <= _UPDATE_GAP
    )
