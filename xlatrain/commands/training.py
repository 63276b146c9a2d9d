"""`xlatrain train RECIPE`, or just `xlatrain RECIPE`, and `xlatrain eval RUN_DIR`."""

import shlex
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from xlatrain.commands._arguments import (
    Commands,
    add_checkpoint,
    add_overrides,
    add_recipe,
    read_recipe,
)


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
    add_checkpoint(parser, default="last")
    parser.add_argument(
        "--whole",
        action="store_true",
        help="score all of data that has no validation split, such as a folder of test images",
    )
    parser.set_defaults(run=_evaluate)


def _evaluate(arguments: Namespace) -> None:
    from xlatrain import jobs
    from xlatrain.runs import strict_json
    from xlatrain.runs.reopening import reopen

    with redirect_stdout(sys.stderr):  # So that the scores can be piped.
        model = reopen(arguments.run_dir, arguments.checkpoint, print, arguments.overrides)
        scores = jobs.evaluate(model.on_all_data() if arguments.whole else model)
    print(strict_json.dumps(scores))
