"""`xlatrain recipes [NAME ...]`."""

import json
from argparse import Namespace
from pathlib import Path

from xlatrain.commands._arguments import Commands
from xlatrain.errors import InputError


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("recipes", help="list the recipes that come with it, or copy some")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="copy this recipe, with the code that it needs"
    )
    parser.add_argument("--to", metavar="FOLDER", help="where to; default: the working folder")
    parser.add_argument("--schema", action="store_true", help="print a JSON Schema for editors")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from xlatrain.commands._shipped import copy, describe, shipped
    from xlatrain.recipe.json_schema import json_schema

    if arguments.schema:
        if arguments.names or arguments.to:
            raise InputError("--schema describes every recipe, so it takes no NAME and no --to.")
        print(json.dumps(json_schema(), indent=2))
    elif arguments.names:
        print(*copy(arguments.names, Path(arguments.to or ".")), sep="\n")
    elif arguments.to:
        raise InputError("--to needs the names of the recipes to copy. To see them, leave it out.")
    else:
        recipes = shipped()
        width = max(map(len, recipes))
        for name, path in recipes.items():
            print(f"{name:<{width}}  {describe(path)}")
