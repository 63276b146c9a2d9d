"""Which paddings the trial lets pass. Each that it does is checked on other batches."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from hf_cases import BERT, LLAMA, PAD, causal_model, config, sentences, tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from xlatrain import Trainer
from xlatrain.data.loading.batches import Fetcher
from xlatrain.data.loading.buckets import round_up
from xlatrain.data.loading.ragged import sample_of
from xlatrain.data.splits import Collate, Splits
from xlatrain.training.build import Inputs
from xlatrain.training.padding import finding, trial
from xlatrain.training.padding.trial import Refused

DRAW = random.Random(0)
ROWS = [torch.tensor(DRAW.choices(range(1, 9), k=DRAW.randint(3, 41))) for _ in range(64)]


def decide(model, objective, rows, collate, batch_size=4, trains=True, keep=None):
    fetcher = Fetcher(rows, collate and Collate.shared(collate), 0)
    recipe = Trainer(model=model, data=[(0, 0)], objective=objective)._recipe
    inputs = Inputs(Splits(rows), model.train(), {}, [], [], None)
    update = object() if trains else None  # Only a recipe's own `step` looks at it.
    sample = sample_of(fetcher, 0, batch_size)
    return finding.find_padding(recipe, inputs, update, sample, 1, keep), fetcher


def assert_harmless(model, objective, rows, collate, batch_size=4):
    padding, fetcher = decide(model, objective, rows, collate, batch_size)
    shapes = set()
    for indices in torch.arange(len(rows)).split(batch_size):
        batch = fetcher[0, indices.tolist()].tree
        shapes.add(bucket := padding.bucket([batch]))
        padded = padding.padded(batch, bucket)
        losses = [objective(model.eval(), b["examples"]) for b in (batch, padded)]
        torch.testing.assert_close(*losses, atol=1e-5, rtol=1e-5)
    assert len(shapes) <= 4
    return padding


def own_loss(model, batch):
    return model(**batch, use_cache=False).loss


def texts(side="right"):
    words = tokenizer()
    words.padding_side, words.mask_token = side, "<unk>"
    rows = [dict(words(text, return_token_type_ids=False)) for text in sentences(64, 40, seed=0)]
    return words, rows


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(("kind", "side"), [("gpt2", "left"), ("llama", "right")])
def test_the_stock_collator_of_causal_models(kind, side, batch_size):
    words, rows = texts(side)
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    assert_harmless(causal_model(kind), own_loss, rows, collator, batch_size)


def test_the_stock_collators_of_masked_models_and_taggers():
    words, rows = texts()
    collator = transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.5)
    assert_harmless(transformers.BertForMaskedLM(config(BERT)), own_loss, rows, collator)
    rows = [row | {"labels": [token % 2 for token in row["input_ids"]]} for row in rows]
    collator = transformers.DataCollatorForTokenClassification(words)
    assert_harmless(transformers.BertForTokenClassification(config(BERT)), own_loss, rows, collator)


def test_a_classifier_that_looks_for_its_pad_token_on_single_examples():
    words, rows = texts()
    words.pad_token = "<unk>"
    sizes = config(LLAMA, pad_token_id=words.pad_token_id)
    model, rows = (
        transformers.LlamaForSequenceClassification(sizes),
        [r | {"label": 1} for r in rows],
    )
    assert_harmless(model, own_loss, rows, transformers.DataCollatorWithPadding(words), 1)


def test_examples_that_are_flattened_into_one_row():
    collator = transformers.DataCollatorWithFlattening()
    assert_harmless(causal_model("llama"), own_loss, texts()[1], collator)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 4])
def test_trls_collators(batch_size):
    from trl.trainer.dpo_trainer import DataCollatorForPreference
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    def dpo(model, batch):
        ids, mask = batch["input_ids"], batch["attention_mask"]
        logits = model(ids, mask, use_cache=False).logits[:, :-1]
        losses = F.cross_entropy(logits.mT, ids[:, 1:], reduction="none")
        chosen, rejected = (losses * batch["completion_mask"][:, 1:]).sum(1).chunk(2)
        return -F.logsigmoid(0.1 * (rejected - chosen)).mean()

    rows, model = [row.tolist() for row in ROWS], causal_model("qwen3")
    chats = [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in rows]
    assert_harmless(model, own_loss, chats, DataCollatorForLanguageModeling(PAD), batch_size)
    pairs = [{"prompt_ids": r[:2], "chosen_ids": r[2:], "rejected_ids": r[::2]} for r in rows]
    assert_harmless(model, dpo, pairs, DataCollatorForPreference(PAD), batch_size)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)
        self.places, self.gate = nn.Embedding(45, 8), nn.Parameter(torch.zeros(()))
        self.forwards = nn.LSTM(8, 8, 2, dropout=0.5)
        self.both_ways = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.norm = nn.BatchNorm1d(8)

    def score(self, hidden, labels):
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten(), ignore_index=0)


def at_end(rows):
    return pad_sequence(rows, batch_first=True)


def at_start(rows):
    return pad_sequence(rows, batch_first=True, padding_side="left")


def masked_mean(model, batch):
    tokens, lengths = batch
    mask = torch.arange(tokens.shape[1]) < lengths[:, None]
    return ((model.embed(tokens) * mask[..., None]).sum(1) / lengths[:, None]).square().mean()


def in_bf16(model, x):
    with torch.autocast("cpu", enabled=model.training):
        return model.score(model.embed(x), x)


HARMLESS = {
    "time first": (pad_sequence, lambda m, x: m.score(m.forwards(m.embed(x))[0], x)),
    "lengths beside": (lambda r: (at_end(r), torch.tensor(list(map(len, r)))), masked_mean),
    "the last token": (at_start, lambda m, x: m.score(m.embed(x[:, -1:]), x[:, -2:-1])),
    "shifted targets": (
        lambda rows: (x := at_end(rows), x[:, 1:]),
        lambda m, batch: m.score(m.embed(batch[0])[:, :-1], batch[1]),
    ),
    "labels whose own padding counts": (
        lambda rows: (at_end(rows), at_end(rows)),
        lambda m, batch: F.cross_entropy(m.head(m.embed(batch[0])).mT, batch[1]),
    ),
    "frames": (
        lambda rows: (at_end([F.one_hot(r - 1, 8).float() for r in rows]).mT, at_end(rows)),
        lambda m, batch: m.score(batch[0].mT, batch[1]),
    ),
    "complex frames, of which a row may have none": (
        lambda rows: (at_end([F.one_hot(r - 1, 8)[3:] * 1j for r in rows]), at_end(rows)),
        lambda m, batch: m.score(F.pad(batch[0].imag, (0, 0, 3, 0)), batch[1]),
    ),
    "noise": (
        at_end,
        lambda m, x: m.score(m.embed(x) + m.training * torch.randn(*x.shape, 8), x),
    ),
    "masked max pooling": (
        at_end,
        lambda m, x: m.embed(x).masked_fill((x == 0)[..., None], -1e4).max(1).values.mean(),
    ),
    "max pooling with zeros": (
        at_end,
        lambda m, x: (m.embed(x).relu() * (x > 0)[..., None]).amax(1).mean(),
    ),
    "autocast": (at_end, in_bf16),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_plain_collators(case):
    collate, objective = HARMLESS[case]
    assert_harmless(Parts(), objective, ROWS, collate)


def test_single_examples_need_no_collate_fn():
    assert_harmless(Parts(), lambda m, x: m.score(m.embed(x), x), ROWS, None, batch_size=1)


def test_batches_of_one_shape_are_not_tried():
    assert decide(Parts(), lambda m, x: 1 / 0, [row[:3] for row in ROWS], at_end)[0] is None


def with_statistics(model, x):
    model.norm(model.embed(x).mT)
    return model.score(model.embed(x), x)


def only_in_the_gradients(model, x):
    seen = model.embed(x).mean()
    return model.score(model.embed(x), x) + seen - seen.detach()


def at_a_drawn_position(model, x):
    return model.embed(x)[:, torch.randint(x.shape[1], (4,))].square().mean()


HARMFUL = {
    "max pooling": (lambda m, x: m.embed(x).amax(1).mean(), "(the loss|the values that amax)"),
    "padding that is not yet the largest": (
        lambda m, x: F.adaptive_max_pool1d(m.embed(x).mT - 20 * (x == 0)[:, None], 1).mean(),
        "the values that adaptive_max_pool2d chooses among",
    ),
    "a backward RNN": (lambda m, x: m.score(m.both_ways(m.embed(x))[0], x), "the loss"),
    "BatchNorm": (lambda m, x: m.score(m.norm(m.embed(x).mT).mT, x), "the loss"),
    "running statistics": (with_statistics, "the buffer norm.running_mean"),
    "a gate that starts shut": (
        lambda m, x: m.score(m.embed(x) + m.gate**2 * m.embed(x).sum(1, True), x),
        "the (loss|gradients)",
    ),
    "gradients": (only_in_the_gradients, "the gradients"),
    "a metric": (
        lambda m, x: {"loss": m.score(m.embed(x), x), "odd": (x % 2).float().mean()},
        "the metric odd",
    ),
    "a weight": (
        lambda m, x: {"loss": m.score(m.embed(x), x), "weight": x.numel()},
        "what the loss is a mean over",
    ),
    "a crop to the last positions": (
        lambda m, x: m.score(m.embed(x[:, -36:]), x[:, -36:]),
        "the loss",
    ),
    "a drawn position": (at_a_drawn_position, "the loss"),
}


@pytest.mark.parametrize("case", HARMFUL)
def test_padding_that_changes_something_is_refused(case):
    objective, changed = HARMFUL[case]
    with pytest.raises(Refused, match=f"more padding changes {changed}"):
        decide(Parts(), objective, ROWS, at_end)


def test_an_accuracy_that_counts_padding_is_refused_while_it_is_still_zero():
    def objective(is_masked, model, batch):
        x, labels = batch
        logits = F.pad(model.head(model.embed(x)), (0, 1), value=9)  # The class of no example.
        hits = (logits.argmax(-1).view(-1) == labels.view(-1)).float()
        accuracy = hits.sum() / (labels >= 0).sum() if is_masked else hits.mean()
        return {"loss": F.cross_entropy(logits.mT, labels), "accuracy": accuracy}

    def collate(rows):
        return at_end(rows), pad_sequence(rows, batch_first=True, padding_value=-100)

    assert_harmless(Parts(), lambda m, batch: objective(True, m, batch), ROWS, collate)
    with pytest.raises(Refused, match="more padding changes the metric accuracy"):
        decide(Parts(), lambda m, batch: objective(False, m, batch), ROWS, collate)


def test_validation_is_not_padded_if_training_will_make_the_padding_count():
    def outputs(model, _, batch):
        hidden = model.embed(batch["examples"])
        return {"output": hidden + model.gate * hidden.sum(1, True)}

    model = Parts()
    with pytest.raises(Refused, match="more padding changes the gradients"):
        decide(
            model, only_in_the_gradients, ROWS, at_end, 4, False, lambda _, score, __: score()[1]
        )
    nn.init.constant_(model.gate, 1e-6)  # As LayerScale starts.
    with pytest.raises(Refused, match="more padding changes the model's outputs"):
        decide(model, only_in_the_gradients, ROWS, at_end, 4, False, outputs)


def test_no_batch_is_padded_across_the_length_at_which_rotary_rates_change():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    sizes = config(LLAMA, max_position_embeddings=36, rope_parameters=rope)
    words, rows = texts()
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    with pytest.raises(Refused, match="changes its rates past 36 positions"):
        decide(transformers.LlamaForCausalLM(sizes), own_loss, rows, collator)


@pytest.mark.parametrize("kind", ["dynamic", "longrope", "by layer"])
def test_a_batch_that_was_not_sampled_draws_no_other_across_that_length(kind):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    sizes = {"max_position_embeddings": 64, "head_dim": 8, "rope_parameters": rope}
    if kind == "longrope":
        rope |= {"rope_type": kind, "short_factor": [1] * 4, "long_factor": [9] * 4}
        rope["original_max_position_embeddings"], sizes["max_position_embeddings"] = 64, 128
    elif kind == "by layer":
        sizes["rope_parameters"] = {"full_attention": rope, "sliding_attention": dict(rope)}
        sizes |= {"model_type": "gemma3_text", "num_key_value_heads": 1}
    model = transformers.AutoModelForCausalLM.from_config(config(LLAMA, **sizes))
    words, rows = texts()
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    padding, fetcher = decide(model, own_loss, rows, collator)
    short = fetcher[0, [0, 1, 2, 3]].tree
    assert padding.bucket([short, padding.padded(short, (65,))]) is None
    fits = padding.bucket([short, padding.padded(short, (62,))])
    assert fits == ((64,) if kind == "longrope" else (63,))


def test_nor_across_the_length_at_which_a_trial_changed():
    def cropped(model, x):
        return model.score(model.embed(x[:, -50:]), x[:, -50:])

    padding, fetcher = decide(Parts(), cropped, ROWS, at_end)
    short = fetcher[0, [0, 1, 2, 3]].tree
    assert padding.bucket([short, padding.padded(short, (50,))]) == (50,)
    assert padding.bucket([short, padding.padded(short, (51,))]) is None


def test_no_batch_is_padded_past_the_models_positions():
    def objective(model, x):
        return model.score(model.embed(x) + model.places(torch.arange(x.shape[1])), x)

    padding = assert_harmless(Parts(), objective, ROWS, at_end)
    assert [padding.holding([(n,)]) for n in (41, 45, 46)] == [(45,), (45,), (46,)]

    # Two of RoBERTa's positions are never a token's.
    words, rows = texts()
    sizes = config(BERT, model_type="roberta", max_position_embeddings=46, pad_token_id=1)
    collator = transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.5)
    assert_harmless(transformers.RobertaForMaskedLM(sizes), own_loss, rows, collator)


def test_a_large_model_is_tried_on_two_layers_and_a_few_positions(monkeypatch):
    monkeypatch.setattr(finding, "MANY_PARAMETERS", 0)
    monkeypatch.setattr(trial, "_LITTLE_WORK", 0)
    monkeypatch.setattr(trial, "_MOST_WORK", 0)
    layers = nn.Sequential(*(nn.Conv1d(8, 8, 3, padding=1) for _ in range(5)))
    layers[2].forward = layers[4].forward = None
    model, rows = nn.ModuleList([Parts(), layers]), [row.repeat(20)[1:] for row in ROWS]

    def objective(model, x):
        assert x.shape[1] <= 32
        # The first layer takes more zeros as its own padding. The second sees the first's bias.
        return model[0].score(model[1]((model[0].embed(x) * (x > 0)[..., None]).mT).mT, x)

    with pytest.raises(Refused, match="more padding changes the loss"):
        decide(model, objective, rows, at_end)


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 10**6), st.sampled_from([1, 2, 8, 64]))
def test_rounding_adds_at_most_half_and_keeps_a_collators_multiple(count, unit):
    rounded = round_up(length := count * unit, unit)
    assert length <= rounded <= max(1.5 * length, length + 7)
    assert rounded % unit == 0
    assert round_up(rounded, unit) == rounded
