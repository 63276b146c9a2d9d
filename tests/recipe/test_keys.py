"""The schema's defaults, shorthands and rules; overrides; Python objects."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest

from xlatrain.errors import InputError
from xlatrain.recipe import names
from xlatrain.recipe.loading import from_plain, load_recipe, make_recipe
from xlatrain.recipe.schema import Optimizer
from xlatrain.recipe.writing import to_plain, to_yaml

BASE = {"model": "mlp", "data": "digits"}


def make(*overrides, **keys):
    return from_plain(BASE | keys, overrides)


class Untouchable:
    def _refuse(self, *_):
        raise AssertionError("The object was copied, iterated, compared or printed.")

    __iter__ = __len__ = __bool__ = __eq__ = __copy__ = __deepcopy__ = __repr__ = _refuse


def test_defaults_give_way_to_their_rivals():
    plain = make()
    assert (plain.loss.name, plain.batch_size, plain.epochs) == ("cross_entropy", 32, 1)
    other = make(objective="m:f", global_batch_size=8, max_steps=5)
    assert (other.loss, other.batch_size, other.epochs) == (None, None, None)


@pytest.mark.parametrize(
    ("section", "written", "name"),
    [
        ("model", "ResNet50", "resnet50"),
        ("model", "ViT-B-16", "vit_b_16"),
        ("model", "RegNet_X_1.6GF", "regnet_x_1_6gf"),
        ("model", "RegNet_X_16GF", "regnet_x_16gf"),
        ("model", "My.Nets:MLP", "My.Nets:MLP"),
        ("data", "CIFAR-10", "cifar10"),
        ("data", "Fashion-MNIST", "fashion_mnist"),
        ("data", "FashionMNIST", "fashion_mnist"),
        ("loss", "CrossEntropy", "cross_entropy"),
        ("loss", "MSELoss", "mse"),
        ("optimizer", "AdamW", "adamw"),
        ("schedule", "one-cycle", "one_cycle"),
        ("schedule", "OneCycleLR", "one_cycle"),
    ],
)
def test_names_become_canonical(section, written, name):
    assert getattr(make(**{section: written}), section).name == name


def test_the_model_table_is_torchvisions():
    from torchvision import models

    assert sorted(names.TORCHVISION_MODELS) == sorted(models.list_models(module=models))


def test_shorthands(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    recipe = make(
        "model.freeze=*.bias",
        "optimizer.betas=0.5,0.6",
        "data.normalize={mean: (0.5), std: [1, 2, 3]}",
        optimizer={"swa": True, "ema": False, "lookahead": "yes"},
        early_stopping=True,
        callbacks="m:f",
        epochs=np.int64(2),
        output_dir=Path("~/run"),
        init_from="runs/a",
    )
    optimizer = recipe.optimizer
    assert (optimizer.swa.start_step, optimizer.ema, optimizer.lookahead.alpha) == (0, None, 0.5)
    assert (recipe.model.freeze, optimizer.betas) == (["*.bias"], (0.5, 0.6))
    assert (recipe.data.normalize.mean, recipe.early_stopping.patience) == ([0.5], 3)
    assert ([c.name for c in recipe.callbacks], recipe.epochs) == (["m:f"], 2)
    assert (recipe.output_dir, recipe.init_from) == (str(tmp_path / "run"), "runs/a")


@pytest.mark.parametrize("value", [True, "true", 2.5, math.nan, math.inf, 0, "1,000", 10**400, [1]])
def test_a_count_is_a_positive_whole_number(value):
    with pytest.raises(InputError, match=r"^epochs: expected a whole number from 1, not "):
        make(epochs=value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.lr=.nan", "expected a number from 0"),
        ("optimizer.lr=-1", "expected a number from 0"),
        ("optimizer.betas=[0.9]", "two numbers"),
        ("seed=None", "not null"),
        ("data.crop=4", "below 1"),
        ("data.normalize={mean:[1,2],std:[1,2,3]}", "mean has 2 values and std has 3"),
        ("data.normalize.men=1", "Did you mean 'mean'"),
        ("parallel=FDSP", "Did you mean 'fsdp'"),
        ("mesh.model=2", "needs parallel: spmd or fsdp"),
        ("parallel=FSDP mesh.model=2", "no rule in sharding uses 'model'"),
        ("parallel=spmd sharding.head=[model]", "the mesh's axes are data"),
        ("parallel=spmd sharding.head=[data,data]", "names an axis twice"),
        ("parallel=spmd reduce_dtype=bf16", "this is for replicas"),
        ("loss=mse objective=m:f", "not both"),
        ("batch_size=1 global_batch_size=1", "not both"),
        ("optimizer.swa=true optimizer.ema=true", "not both"),
        ("global_batch_size=40 cores=8 accumulate=2", r"\(8 x 2\)\. Use 32 or 48"),
        ("optimizer.momentum=0.9", "for sgd or rmsprop, and has no effect with 'adam'"),
        ("optimizer=sgd optimizer.nesterov=true", r"needs optimizer\.momentum"),
        ("optimizer=rmsprop optimizer.betas=(0.1,0.2)", "no effect"),
        ("optimizer=adafactor optimizer.eps=1e-8", "no effect"),
        ("optimizer.groups={match:[a]}", "lr or weight_decay"),
        ("loss=mse loss.label_smoothing=0.1", "no effect"),
        ("objective=m:f data.mixup=0.2", "no effect"),
        ("schedule.final_factor=0", "no effect"),
        ("schedule=cosine schedule.gamma=0.5", "no effect"),
        ("schedule=step", "step needs"),
        ("schedule=step schedule.every_steps=1 schedule.every_epochs=1", "not both"),
        ("data=m:f data.url=u", "no effect"),
        ("model.pretrained=true", "no effect"),
        ("callbacks=print", "module:attribute"),
        ("optimzer.lr=1", "Did you mean 'optimizer'"),
        ("epochs", "key=value"),
        ("output_dir=", "value is missing"),
        ("epochs=1 epochs.x=1", "single value"),
        ("callbacks=[m:f] callbacks.1=m:g", "a list of 1"),
        ("model.freeze=[a", "expected ','"),
    ],
)
def test_a_wrong_override_is_quoted(overrides, message):
    with pytest.raises(InputError, match=f"^override '.*': .*{message}"):
        make(*overrides.split())


def test_a_users_optimizer_takes_any_setting():
    settings = {"momentum": 0.5, "nesterov": True, "betas": (0.1, 0.2), "eps": 1.0}
    assert dict(make(optimizer={"name": "m:f", **settings}).optimizer).items() >= settings.items()


STEP = {"name": "step", "every_epochs": 2, "warmup_steps": 5}
SGD = {"name": "SGD", "lr": 0.1, "momentum": 0.9, "nesterov": True}
RESNET = {"name": "resnet50", "pretrained": True, "args": {"a": 1}, "num_classes": 3}


@pytest.mark.parametrize(
    ("before", "override", "after"),
    [
        ({"optimizer": "sgd"}, "optimizer.lr=1", {"optimizer": {"name": "sgd", "lr": 1}}),
        ({"optimizer": SGD}, "optimizer=Adam", {"optimizer": {"lr": 0.1}}),
        ({"optimizer": SGD}, "optimizer={}", {}),
        ({"optimizer": SGD}, "optimizer=m:f", {"optimizer": SGD | {"name": "m:f"}}),
        ({"optimizer": {"swa": True}}, "optimizer.ema=on", {"optimizer": {"ema": True}}),
        ({"optimizer": {"swa": True}}, "optimizer.ema=off", {}),
        ({"early_stopping": True}, "early_stopping.patience=3", {}),
        ({"early_stopping": {"patience": 1}}, "early_stopping=no", {"early_stopping": None}),
        ({"schedule": STEP}, "schedule=constant", {"schedule": {"warmup_steps": 5}}),
        ({"schedule": STEP}, "schedule=None", {"schedule": "constant"}),
        ({"batch_size": 4}, "global_batch_size=8", {"batch_size": None, "global_batch_size": 8}),
        ({"global_batch_size": 8}, "batch_size=4", {"batch_size": 4, "global_batch_size": None}),
        ({"loss": "mse"}, "objective=m:f", {"loss": None, "objective": "m:f"}),
        ({"objective": "m:f"}, "loss=mse", {"loss": "mse", "objective": None}),
        ({"num_epochs": 2}, "epochs=3", {"num_epochs": 3}),
        ({"model": RESNET}, "model=resnet18", {"model": RESNET | {"name": "resnet18"}}),
        ({"model": RESNET}, "model.name=cnn", {"model": {"name": "cnn", "num_classes": 3}}),
        ({"model": RESNET}, "model.args={b: 2}", {"model": RESNET | {"args": {"a": 1, "b": 2}}}),
        ({"data": {"name": "mnist", "url": "u"}}, "data=MNIST", {}),
        ({"data": {"name": "mnist", "url": "u"}}, "data=image_folder", {"data": "image_folder"}),
        ({"data": {"name": "mnist", "mixup": 1}}, "loss=nll", {"data": "mnist", "loss": "nll"}),
        ({"callbacks": ["m:f", "m:g"]}, "callbacks=m:h", {"callbacks": ["m:h"]}),
        ({"callbacks": ["m:f", "m:g"]}, "callbacks.1=m:h", {"callbacks": ["m:f", "m:h"]}),
    ],
)
def test_an_override_equals_editing_the_recipe(before, override, after):
    original = copy.deepcopy(before)
    assert make(override, **before) == make(**before | after)
    assert before == original


def test_a_loss_setting_does_not_displace_an_objective():
    with pytest.raises(InputError, match="not both"):
        make("loss.label_smoothing=0.1", objective="m:f")


def test_keywords_merge_after_overrides_and_are_not_blamed_on_the_file(tmp_path):
    path = tmp_path / "r.yaml"
    path.write_text("model: mlp\ndata: digits\noptimizer: {name: sgd, lr: 1}\nepochs: 2")
    recipe = load_recipe(path, ["epochs=3"], epochs=4, optimizer={"momentum": 0.5})
    assert (recipe.epochs, recipe.optimizer) == (4, Optimizer(name="sgd", lr=1, momentum=0.5))
    with pytest.raises(InputError, match=r"^epochs: "):
        load_recipe(path, epochs=0)


def test_python_objects_pass_through_untouched():
    thing = Untouchable()
    pair = (thing, thing)
    keys = dict.fromkeys(["loss", "optimizer", "schedule", "callbacks"], thing)
    keys |= {"model": {"name": Untouchable, "args": {"x": thing}}, "data": pair}
    for recipe in make_recipe(**keys), from_plain(BASE, **keys):
        assert recipe.data.name is pair
        assert recipe.loss.name is recipe.callbacks[0].name is recipe.model.args["x"] is thing
        plain = json.loads(json.dumps(to_plain(recipe)))
        assert plain == to_plain(recipe)
        assert plain["model"]["name"] == plain["loss"]["name"] == plain["model"]["args"]["x"]
        assert plain["model"]["name"] == f"<python: {__name__}.Untouchable>"
        assert plain["data"]["name"] == "<python: builtins.tuple>"


@pytest.mark.parametrize("data", [np.zeros((3, 2)), {"x": np.zeros(3), "y": np.ones(3)}, [1, 2]])
def test_arrays_are_the_data(data):
    assert make(data=data).data.name is data
    assert from_plain(BASE, ["data.flip=true"], data=data).data.name is data


def test_a_saved_recipe_needs_its_python_objects_again(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(to_yaml(make(model=Untouchable)))
    with pytest.raises(InputError, match=r"line 2: model\.name: this run was given Python objects"):
        load_recipe(path)
    assert load_recipe(path, model=Untouchable).model.name is Untouchable
    path.write_text(to_yaml(make(model={"name": "m:f", "args": {"x": [Untouchable()]}})))
    with pytest.raises(InputError, match="given Python objects"):
        load_recipe(path)
