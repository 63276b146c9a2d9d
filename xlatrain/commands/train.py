"""`xlatrain train RECIPE`, or just `xlatrain RECIPE`."""

import shlex
from argparse import Namespace
from pathlib import Path

from xlatrain.commands._arguments import Commands, add_recipe, read_recipe


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("train", help="train from a recipe, or resume its run")
    add_recipe(parser)
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from xlatrain import jobs

    def how_to_resume(location: str) -> str:
        kept = [word for word in arguments.overrides if not word.startswith("output_dir=")]
        command = shlex.join(["xlatrain", arguments.recipe, *kept, f"output_dir={location}"])
        return f"To resume, run: {command}"

    recipe = read_recipe(arguments)
    jobs.train(recipe, Path(arguments.recipe).stem, how_to_resume)
