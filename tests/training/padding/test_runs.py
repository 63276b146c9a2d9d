"""Runs on ragged batches, against plain PyTorch on batches as their collate_fn makes them."""

import random
from functools import partial

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
import transformers
from harness import summary
from hf_cases import BERT, GPT2, T5, config, sentences, tokenizer, write_jsonl
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from xlatrain import Trainer
from xlatrain.errors import InputError

SGD = {"name": "sgd", "lr": 0.1, "momentum": 0}
PADDED, KEPT = "padded to a few lengths (", "not padded to a few lengths"


def on_few_cores(where):
    return where | {"cores": min(where["cores"], 2)}


def trained_plainly(model, rows, steps, batch_size, loss):
    """`loss(model, examples)` is given each whole global batch."""

    def objective(model, batch):
        return loss(model, [rows[i] for i in batch[0]])

    columns, optimizer = (torch.arange(len(rows)),), partial(torch.optim.SGD, lr=0.1)
    return reference.train(model, columns, steps, batch_size, optimizer, objective=objective)[0]


def tagged(count, longest, seed=0):
    draw = random.Random(seed)
    lengths = (min(2 + int(draw.lognormvariate(2, 0.7)), longest) for _ in range(count))
    rows = (torch.tensor(draw.choices(range(1, 9), k=length)) for length in lengths)
    return [(row, row % 3) for row in rows]


def collate(examples):
    tokens, tags = zip(*examples, strict=True)
    return pad_sequence(tokens, True), pad_sequence(tags, True, -100)


class Tagger(nn.Module):
    def __init__(self, positions=64, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.places = nn.Embedding(9, 8), nn.Parameter(torch.randn(positions, 8))
        self.head = nn.Sequential(nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))

    def forward(self, tokens):
        return self.head(self.tokens(tokens) + self.places[: tokens.shape[1]]).mT


def test_an_epoch_of_a_stock_collator_takes_few_programs_and_changes_no_result(where, capsys):
    words, draw = tokenizer(), random.Random(0)
    lengths = [min(120, 2 + int(draw.lognormvariate(2.8, 0.6))) for _ in range(552)]
    texts = [" ".join(draw.choices(["w3", "w4", "w5"], k=length)) for length in lengths]
    rows = [{**words(text), "label": int(text.startswith("w3"))} for text in texts]
    train, val, collator = rows[:512], rows[512:], transformers.DataCollatorWithPadding(words)
    torch.manual_seed(0)
    sizes = config(BERT, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = transformers.BertForSequenceClassification(sizes)
    data = {"name": lambda: (train, val), "collate_fn": collator}
    keys = {"global_batch_size": 8, "accumulate": 2, "epochs": 1, **on_few_cores(where)}
    result = Trainer(model=model, data=data, optimizer=SGD, capture=True, **keys).fit()

    assert PADDED in capsys.readouterr().out
    assert summary(result.run_dir)["training_compiles"] <= 4
    expected = trained_plainly(model, train, 64, 8, lambda net, some: net(**collator(some)).loss)
    reference.assert_same_weights(result.model, expected)
    loss = expected.eval()(**collator(val)).loss.item()
    assert result.metrics["val_loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.slow
def test_inputs_and_targets_are_padded_apart(where):
    words = tokenizer()
    pairs = zip(sentences(48, 40, seed=1), sentences(48, 20, seed=2), strict=True)
    rows = [dict(words(text, text_target=to, return_token_type_ids=False)) for text, to in pairs]
    collator = transformers.DataCollatorForSeq2Seq(words)
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(config(T5, decoder_start_token_id=0))
    data, keys = {"name": lambda: rows, "collate_fn": collator}, on_few_cores(where)
    result = Trainer(
        model=model, data=data, optimizer=SGD, global_batch_size=4, epochs=1, **keys
    ).fit()

    assert summary(result.run_dir)["training_compiles"] <= 4
    expected = trained_plainly(model, rows, 12, 4, lambda net, some: net(**collator(some)).loss)
    reference.assert_same_weights(result.model, expected)


def test_a_loss_over_the_whole_batch_takes_ragged_batches(where):
    def objective(model, batch):
        tokens, tags = batch
        return F.cross_entropy(model(tokens), tags).sqrt()

    rows, model = tagged(48, 50), Tagger(positions=50)
    data, keys = {"name": lambda: rows, "collate_fn": collate}, on_few_cores(where)
    keys |= {"global_batch_size": 8, "accumulate": 2, "max_steps": 6, "steps_per_execution": 3}
    result = Trainer(model=model, data=data, objective=objective, optimizer=SGD, **keys).fit()
    expected = trained_plainly(model, rows, 6, 8, lambda net, some: objective(net, collate(some)))
    reference.assert_same_weights(result.model, expected)


def test_outputs_come_back_in_the_collate_fns_shapes(where):
    """Every batch of `val` has 11 positions. Its pairs, and batches drawn anew, have fewer."""
    val = [(torch.arange(n) % 8 + 1, torch.arange(n) % 3) for n in [11, 3, 5, 2] * 5]
    data = {"name": lambda: (tagged(16, 9), val), "collate_fn": collate}
    keys = {"batch_size": 4, "max_steps": 1, "output_dir": "run", **on_few_cores(where)}
    trainer = Trainer(model=Tagger(), data=data, eval={"keep_outputs": True}, **keys)
    tokens, tags = collate(val)
    expected = trainer.fit().model.eval()(tokens).detach()

    kept = np.load("run/val_outputs.npz")
    np.testing.assert_allclose(kept["outputs"], expected, atol=1e-5)
    np.testing.assert_array_equal(kept["targets"], tags)
    torch.testing.assert_close(trainer.predict(val), expected, atol=1e-5, rtol=0)
    with pytest.raises(InputError, match="outputs, which differ in shape"):
        trainer.predict(val[:4] + val[1:3])


@pytest.mark.slow
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_resumed_run_ends_with_the_same_weights(where, is_stream, capsys):
    rows = tagged(96, 60)

    def stream(shard, shards):
        yield from rows[shard::shards]

    def fit(folder, steps):
        data = {"name": stream if is_stream else lambda: rows, "collate_fn": collate}
        keys = {"batch_size": 2, "steps_per_execution": 4, "optimizer": SGD, **on_few_cores(where)}
        model = Tagger(dropout=0.3)
        return Trainer(model=model, data=data, max_steps=steps, output_dir=folder, **keys).fit()

    whole = fit("whole", 16)
    assert PADDED in capsys.readouterr().out
    assert summary("whole")["training_compiles"] <= 4
    fit("parts", 5)
    reference.assert_same_weights(fit("parts", 16).model, whole.model, tolerance=0)


def test_a_model_that_sees_the_padding_keeps_its_shapes_and_is_told_why(backend, capsys):
    def objective(model, batch):
        return F.cross_entropy(model(batch[0]).mean(2), batch[1][:, 0])

    rows, model = tagged(12, 20), Tagger()
    data = {"name": lambda: rows, "collate_fn": collate}
    keys = {"backend": backend, "cores": 1, "batch_size": 4, "max_steps": 2}
    result = Trainer(model=model, data=data, objective=objective, optimizer=SGD, **keys).fit()

    said = " ".join(capsys.readouterr().out.split())
    assert f"{KEPT}, since more padding changes the loss (from" in said
    expected = trained_plainly(model, rows, 2, 4, lambda net, some: objective(net, collate(some)))
    reference.assert_same_weights(result.model, expected)


@pytest.mark.slow
def test_a_step_of_your_own_runs_on_cores_whose_batches_differ(where):
    def loss(model, batch):
        tokens, tags = batch
        return F.cross_entropy(model(tokens), tags, reduction="none").sum(1).mean()

    def step(model, optimizers, batch):
        (value := loss(model, batch)).backward()
        optimizers["all"].step()
        return value

    rows, model = tagged(48, 50), Tagger()
    data, keys = {"name": lambda: rows, "collate_fn": collate}, on_few_cores(where)
    keys |= {"global_batch_size": 4, "max_steps": 4, "optimizers": {"all": SGD}}
    result = Trainer(model=model, data=data, step=step, **keys).fit()
    expected = trained_plainly(model, rows, 4, 4, lambda net, some: loss(net, collate(some)))
    reference.assert_same_weights(result.model, expected)


@pytest.mark.slow
def test_a_sharded_model_trains_and_is_validated_on_padded_batches(sharded, capsys):
    def loss(model, examples):
        tokens, tags = collate(examples)
        return F.cross_entropy(model(tokens), tags)

    rows, val, model = tagged(48, 50), tagged(10, 50, seed=1), Tagger()
    data = {"name": lambda: (rows, val), "collate_fn": collate}
    keys = sharded | {"cores": 2, "global_batch_size": 8, "accumulate": 2, "epochs": 1}
    result = Trainer(model=model, data=data, optimizer=SGD, **keys).fit()

    assert PADDED in capsys.readouterr().out
    reference.assert_same_weights(
        result.model, expected := trained_plainly(model, rows, 6, 8, loss)
    )
    assert result.metrics["val_loss"] == pytest.approx(loss(expected, val).item(), abs=1e-5)


@pytest.mark.slow
def test_text_that_is_grouped_by_length_resumes_in_its_order():
    tokenizer().save_pretrained("words")
    root = write_jsonl("a.jsonl", text=sentences(48, 14, seed=0))

    def fit(folder, steps, **more):
        data = {"name": "text", "root": root, "tokenizer": "words", "max_length": [8, 16], **more}
        model = {"name": "hf_causal_lm", "args": GPT2}
        keys = {"cores": 1, "batch_size": 4, "optimizer": SGD, "log_every": 1}
        return Trainer(model=model, data=data, max_steps=steps, output_dir=folder, **keys).fit()

    whole, _ = fit("whole", 6), fit("parts", 2)
    reference.assert_same_weights(fit("parts", 6).model, whole.model, tolerance=0)
    shuffled = fit("shuffled", 1, group_by_length=False)
    assert shuffled.history[0]["train_loss"] != whole.history[0]["train_loss"]
