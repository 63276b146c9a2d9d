"""Hugging Face models inside peft's wrapper and inside users' own modules."""

from functools import partial

import hf_cases
import peft
import pytest
import reference
import torch
import torch.nn.functional as F
import transformers
from harness import summary
from hf_cases import END, config, ids, sentences, write_jsonl
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from xlatrain import Trainer

STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2}
TEXTS = sentences(32, 6, seed=1)
CLASSES = [len(text) % 3 for text in TEXTS]


class OwnHead(nn.Module):
    """Gives only scores."""

    def __init__(self):
        super().__init__()
        self.body, self.head = transformers.AutoModel.from_pretrained("bert"), nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask):
        return self.head(self.body(input_ids, attention_mask).last_hidden_state[:, 0])


class WeighsItsClasses(OwnHead):
    def forward(self, input_ids, attention_mask, labels=None):
        logits = super().forward(input_ids, attention_mask)
        if labels is None:
            return {"logits": logits}
        weights = torch.arange(1.0, 4.0, device=logits.device) ** 2
        return {"loss": F.cross_entropy(logits, labels, weights), "logits": logits}


class PassesOn(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("llama")

    def forward(self, **batch):
        return self.model(**batch)


class GivesLogits(PassesOn):
    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask).logits


def adapted():
    base = transformers.AutoModelForCausalLM.from_pretrained("llama")
    return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


@pytest.fixture(autouse=True)
def _pretrained_models(_in_scratch_folder):
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config(hf_cases.BERT | STILL)).save_pretrained("bert")
    hf_cases.causal_model("llama").save_pretrained("llama")
    for folder in ("bert", "llama"):
        hf_cases.tokenizer().save_pretrained(folder)


def rows(is_classifier):
    tokens = pad_sequence([torch.tensor([*ids(text), END]) for text in TEXTS], batch_first=True)
    labels = torch.tensor(CLASSES) if is_classifier else torch.where(tokens > 0, tokens, -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def logits_of(model, tokens, mask):
    output = model(input_ids=tokens, attention_mask=mask)
    return output if isinstance(output, torch.Tensor) else output["logits"]


def plain_loss(model, batch):
    logits, labels = logits_of(model, *batch[:2]), batch[2]
    if labels.ndim == 2:
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    weights = torch.tensor([1.0, 4.0, 9.0]) if isinstance(model, WeighsItsClasses) else None
    return F.cross_entropy(logits, labels, weights)


@pytest.mark.parametrize(
    "make",
    [
        WeighsItsClasses,
        *(
            pytest.param(m, marks=pytest.mark.slow)
            for m in (adapted, OwnHead, PassesOn, GivesLogits)
        ),
    ],
)
def test_it_trains_on_text_replayed_and_predicts_for_labelled_batches(make, where):
    model = make()
    columns = rows(isinstance(model, OwnHead))
    trainer = Trainer(
        model=model,
        data={
            "name": "text",
            "root": write_jsonl("a.jsonl", text=TEXTS, label=CLASSES),
            "max_length": 8,
        },
        optimizer={"name": "sgd", "lr": 0.1},
        global_batch_size=16,
        max_steps=3,
        capture=True,
        log_every=1,
        **where,
    )
    result = trainer.fit()

    sgd = partial(torch.optim.SGD, lr=0.1)
    expected, losses = reference.train(model, [*columns.values()], 3, 16, sgd, objective=plain_loss)
    assert summary(result.run_dir)["replayed"]
    assert [record["train_loss"] for record in result.history] == pytest.approx(losses, abs=1e-4)
    reference.assert_same_weights(result.model, expected)
    outputs = trainer.predict(columns)
    logits = logits_of(expected.eval(), columns["input_ids"], columns["attention_mask"])
    found = outputs["logits"] if isinstance(outputs, dict) else outputs
    torch.testing.assert_close(found, logits, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_lora_adapts_the_model_inside_and_the_users_head_trains_whole(where):
    result = Trainer(
        model={"name": OwnHead, "lora": {"targets": ["query", "value"]}},
        data=rows(is_classifier=True),
        optimizer={"name": "sgd", "lr": 0.5},
        global_batch_size=16,
        max_steps=3,
        capture=True,
        **where,
    ).fit()

    torch.manual_seed(42)
    model = OwnHead()
    torch.manual_seed(42)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
    model.body = peft.get_peft_model(model.body, lora)
    sgd, columns = partial(torch.optim.SGD, lr=0.5), [*rows(is_classifier=True).values()]
    expected, _ = reference.train(model, columns, 3, 16, sgd, objective=plain_loss)
    reference.assert_same_weights(result.model, expected)
    body = peft.PeftModel.from_pretrained(OwnHead().body, result.run_dir)
    reference.assert_same_weights(body, expected.body)


def test_remat_turns_the_cache_off_for_an_objective_that_leaves_it_on():
    def objective(model, batch):
        return model(input_ids=batch[0], labels=batch[0]).loss

    model, data = hf_cases.causal_model("llama"), (rows(False)["input_ids"],)
    keys = {"optimizer": {"name": "sgd", "lr": 0.1}, "max_steps": 2, "batch_size": 16}
    keys |= {"remat": "model.layers.0", "backend": "torch", "cores": 1}
    result = Trainer(model=model, data=data, objective=objective, **keys).fit()

    sgd = partial(torch.optim.SGD, lr=0.1)
    expected, _ = reference.train(model, data, 2, 16, sgd, objective=objective)
    reference.assert_same_weights(result.model, expected)
