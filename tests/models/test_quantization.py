"""The formats int8 and nf4, and the layers that hold them, in plain PyTorch."""

import copy

import hf_cases
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from rounding import round_layers, rounded
from torch import nn

from xlatrain.errors import InputError
from xlatrain.models import quantization
from xlatrain.models.building import build_model
from xlatrain.models.frozen import base_of, quantize_frozen
from xlatrain.models.quantization import dequantize, quantize
from xlatrain.models.quantized_layers import count_parameters, quantized_layers
from xlatrain.recipe.loading import make_recipe
from xlatrain.recipe.schema import Model
from xlatrain.sharding.deferred import Deferred, as_stored

FORMATS = ["int8", "nf4"]


def quantized(model, dtype):
    recipe = make_recipe(model={"name": "mlp", "frozen_dtype": dtype}, data="digits")
    quantize_frozen(model, recipe, base_of(model))
    return model


@pytest.mark.parametrize("dtype", FORMATS)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(1, 200), st.integers(-20, 20))
def test_each_value_goes_to_its_nearest_level(dtype, rows, columns, exponent):
    torch.manual_seed(columns)
    matrix = torch.randn(rows, columns) * 10.0**exponent
    matrix[0, :64] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quantization, "_ELEMENTS_AT_ONCE", 300)
        found = dequantize(*quantize(matrix, dtype), columns)
    torch.testing.assert_close(found, rounded(matrix, dtype), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 8.25), ("nf4", 4.5)])
def test_its_size_and_that_a_value_that_is_not_finite_is_not_hidden(dtype, bits):
    matrix = torch.ones(3, 128)
    matrix[0, 5], matrix[1, 5] = torch.nan, torch.inf
    codes, scales = quantize(matrix, dtype)
    assert 8 * (codes.nbytes + scales.nbytes) / matrix.numel() == bits
    assert dequantize(codes, scales, 128)[:, 5].isfinite().tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("qwen2", "nf4", {"bias": "all"}),
        ("gpt2", "int8", {"fan_in_fan_out": True}),
        ("gpt2", "nf4", {"fan_in_fan_out": True, "use_dora": True}),
        ("falcon", "nf4", {}),
    ],
)
def test_a_model_and_its_second_derivatives_are_those_of_the_rounded_weights(kind, dtype, options):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    model = hf_cases.causal_model(kind).eval()
    model.config._attn_implementation = "eager"
    theirs = peft.get_peft_model(model, config)
    ours = quantized(copy.deepcopy(theirs), dtype)
    for name, layer in theirs.named_modules():
        if name.endswith("base_layer"):
            holder = nn.Module()
            holder.base_model = layer
            round_layers(holder, dtype)

    def results(model):
        tokens, trained = torch.arange(3, 15)[None], [*model.parameters()]
        trained = [weight for weight in trained if weight.requires_grad]
        loss = model(input_ids=tokens, labels=tokens).loss
        first = torch.autograd.grad(loss, trained, create_graph=True)
        return loss, first, torch.autograd.grad(sum(g.square().sum() for g in first), trained)

    torch.testing.assert_close(results(ours), results(theirs), atol=1e-3, rtol=1e-3)
    assert count_parameters(ours) == theirs.num_parameters()


def test_only_plain_frozen_layers_of_the_base_are_quantized():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    names = ("adapted", "plain", "tied", "also_tied", "trained")
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in names} | {"own": Doubling(4, 4)})
    model["attention"], model.also_tied.weight = nn.MultiheadAttention(4, 1), model.tied.weight
    config = peft.LoraConfig(target_modules=["adapted"], modules_to_save=["trained"])
    adapted = peft.get_peft_model(model, config)
    model.adapted.lora_A.requires_grad_(False)
    found = set(quantized_layers(quantized(adapted, "int8"))) - {model.trained.original_module}
    assert found == {model.adapted.base_layer, model.plain}


def test_a_model_may_cast_its_input_to_the_type_of_its_first_parameter():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 2))
    model, x = peft.get_peft_model(layers, peft.LoraConfig(target_modules=["1"])), torch.randn(3, 8)
    expected = model(x)
    quantized(model, "int8")
    torch.testing.assert_close(model(x.to(next(model.parameters()))), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("held", [torch.bfloat16, torch.float16])
def test_a_users_model_in_16_bits_is_quantized_with_no_copy_in_fp32(held):
    given = hf_cases.causal_model("qwen2").to(held).eval()
    section = Model(name=given, lora=True, frozen_dtype="nf4")
    model = build_model(section, None, None, deferred=True)
    base = [weight for weight in model.parameters() if weight.ndim > 1 and not weight.requires_grad]
    assert {(type(weight), as_stored(weight).dtype) for weight in base} == {(Deferred, held)}
    assert given.dtype == held
    tokens, expected = torch.arange(3, 15)[None], round_layers(given.float(), "nf4")
    torch.testing.assert_close(quantized(model, "nf4")(tokens).logits, expected(tokens).logits)


def test_a_checkpoint_of_bitsandbytes_is_refused_with_the_way_out():
    config = hf_cases.causal_model("qwen2").config
    config.quantization_config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    config.save_pretrained("base")
    with pytest.raises(InputError, match=r"'base' is quantized by bitsandbytes.*frozen_dtype"):
        build_model(Model(name="hf_causal_lm", pretrained="base", lora=True), None, None)


def test_it_is_refused_where_it_cannot_apply():
    with pytest.raises(InputError, match=r"nf4 is for the base of an adapter.*Set model\.lora"):
        quantized(nn.Linear(4, 4).requires_grad_(False), "nf4")
    model = nn.Sequential(nn.Conv2d(1, 1, 1))
    with pytest.raises(InputError, match="int8 finds no frozen linear layer"):
        quantized(peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"])), "int8")
