"""`xlatrain train RECIPE`, or just `xlatrain RECIPE`, and `xlatrain eval RUN_DIR`."""

import shlex
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from xlatrain.commands._arguments import Commands, add_overrides, add_recipe, read_recipe


def add_to(commands: Commands) -> None:
    _add_train(commands)
    _add_evaluate(commands)


def _add_train(commands: Commands) -> None:
    parser = commands.add_parser("train", help="train from a recipe, or resume its run")
    add_recipe(parser)
    parser.set_defaults(run=_train)


def _train(arguments: Namespace) -> None:
    from xlatrain import jobs

    def how_to_resume(location: str) -> str:
        kept = [word for word in arguments.overrides if not word.startswith("output_dir=")]
        command = shlex.join(["xlatrain", arguments.recipe, *kept, f"output_dir={location}"])
        return f"To resume, run: {command}"

    recipe = read_recipe(arguments)
    jobs.train(recipe, Path(arguments.recipe).stem, how_to_resume)


def _add_evaluate(commands: Commands) -> None:
    parser = commands.add_parser("eval", help="score a run's saved model")
    parser.add_argument("run_dir", metavar="RUN_DIR")
    add_overrides(parser)
    parser.add_argument(
        "--whole",
        action="store_true",
        help="score all of data that has no validation split, such as a folder of test images",
    )
    parser.set_defaults(run=_evaluate)


def _evaluate(arguments: Namespace) -> None:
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
