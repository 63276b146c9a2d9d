"""Tokens that were added to the tokenizer get embeddings, which are trained and saved."""

import chat_cases
import hf_cases
import peft
import pytest
import torch
import transformers
from harness import records, xlatrain

from xlatrain import Trainer
from xlatrain.errors import InputError
from xlatrain.hf.merging import merged
from xlatrain.models.building import build_model
from xlatrain.models.memory import load_all
from xlatrain.recipe.schema import Model

SIZE = len(hf_cases.IDS)
TEXTS = ["w3 <a> w4 <b>", "<b> w5 w6 <a>"] * 2


def tokenizer():
    found = hf_cases.tokenizer(ends=False)
    found.add_tokens(["<a>", "<b>"])
    return found


def save_base(is_tied):
    torch.manual_seed(0)
    sizes = hf_cases.config(hf_cases.LLAMA, tie_word_embeddings=is_tied, initializer_range=0.2)
    transformers.AutoModelForCausalLM.from_config(sizes).save_pretrained("base")


def resized_base():
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    model.resize_token_embeddings(SIZE + 2, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[SIZE:] = layer.weight[:SIZE].mean(0).bfloat16()
    return model


def fit(lora, max_steps=2, **keys):
    root = hf_cases.write_jsonl("a.jsonl", text=TEXTS)
    return Trainer(
        model={"name": "hf_causal_lm", "pretrained": "base", "lora": lora},
        data={"name": "text", "root": root, "tokenizer": tokenizer(), "max_length": 5},
        optimizer={"name": "sgd", "lr": 0.5},
        global_batch_size=4,
        max_steps=max_steps,
        capture=True,
        log_every=1,
        output_dir="run",
        **keys,
    ).fit()


def train_plainly(model):
    ids = torch.tensor([[*tokenizer()(text).input_ids, hf_cases.END] for text in TEXTS])
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(2):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert [record["train_loss"] for record in records("run")] == pytest.approx(losses, abs=1e-4)
    return ids, model(ids).logits


@pytest.mark.slow
def test_a_whole_model_grows_and_is_saved_at_its_new_size():
    save_base(is_tied=True)
    result = fit(None)
    ids, logits = train_plainly(resized_base())
    for model in (result.model, transformers.AutoModelForCausalLM.from_pretrained("run")):
        torch.testing.assert_close(model(ids).logits, logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_adapter_trains_the_new_rows_and_loads_and_merges_with_them(is_tied):
    save_base(is_tied)
    if not is_tied:
        fit({"r": 2}, max_steps=1)
    result = fit({"r": 2})
    rows = {name: [SIZE, SIZE + 1] for name in ("embed_tokens", "lm_head")}
    lora = peft.LoraConfig(
        r=2, lora_alpha=4, target_modules="all-linear", trainable_token_indices=rows
    )
    base = resized_base()
    torch.manual_seed(42)
    ids, logits = train_plainly(peft.get_peft_model(base, lora))
    xlatrain("merge", "run", "--dtype", "fp32")
    whole = transformers.AutoModelForCausalLM.from_pretrained("run/merged")
    for model in (result.model, peft.AutoPeftModelForCausalLM.from_pretrained("run"), whole):
        torch.testing.assert_close(model(ids).logits, logits, atol=1e-3, rtol=0)
    assert whole.config.tie_word_embeddings == is_tied
    assert len(transformers.AutoTokenizer.from_pretrained("run/merged")) == SIZE + 2


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("hf_causal_lm", hf_cases.CAUSAL["phi"] | {"model_type": "phi"}),
        ("hf_seq2seq", hf_cases.T5),
        ("hf_seq2seq", hf_cases.BART),
        ("hf_masked_lm", hf_cases.BERT),
        ("hf_classifier", hf_cases.BERT),
    ],
    ids=lambda value: value if isinstance(value, str) else value["model_type"],
)
@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["whole", "lora"])
def test_a_larger_vocab_size_keeps_the_old_tokens_outputs_and_trains_the_new(name, sizes, lora):
    base = build_model(Model(name=name, args=sizes), None, None).eval()
    base.save_pretrained("base")
    section = Model(name=name, pretrained="base", args={"vocab_size": SIZE + 2}, lora=lora)
    model = build_model(section, None, None, deferred=bool(lora)).eval()
    load_all(model)

    def output(model, first):
        ids = torch.tensor([[first, 4, hf_cases.END]])
        return model(input_ids=ids, labels=torch.tensor([1]) if "class" in name else ids)

    torch.testing.assert_close(output(model, 3).logits[..., :SIZE], output(base, 3).logits)
    output(model, SIZE).loss.backward()
    by_token = [w for w in model.parameters() if w.shape in ((SIZE + 2, 16), (2, 16))]
    assert any(w.grad is not None and w.grad[-2].any() for w in by_token)
    if lora:
        torch.optim.SGD(model.parameters(), lr=1).step()
        expected = output(model, SIZE).logits.detach()
        model.zero_grad()
        torch.testing.assert_close(
            output(merged(model, torch.float32), SIZE).logits, expected, atol=1e-4, rtol=0
        )


def test_added_tokens_in_a_models_spare_rows_are_not_left_frozen():
    sizes = hf_cases.config(hf_cases.LLAMA, vocab_size=SIZE + 1)
    transformers.AutoModelForCausalLM.from_config(sizes).save_pretrained("base")
    hf_cases.tokenizer().save_pretrained("base")
    model = {"name": "hf_causal_lm", "pretrained": "base", "lora": {"r": 2}}
    with pytest.raises(InputError, match="would stay frozen"):
        chat_cases.load([{"text": "w3 <a>"}], model=model, tokenizer=tokenizer())
    size = chat_cases.load([{"text": "<a> <b>"}], model=model, tokenizer=tokenizer()).vocab_size
    adapted = build_model(Model(**model), None, None, vocab_size=size)
    assert adapted.active_peft_config.trainable_token_indices["lm_head"] == [SIZE, SIZE + 1]
    model["lora"]["targets"] = ["all-linear", "embed_tokens", "lm_head"]
    assert len(chat_cases.load([{"text": "w3 <a>"}], model=model, tokenizer=tokenizer()).train) == 1


def test_a_model_object_grows_in_its_copy_unless_it_has_an_adapter():
    model = chat_cases.save_model("base")
    grown = build_model(Model(name=model), None, None, vocab_size=200)
    assert (grown.lm_head.out_features, model.config.vocab_size) == (200, len(chat_cases.IDS))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    with pytest.raises(InputError, match=r"call resize_token_embeddings\(200\)"):
        build_model(Model(name=adapted), None, None, vocab_size=200)
