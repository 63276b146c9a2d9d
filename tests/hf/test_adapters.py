"""Which layers get an adapter, how its base is held and known, and merging. No core is started."""

import copy
import shutil
from pathlib import Path

import hf_cases
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from xlatrain.errors import InputError
from xlatrain.hf.lora import write_adapter
from xlatrain.hf.merging import merged
from xlatrain.models.building import build_model
from xlatrain.models.files import start_from
from xlatrain.models.frozen import base_of, downcast_frozen, frozen_names
from xlatrain.recipe.loading import make_recipe
from xlatrain.recipe.schema import Model

TOKENS = torch.arange(3, 19).view(2, 8)
QUICK = ("llama", "gpt2", "qwen2_moe")


def built(lora=True, name="hf_causal_lm", deferred=False, classes=None, **keys):
    section = Model(name=name, **{"pretrained": "base", "lora": lora} | keys)
    return build_model(section, None, classes, deferred).eval()


def trained_layers(model):
    names = (n for n, w in model.named_parameters() if w.requires_grad)
    return {n.removeprefix("base_model.model.").partition(".lora_")[0] for n in names}


def users(config):
    """The base with an adapter that the user made."""
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    return build_model(Model(name=peft.get_peft_model(base, config)), None, None).eval()


def as_if_trained(model):
    torch.manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.1)
    return model


@pytest.fixture
def llama():
    hf_cases.causal_model("llama").save_pretrained("base")


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in hf_cases.CAUSAL]
)
def test_peft_loads_the_adapter_and_merging_keeps_the_outputs(kind):
    hf_cases.causal_model(kind).save_pretrained("base")
    model = as_if_trained(built(deferred=True))
    expected = model(TOKENS).logits.detach()
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    assert (base(TOKENS).logits - expected).abs().max() > 0.01

    write_adapter(model, {}, Path("adapter"), is_users=False)
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(base, "adapter")(TOKENS).logits, expected
    )
    merged(model, torch.float32).save_pretrained("merged")
    whole = transformers.AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(whole(TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_merging_parts_two_tied_layers_when_one_is_adapted(llama, target):
    model = as_if_trained(built({"targets": target}, deferred=True))
    expected = model(TOKENS).logits.detach()
    merged(model, torch.float32).save_pretrained("merged")
    whole = transformers.AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(whole(TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("whole", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@torch.no_grad()
def test_merging_parts_two_tied_layers_that_are_trained_whole(llama, whole):
    model = as_if_trained(users(peft.LoraConfig(modules_to_save=whole)))
    expected = model(TOKENS).logits
    merged(model, torch.float32).save_pretrained("merged")
    found = transformers.AutoModelForCausalLM.from_pretrained("merged")(TOKENS).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("targets", "count", "one"),
    [
        ([], 14, "model.layers.1.mlp.down_proj"),
        ("all-linear", 14, "model.layers.0.self_attn.k_proj"),
        (["q_proj", "v_proj"], 4, "model.layers.1.self_attn.v_proj"),
        ("mlp", 6, "model.layers.0.mlp.up_proj"),
        ("model.layers.1.*", 7, "model.layers.1.self_attn.o_proj"),
    ],
)
def test_targets_are_the_ends_of_names_or_patterns(llama, targets, count, one):
    layers = trained_layers(built({"targets": targets}))
    assert len(layers) == count and one in layers


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["q_proj", "v_prj"], "'v_prj' matches no module"), ("norm", "names no layer that LoRA")],
)
def test_a_target_that_names_nothing_is_refused(llama, targets, message):
    with pytest.raises(InputError, match=message):
        built({"targets": targets})


def test_an_adapter_holds_a_classifiers_new_head_and_pooler():
    transformers.BertForMaskedLM(hf_cases.config(hf_cases.BERT)).save_pretrained("base")
    model = as_if_trained(built(name="hf_classifier", classes=3))
    write_adapter(model, {}, Path("adapter"), is_users=False)
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    loaded = peft.PeftModel.from_pretrained(base, "adapter")
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


@torch.no_grad()
def test_merging_keeps_a_classifiers_trained_head_and_pooler():
    transformers.BertForMaskedLM(hf_cases.config(hf_cases.BERT)).save_pretrained("base")
    model = as_if_trained(built(name="hf_classifier", classes=3, deferred=True))
    expected = model(TOKENS).logits
    merged(model, torch.float32).save_pretrained("merged")
    whole = transformers.AutoModelForSequenceClassification.from_pretrained("merged")
    torch.testing.assert_close(whole(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_an_image_model_keeps_its_head_trainable():
    model = build_model(Model(name="resnet18", lora={"targets": "layer4.*.conv1"}), (3, 32, 32), 5)
    head = {"fc.modules_to_save.default.weight", "fc.modules_to_save.default.bias"}
    assert trained_layers(model) == {"layer4.0.conv1", "layer4.1.conv1", *head}


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learned_prompt_is_written_as_trained_and_does_not_merge(llama, kind):
    model = users(kind(task_type="CAUSAL_LM", num_virtual_tokens=2))
    trained = as_if_trained(copy.deepcopy(model))
    values = {n: w.detach() for n, w in trained.named_parameters() if w.requires_grad}
    write_adapter(model, values, Path("adapter"), is_users=True)
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    loaded = peft.PeftModel.from_pretrained(base, "adapter")
    torch.testing.assert_close(loaded(TOKENS).logits, trained(TOKENS).logits)
    with pytest.raises(InputError, match="prompt cannot merge"):
        merged(model, torch.float32)


@pytest.mark.parametrize(
    ("name", "lora"), [("resnet18", {"targets": "layer4.*.conv1"}), ("cnn", True)]
)
@torch.no_grad()
def test_an_adapter_holds_the_statistics_that_training_moved(name, lora):
    def build(**keys):
        torch.manual_seed(0)
        return build_model(Model(name=name, **keys), (3, 32, 32), 5)

    model, images = build(lora=lora), torch.randn(4, 3, 32, 32) + 1
    trained = as_if_trained(copy.deepcopy(model))
    trained.train()(images)
    write_adapter(model, trained.state_dict(), Path("adapter"), is_users=False)
    loaded = peft.PeftModel.from_pretrained(build(), "adapter")
    torch.testing.assert_close(loaded.eval()(images), trained.eval()(images))


def test_a_second_adapter_is_refused(llama):
    with pytest.raises(InputError, match="already has an adapter"):
        build_model(Model(name=built(), lora=True), None, None)


@pytest.mark.parametrize(
    ("stored", "lora", "wish", "precision", "held"),
    [
        (torch.bfloat16, True, "auto", "fp32", torch.bfloat16),
        (torch.float32, True, "auto", "fp32", torch.float32),
        (torch.float16, True, "auto", "fp32", torch.float32),
        (torch.float32, True, "auto", "bf16", torch.bfloat16),
        (torch.bfloat16, True, "fp32", "bf16", torch.float32),
        (torch.bfloat16, False, "auto", "bf16", torch.float32),
        (torch.float32, False, "bf16", "fp32", torch.bfloat16),
    ],
)
@pytest.mark.parametrize("device", ["tpu", "cpu"])
def test_how_frozen_matrices_are_held(stored, lora, wish, precision, held, device):
    if (device, wish, precision) == ("cpu", "auto", "fp32"):
        held = torch.float32
    hf_cases.causal_model("llama").to(stored).save_pretrained("base")
    keys = {"pretrained": "base", "lora": lora, "frozen_dtype": wish}
    keys |= {} if lora else {"freeze": "model.layers.0"}
    recipe = make_recipe(model={"name": "hf_causal_lm", **keys}, data="text", precision=precision)
    model = build_model(recipe.model, None, None, deferred=True)
    base = base_of(model)
    downcast_frozen(model, frozen_names(model, recipe, base), recipe, base, device)
    for name, weight in model.named_parameters():
        is_frozen_matrix = weight.ndim > 1 and not weight.requires_grad
        assert weight.dtype == (held if is_frozen_matrix else torch.float32), name


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 31), st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
def test_the_checksum_follows_every_bit_of_the_values_and_not_their_type(place, dtype):
    torch.manual_seed(place)
    layers = nn.Sequential(nn.Linear(8, 4)).to(dtype)
    model = peft.get_peft_model(layers, peft.LoraConfig(target_modules=["0"]))
    wide = as_if_trained(copy.deepcopy(model).float())
    assert base_of(wide).sha256 == base_of(model).sha256
    layer = wide.get_base_model()[0].base_layer
    layer.weight.data.view(-1).view(torch.int32)[place] += 1
    assert base_of(wide).sha256 != base_of(model).sha256


def test_an_adapter_starts_only_a_model_with_its_base_and_an_adapter():
    stored = Path(__file__).parents[1] / "stored/format-3"
    shutil.copytree(stored / "base", "base")
    checkpoint = str(stored / "run/checkpoints/step-000000004")
    lora = {"r": 2, "targets": ["q_proj", "v_proj"]}
    assert start_from(built(lora), checkpoint, print, new_head=False).name == "base"
    with pytest.raises(InputError, match=r"the model has none.*xlatrain merge"):
        start_from(built(lora=False), checkpoint, print, new_head=False)
    with pytest.raises(InputError, match=r"Give a whole model as model\.pretrained"):
        start_from(built(lora), "base", print, new_head=False)

    weights = {name: weight.clone() for name, weight in built(lora=False).state_dict().items()}
    weights["lm_head.weight"][0, 0] += 1
    save_file(weights, "base/model.safetensors")
    with pytest.raises(InputError, match="adapter for another base model"):
        start_from(built(lora), checkpoint, print, new_head=False)


def test_an_adapter_that_transformers_added_is_refused(llama):
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    model.add_adapter(peft.LoraConfig())
    with pytest.raises(InputError, match=r"add_adapter.*peft\.get_peft_model"):
        build_model(Model(name=model), None, None)
