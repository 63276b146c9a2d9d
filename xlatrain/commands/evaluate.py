"""`xlatrain eval RUN_DIR`."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout

from xlatrain.commands._arguments import Commands, add_overrides


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("eval", help="score a run's saved model")
    parser.add_argument("run_dir", metavar="RUN_DIR")
    add_overrides(parser)
    parser.add_argument(
        "--whole",
        action="store_true",
        help="score all of data that has no validation split, such as a folder of test images",
    )
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from xlatrain import jobs
    from xlatrain.recipe.schema import WHOLE
    from xlatrain.runs import strict_json
    from xlatrain.runs.reopening import reopen

    recipe, summary = reopen(arguments.run_dir, arguments.overrides)
    if arguments.whole:
        data = recipe.data.model_copy(update={"val_fraction": WHOLE})
        recipe = recipe.model_copy(update={"data": data})
    with redirect_stdout(sys.stderr):  # So that the scores can be piped.
        scores = jobs.evaluate(recipe, summary)
    print(strict_json.dumps(scores))
