"""docs/recipes.md says what the schema does."""

import json
import re
from pathlib import Path
from typing import Annotated, get_args, get_origin

from xlatrain.recipe import names
from xlatrain.recipe.loading import load_recipe
from xlatrain.recipe.rules import SCOPES
from xlatrain.recipe.schema import Section, all_keys
from xlatrain.recipe.values import Kind

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"


def kind_in(annotation, *metadata):
    if get_origin(annotation) is Annotated:
        return kind_in(*get_args(annotation))
    kinds = (kind.for_type(annotation).expected for kind in metadata if isinstance(kind, Kind))
    return next(filter(None, [*kinds, *map(kind_in, reversed(get_args(annotation)))]), "")


def rows():
    for path, field in all_keys():
        if path[0] == "optimizers" and path[1:] not in [(), ("match",), ("schedule",)]:
            continue  # They are the keys of `optimizer` and of `schedule`.
        if field.is_required():
            default = "required"
        elif isinstance(field.default, Section):
            default = ""
        else:
            default = "`" + json.dumps(field.default).strip('"') + "`"
        kind = kind_in(field.annotation, *field.metadata)
        yield f"| `{'.'.join(path)}` | {default} | {kind} | {field.description} |"


def test_the_tables_list_every_key_as_it_is():
    listed = [line for line in PAGE.read_text().splitlines() if line.count("|") == 5]
    assert sorted(line for line in listed if line.startswith("| `")) == sorted(rows())


def test_every_name_and_restricted_key_is_listed():
    page = PAGE.read_text()
    for table in names.DATA, names.LOSSES, names.OPTIMIZERS, names.SCHEDULES:
        assert ", ".join(f"`{name}`" for name in table) in page
    for scope in SCOPES:
        assert re.search(rf"`{re.escape(scope.key)}`[^|]* \| {re.escape(str(scope))} \|", page)


def test_the_example_loads(tmp_path):
    path = tmp_path / "example.yaml"
    path.write_text(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    assert load_recipe(path).optimizer.lr == 0.001
