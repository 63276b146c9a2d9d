"""An editor that has the JSON Schema judges a recipe as xlatrain does."""

import json
from pathlib import Path

import pytest
import yaml
from harness import RECIPES, xlatrain
from jsonschema import Draft202012Validator

from xlatrain import InputError, Trainer
from xlatrain.recipe.loading import load_recipe
from xlatrain.recipe.writing import to_yaml

BASE = {"model": "mlp", "data": "digits"}


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(xlatrain("recipes", "--schema"))
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def recipe_file(line):
    Path("recipe.yaml").write_text(yaml.safe_dump(BASE | yaml.safe_load(line)))
    return Path("recipe.yaml")


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_are_valid_also_with_every_default_filled_in(editor, path):
    editor.validate(yaml.safe_load(path.read_text()))
    editor.validate(yaml.safe_load(to_yaml(load_recipe(path))))


@pytest.mark.parametrize(
    "line",
    [
        "model: ResNet50",
        "model: {name: mlp, freeze: '*.bias', args: null}",
        "data: {name: digits, normalize: {mean: 0.5, std: [0.2]}, flip: 'yes'}",
        "optimizer: {lr: 1e-3, ema: true, clip_norm: 'off', betas: '0.9, 0.99'}",
        "optimizer: {groups: {match: head, lr: 0}}",
        "loss: {label_smoothing: 1}",
        "callbacks: mine:stop",
        "early_stopping: {patience: 2}",
        "max_steps: '10_000'",
        "num_epochs: 3",
        "timeout: false",
        "eval: null",
        "cores: auto",
        "{parallel: spmd, mesh: {model: 2}, sharding: {'*.weight': [model, null], '*': model}}",
    ],
)
def test_short_forms_are_accepted_by_both(editor, line):
    Trainer.from_recipe(path := recipe_file(line))
    editor.validate(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize(
    "line",
    [
        "epoch: 3",
        "model: {name: mlp, classes: 3}",
        "model: {num_classes: 3}",
        "model: 5",
        "data: null",
        "optimizer: {groups: [{match: head, rate: 1}]}",
        "optimizer: {lr: -0.1}",
        "optimizer: {betas: [0.9]}",
        "data: {name: digits, crop: 1}",
        "epochs: 0",
        "epochs: 2.5",
        "batch_size: many",
        "precision: fp16",
        "seed: null",
        "{parallel: spmd, mesh: {model: 0}}",
    ],
)
def test_mistakes_are_refused_by_both(editor, line):
    with pytest.raises(InputError):
        Trainer.from_recipe(path := recipe_file(line))
    assert not editor.is_valid(yaml.safe_load(path.read_text()))
