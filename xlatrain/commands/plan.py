"""`xlatrain plan RECIPE --tpu v5e-8`."""

from argparse import Namespace
from dataclasses import asdict

from xlatrain.commands._arguments import Commands, add_recipe, read_recipe


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("plan", help="estimate memory and speed on a TPU, without one")
    add_recipe(parser)
    parser.add_argument(
        "--tpu", action="append", required=True, help="such as v5e-8; repeat it to compare several"
    )
    parser.add_argument("--max-batch", action="store_true", help="find the largest batch that fits")
    parser.add_argument("--explain", action="store_true", help="show where a step's time goes")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each TPU")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> int:
    from xlatrain.launching.hardware import batch_size_per_core
    from xlatrain.planning.plan_table import describe_plans
    from xlatrain.planning.planner import Planner
    from xlatrain.runs import strict_json
    from xlatrain.tpu.specs import parse_slice

    names = (name for listed in arguments.tpu for name in listed.split(","))
    tpus = list(dict.fromkeys(map(parse_slice, names)))
    recipe = read_recipe(arguments)
    for tpu in tpus:  # Refused now, and not after the others' compiles.
        batch_size_per_core(recipe, tpu.cores)
    planner = Planner(recipe, arguments.explain)
    plans = [planner.plan(tpu, arguments.max_batch) for tpu in tpus]
    lines = (strict_json.dumps(asdict(plan)) for plan in plans)
    print("\n".join(lines) if arguments.json else describe_plans(plans))
    return 0 if all(plan.fits for plan in plans) else 1
