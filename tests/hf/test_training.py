"""Hugging Face models, replayed on each back end, against plain PyTorch on whole global batches."""

from functools import partial
from types import SimpleNamespace

import hf_cases
import pytest
import reference
import torch
import transformers
from harness import RECIPES, records, summary, xlatrain
from hf_cases import END, PAD, config, ids, sentences, write_jsonl
from torch.nn.utils.rnn import pad_sequence

from xlatrain import Trainer

REPLAYED = {"capture": True, "log_every": 1}


def batch_of(inputs, labels):
    """Padded no further than its longest row, which is not how any core saw it."""

    def padded(rows, filler):
        return pad_sequence([torch.tensor(row) for row in rows], True, filler)

    mask = padded([[1] * len(row) for row in inputs], 0)
    return {
        "input_ids": padded(inputs, PAD),
        "attention_mask": mask,
        "labels": padded(labels, -100),
    }


def train_plainly(model, inputs, labels, steps, batch_size, optimizer):
    def loss(model, batch):
        rows = batch[0].tolist()
        return model(**batch_of([inputs[i] for i in rows], [labels[i] for i in rows])).loss

    columns = (torch.arange(len(inputs)),)
    return reference.train(model, columns, steps, batch_size, optimizer, objective=loss)


def train_losses(history):
    return [record["train_loss"] for record in history]


@pytest.fixture(scope="module")
def t5(where, tmp_path_factory):
    """A pretrained model in a folder, fine-tuned by the shipped recipe with two buckets."""
    folder = tmp_path_factory.mktemp("t5")
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(config(hf_cases.T5, decoder_start_token_id=0))
    model.save_pretrained(folder / "start")
    hf_cases.tokenizer().save_pretrained(folder / "start")
    texts, targets = sentences(67, 7, seed=1), sentences(67, 5, seed=2)
    texts[5] = texts[60] = "w4 w5 w6 " * 4  # Only one core's example needs the long bucket.
    write_jsonl(folder / "train.jsonl", text=texts[:48], target=targets[:48])
    write_jsonl(folder / "val.jsonl", text=texts[48:], target=targets[48:])
    settings = (
        REPLAYED
        | where
        | {
            "model.pretrained": folder / "start",
            "data.root": folder,
            "data.max_length": [8, 16],
            "data.max_target_length": 6,
            "data.group_by_length": False,
            "schedule": "null",
            "eval": "null",
            "global_batch_size": 16,
            "epochs": 2,
            "output_dir": folder / "run",
        }
    )
    printed = xlatrain(RECIPES / "t5_small.yaml", *(f"{k}={v}" for k, v in settings.items()))

    inputs, labels = ([[*ids(text), END] for text in column] for column in (texts, targets))
    adafactor = partial(torch.optim.Adafactor, lr=1e-2)
    trained, losses = train_plainly(model, inputs[:48], labels[:48], 6, 16, adafactor)
    return SimpleNamespace(
        run=folder / "run",
        printed=printed,
        trained=trained.eval(),
        losses=losses,
        lengths=torch.tensor([len(a) + len(b) for a, b in zip(inputs, labels, strict=True)][:48]),
        val=batch_of(inputs[48:], labels[48:]),
    )


@pytest.mark.xdist_group("t5")
class TestT5:
    def test_each_step_matches_plain_pytorch(self, t5):
        assert summary(t5.run)["replayed"]
        assert train_losses(records(t5.run)) == pytest.approx(t5.losses, abs=1e-4)

    def test_from_pretrained_loads_the_same_model_with_its_weights_tied(self, t5):
        loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5.run)
        reference.assert_same_weights(loaded, t5.trained)
        assert loaded.lm_head.weight is loaded.shared.weight
        ours, theirs = (model(**t5.val).logits for model in (loaded, t5.trained))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
        prompt = t5.val["input_ids"][:1]
        ours, theirs = (model.generate(prompt, max_new_tokens=4) for model in (loaded, t5.trained))
        assert ours.tolist() == theirs.tolist()

    def test_the_tokenizer_is_saved_beside_it(self, t5):
        assert transformers.AutoTokenizer.from_pretrained(t5.run).encode("w7 w3") == [7, 3, END]

    def test_validation_counts_each_token_once(self, t5):
        output, labels = t5.trained(**t5.val), t5.val["labels"]
        right = (output.logits.argmax(-1) == labels)[labels != -100]
        metrics = summary(t5.run)["metrics"]
        assert metrics["val_examples"] == 19
        assert metrics["val_loss"] == pytest.approx(output.loss.item(), abs=1e-4)
        assert metrics["val_accuracy"] == pytest.approx(right.float().mean().item())

    def test_speed_counts_tokens_that_are_not_padding(self, t5):
        for record, rows in zip(records(t5.run), reference.global_batches(48, 16), strict=False):
            per_example = record["tokens_per_second"] / record["examples_per_second"]
            assert per_example == pytest.approx(t5.lengths[rows].float().mean().item())
        assert "tokens/s" in t5.printed


@pytest.mark.slow
def test_a_gpt2_object_learns_only_its_answers_with_accumulation(where):
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config(hf_cases.GPT2)).save_pretrained("start")
    model = transformers.AutoModelForCausalLM.from_pretrained("start")
    prompts, answers = sentences(32, 5, seed=1), sentences(32, 6, seed=2)
    data = {"name": "text", "root": write_jsonl("chat.jsonl", q=prompts, a=answers)}
    data |= {"fields": ["q", "a"], "max_length": 12, "tokenizer": hf_cases.tokenizer(ends=False)}
    result = Trainer(
        model=model,
        data=data,
        optimizer={"name": "sgd", "lr": 0.5},
        global_batch_size=16,
        accumulate=2,
        epochs=2,
        **REPLAYED | where,
    ).fit()

    pairs = [(ids(q), [*ids(a), END]) for q, a in zip(prompts, answers, strict=True)]
    inputs, labels = [q + a for q, a in pairs], [[-100] * len(q) + a for q, a in pairs]
    trained, losses = train_plainly(model, inputs, labels, 4, 16, partial(torch.optim.SGD, lr=0.5))
    assert summary(result.run_dir)["replayed"]
    assert train_losses(result.history) == pytest.approx(losses, abs=1e-4)
    reference.assert_same_weights(result.model, trained)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(result.run_dir)
    batch = batch_of(inputs, labels)
    assert loaded(**batch).logits.equal(result.model(**batch).logits)


@pytest.mark.slow
def test_a_classifier_from_a_config_learns_in_bf16_and_names_its_classes(where):
    texts = sentences(160, 5, seed=1)
    labels = ["spam", "ham"] * 80
    texts = [f"{'w3' if i % 2 else 'w4'} {text}" for i, text in enumerate(texts)]
    texts = [f"{text[:2]} {text[3:].replace('w3', 'w5').replace('w4', 'w6')}" for text in texts]
    data = {"name": "text", "root": write_jsonl("mail.jsonl", text=texts, label=labels)}
    data |= {"max_length": 8, "val_fraction": 0.2, "tokenizer": hf_cases.tokenizer()}
    result = Trainer(
        model={"name": "hf_classifier", "args": hf_cases.BERT},
        data=data,
        optimizer={"name": "adamw", "lr": 1e-2},
        precision="bf16",
        global_batch_size=32,
        max_steps=40,
        **REPLAYED | where,
    ).fit()
    assert summary(result.run_dir)["replayed"]
    assert result.metrics["val_accuracy"] == 1
    classify = transformers.pipeline("text-classification", str(result.run_dir))
    assert [found["label"] for found in classify(["w4 w9 w8", "w3 w9 w8"])] == ["spam", "ham"]


@pytest.mark.slow
def test_a_masked_model_trains_on_dicts_of_tensors_with_label_smoothing(where):
    torch.manual_seed(0)
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = transformers.BertForMaskedLM(config(hf_cases.BERT, **still))
    tokens = torch.randint(3, 23, (16, 6))
    labels = torch.where(torch.rand(16, 6) < 0.25, tokens, -100)
    labels[::2] = -100  # Some cores have no label at all.
    result = Trainer(
        model=model,
        data={"input_ids": tokens, "labels": labels},
        loss={"label_smoothing": 0.2},
        optimizer={"name": "sgd", "lr": 0.5},
        global_batch_size=8,
        **REPLAYED | where,
    ).fit()

    def smoothed(model, batch):
        logits = model(batch[0]).logits.flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, batch[1].flatten(), label_smoothing=0.2)

    sgd = partial(torch.optim.SGD, lr=0.5)
    trained, _ = reference.train(model, (tokens, labels), 2, 8, sgd, objective=smoothed)
    reference.assert_same_weights(result.model, trained)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"), [("hf_causal_lm", hf_cases.LLAMA), ("hf_seq2seq", hf_cases.BART)]
)
def test_rotary_positions_and_idle_layerdrop_replay_in_bf16(name, sizes, backend):
    texts = sentences(8, 5, seed=1)
    data = {"name": "text", "root": write_jsonl("a.jsonl", text=texts, target=texts)}
    result = Trainer(
        model={"name": name, "args": sizes},
        data=data | {"max_length": 12, "tokenizer": hf_cases.tokenizer()},
        optimizer={"lr": 1e-2},
        precision="bf16",
        capture=True,
        batch_size=8,
        epochs=10,
        backend=backend,
        log_every=1,
    ).fit()
    losses = train_losses(result.history)
    assert losses[-1] < losses[0] - 0.3
