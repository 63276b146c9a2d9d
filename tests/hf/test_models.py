"""Building Hugging Face models from a recipe."""

from pathlib import Path

import hf_cases
import pytest
import torch
import transformers
from harness import RECIPES
from hf_cases import config

from xlatrain.data.sources.text.loading import example_batch
from xlatrain.data.sources.text.textfiles import find_files, read_records
from xlatrain.errors import InputError
from xlatrain.hf.objective import OwnLoss
from xlatrain.hf.sample import write_sample
from xlatrain.models.building import build_model
from xlatrain.recipe.loading import load_recipe, make_recipe
from xlatrain.recipe.writing import to_yaml


def build(classes=None, **section):
    return build_model(make_recipe(model=section, data="digits").model, None, classes)


def test_t5_base_has_its_published_size_with_no_network_and_no_files():
    recipe = load_recipe(RECIPES / "t5_base.yaml")
    with torch.device("meta"):
        model = build_model(recipe.model, None, None)
    assert sum(weight.numel() for weight in model.parameters()) == 222_903_552
    batch = example_batch(recipe.data, recipe.model, recipe.batch_size)
    assert batch["input_ids"].shape == (16, 512)
    Path("again.yaml").write_text(to_yaml(recipe))
    again = load_recipe("again.yaml")
    assert (again.model, again.data) == (recipe.model, recipe.data)


def test_the_sample_spells_numbers_and_overwrites_nothing():
    write_sample(Path("pairs"))
    train, val = ([r.fields for r in read_records(file)] for (file,) in find_files("pairs"))
    assert not {row["text"] for row in train} & {row["text"] for row in val}
    assert all(len(row["text"].split()[1]) == len(row["target"].split()) for row in train)
    with pytest.raises(FileExistsError):
        write_sample(Path("pairs"))


def test_half_precision_weights_are_trained_in_fp32():
    half = transformers.GPT2LMHeadModel(config(hf_cases.GPT2)).bfloat16()
    half.save_pretrained("half")
    for model in build(name="hf_causal_lm", pretrained="half"), build(name=half):
        assert model.lm_head.weight.dtype == torch.float32
        assert model.lm_head.weight.equal(half.lm_head.weight.float())
        assert model.lm_head.weight is model.transformer.wte.weight
    assert half.dtype == torch.bfloat16


def test_a_config_gives_random_weights_and_args_change_it():
    saved = transformers.GPT2LMHeadModel(config(hf_cases.GPT2))
    saved.save_pretrained("start")
    for source in "start", "start/config.json":
        model = build(name="hf_causal_lm", config=source, args={"num_hidden_layers": 3})
        assert len(model.transformer.h) == 3
        assert model.lm_head.weight.shape == saved.lm_head.weight.shape
        assert not model.lm_head.weight.equal(saved.lm_head.weight)


def test_a_pretrained_body_gets_a_head_for_the_data():
    saved = transformers.BertForSequenceClassification(config(hf_cases.BERT, num_labels=2))
    saved.save_pretrained("start")
    model = build(5, name="hf_classifier", pretrained="start")
    assert model.classifier.out_features == 5
    torch.testing.assert_close(model.bert.state_dict(), saved.bert.state_dict())


@pytest.mark.parametrize(
    ("section", "problem"),
    [
        ({"pretrained": "./absent"}, "cannot load './absent'. It is not a folder"),
        ({"pretrained": "nobody/nothing"}, "the hub did not give it"),
        ({"pretrained": "."}, "no config.json"),
        ({"pretrained": "start", "args": {"n_embd": 32}}, "no weights that fit"),
        ({"pretrained": "start", "args": {"n_layer": 2}}, "no weights that fit transformer.h.1"),
        ({"pretrained": "start", "args": {"n_layers": 2}}, "Did you mean 'n_layer'"),
        ({"pretrained": "start", "num_classes": 3}, "has no effect"),
        ({"args": {"model_type": "gtp2"}}, "Did you mean 'gpt2'"),
        ({"args": hf_cases.GPT2 | {"n_layer": "two"}}, "model.args: .*n_layer"),
        ({"args": hf_cases.GPT2 | {"n_head": 3}}, "divisible"),
        ({"args": hf_cases.T5}, "t5 has no hf_causal_lm"),
        ({"args": hf_cases.BERT}, "bert has no hf_causal_lm"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused(section, problem):
    transformers.GPT2LMHeadModel(config(hf_cases.GPT2)).save_pretrained("start")
    with pytest.raises(InputError, match=problem):
        build(name="hf_causal_lm", **section)


def score(model, batch, **keys):
    return OwnLoss(make_recipe(model=model, data="digits", **keys))(model, batch)


def test_the_weight_is_the_number_of_labels_in_the_mean():
    tokens = torch.tensor([[3, 4, 5, 6], [7, 8, 0, 0]])
    batch = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    labels = torch.where(tokens > 0, tokens, -100)
    for name, sizes, given, weight, count in (
        ("hf_causal_lm", hf_cases.GPT2, {"labels": labels}, 4, 6),
        ("hf_seq2seq", hf_cases.T5, {"labels": labels}, 6, 12),
        ("hf_classifier", hf_cases.GPT2, {"label": torch.tensor([0, 1])}, 2, 6),
    ):
        scores = score(build(name=name, args=sizes), batch | given)
        assert (scores["weight"], scores["tokens"]) == (weight, count)


def test_a_loss_that_would_be_ignored_and_missing_labels_are_refused():
    model, batch = (
        build(name="hf_causal_lm", args=hf_cases.GPT2),
        {"input_ids": torch.tensor([[3]])},
    )
    with pytest.raises(InputError, match="computes its own loss"):
        score(model, batch, loss="mse")
    with pytest.raises(InputError, match="Add `labels`"):
        score(model, batch)
