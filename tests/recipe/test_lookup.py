"""Importing what a recipe names."""

import sys

import pytest

from xlatrain.errors import InputError
from xlatrain.recipe.loading import load_recipe
from xlatrain.recipe.lookup import extend_import_path, resolve
from xlatrain.recipe.writing import to_yaml

FILES = {
    "project/r.yaml": "model: own_nets.small:Net.width\ndata: own_data:size",
    "project/own_nets/small.py": "class Net:\n    width = 7",
    "project/own_broken.py": "import own_absent",
    "elsewhere/own_data.py": "size = 9",
}


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """A run's saved recipe, read from another working folder."""
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(to_yaml(load_recipe("project/r.yaml")))
    monkeypatch.chdir(tmp_path / "elsewhere")
    saved = load_recipe("../recipe.yaml")
    extend_import_path(saved)
    yield saved
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def test_the_recipes_folder_and_the_working_folder_are_searched(recipe):
    assert (resolve(recipe.model.name), resolve(recipe.data.name)) == (7, 9)
    assert resolve(recipe) is recipe


@pytest.mark.parametrize(
    ("reference", "nearest"),
    [
        ("own_net.small:Net", "own_nets"),
        ("own_nets.smal:Net", "own_nets.small"),
        ("own_nets.small:net", "Net"),
        ("own_nets.small:Net.widht", "width"),
    ],
)
def test_a_missing_name_gets_the_nearest(recipe, reference, nearest):
    with pytest.raises(InputError, match=f"Did you mean '{nearest}'"):
        resolve(reference)


def test_a_failure_inside_the_users_module_is_not_rewritten(recipe):
    with pytest.raises(ModuleNotFoundError, match="own_absent"):
        resolve("own_broken:f")
