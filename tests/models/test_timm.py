"""timm's models by name, and layer-wise learning rates."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.optim import create_optimizer_v2

from xlatrain import InputError
from xlatrain.data.sources.load import load_data
from xlatrain.models.building import build_model
from xlatrain.optim.building import build_optimizer
from xlatrain.recipe.loading import make_recipe
from xlatrain.recipe.schema import Optimizer

VIT = "test_vit.r160_in1k"


def test_pretrained_weights_come_with_a_new_head_and_their_own_normalization():
    published = timm.create_model(VIT)
    save_file(published.state_dict(), "vit.safetensors")
    args = {"pretrained_cfg_overlay": {"file": "vit.safetensors"}}
    recipe = make_recipe(
        model={"name": f"timm/{VIT}", "pretrained": True, "args": args},
        data={"name": "digits", "image_size": 32},
    )
    splits = load_data(recipe.data, 0, model=recipe.model)
    model = build_model(recipe.model, splits.input_shape, splits.num_classes)

    assert model.blocks[0].attn.qkv.weight.equal(published.blocks[0].attn.qkv.weight)
    assert model(torch.zeros(2, 1, 32, 32)).shape == (2, 10)
    assert dict(splits.prepare.normalize) == {"mean": [0.5], "std": [0.5]}


@pytest.mark.parametrize("name", ["resnet18.a1_in1", "resnett18"])
def test_a_misspelled_name_gets_a_suggestion(name):
    with pytest.raises(InputError, match="Did you mean 'resnet18"):
        build_model(make_recipe(model=f"timm/{name}", data="digits").model, (3, 32, 32), 10)


def test_layer_decay_gives_a_vit_the_rates_that_timm_does():
    model = timm.create_model(VIT)
    section = Optimizer(name="adamw", lr=0.1, layer_decay=0.5, decay_biases_and_norms=False)
    groups = build_optimizer(section, dict(model.named_parameters())).param_groups
    theirs = create_optimizer_v2(model, "adamw", lr=0.1, layer_decay=0.5).param_groups

    ours = {id(weight): group["lr"] for group in groups for weight in group["params"]}
    assert ours == {id(w): g["lr"] * g["lr_scale"] for g in theirs for w in g["params"]}
    assert groups[0]["lr"] == 0.1
