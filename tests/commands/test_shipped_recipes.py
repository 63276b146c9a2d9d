"""The shipped image recipes, from the command line."""

import json
from pathlib import Path

import pytest
from datafiles import serve, write_cifar, write_image_folder
from harness import RECIPES, summary, weights, xlatrain
from safetensors import safe_open
from torchvision.models import squeezenet1_1

from xlatrain.recipe.loading import load_recipe

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_recipe_is_valid(path):
    recipe = load_recipe(path, ["cores=8"])
    assert recipe.epochs or recipe.max_steps


@pytest.mark.cold
def test_the_demo_learns_digits_on_8_cores():
    printed = xlatrain(RECIPES / "digits.yaml", "cores=8", "epochs=3", "output_dir=run")

    found = summary("run")
    assert (found["status"], found["cores"], found["device"]) == ("finished", 8, "cpu")
    assert found["metrics"]["val_accuracy"] > 0.95
    assert printed.count("step 66/66") == 1


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_reaches_90_percent():
    keys = f"data.root={FASHION_MNIST}", "cores=8", "output_dir=run"
    xlatrain(RECIPES / "fashion_mnist.yaml", *keys)
    assert summary("run")["metrics"]["val_accuracy"] >= 0.9


def test_cifar_is_downloaded_once_for_8_cores_and_read_in_its_own_format(tmp_path):
    write_cifar(tmp_path / "mirror", train=200, val=30)
    keys = "model=mlp", "data.image_size=40", "batch_size=2", "epochs=3", "cores=8"
    with serve(tmp_path / "mirror") as server:
        url = f"data.url={server.url}"
        xlatrain(RECIPES / "cifar_resnet.yaml", *keys, url, "output_dir=run")

    assert server.requests == {"cifar-10-python.tar.gz": 1}
    assert summary("run")["metrics"]["val_examples"] == 30
    assert summary("run")["metrics"]["val_accuracy"] > 0.8


@pytest.mark.slow
def test_a_torchvision_model_trains_on_an_image_folder_through_workers():
    write_image_folder("data/images", train=16, val=4)
    keys = "data.image_size=32", "batch_size=4", "max_steps=2", "num_workers=1", "capture=true"
    xlatrain(RECIPES / "image_folder.yaml", "model=squeezenet1_1", *keys, "output_dir=run")

    squeezenet1_1(num_classes=3).load_state_dict(weights("run"), strict=True)
    with safe_open("run/model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["classes"]) == ["cat", "dog", "fox"]
