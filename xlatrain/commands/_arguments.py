"""Arguments that several commands take."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from xlatrain.errors import InputError

if TYPE_CHECKING:
    from xlatrain.recipe.schema import Recipe

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file")
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as optimizer.lr=3e-4"
    )


def add_checkpoint(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--checkpoint", default=default, help="best, last or a step; default: %(default)s"
    )


def read_recipe(arguments: argparse.Namespace) -> "Recipe":
    from xlatrain.commands._shipped import shipped
    from xlatrain.recipe.loading import load_recipe

    try:
        return load_recipe(arguments.recipe, arguments.overrides)
    except InputError as error:
        name = Path(arguments.recipe).stem
        if name in shipped() and isinstance(error.__context__, FileNotFoundError):
            hint = f"To copy the one that comes with xlatrain, run: xlatrain recipes {name}"
            raise InputError(f"{error} {hint}") from None
        raise
