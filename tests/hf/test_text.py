"""Text files, and the batches that they become."""

import codecs
import unicodedata
from pathlib import Path

import hf_cases
import pytest
import reference
import torch
from hf_cases import END, PAD, ids, sentences, write_jsonl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from xlatrain.data.loading.base import LoadingOptions, Share
from xlatrain.data.loading.batch_sources import batch_source
from xlatrain.data.loading.batches import Fetcher
from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.text import textfiles
from xlatrain.data.sources.text.loading import example_batch
from xlatrain.errors import InputError
from xlatrain.recipe.loading import make_recipe

T5 = {"name": "hf_seq2seq", "args": hf_cases.T5}
GPT2 = {"name": "hf_causal_lm", "args": hf_cases.GPT2}
BERT = {"name": "hf_classifier", "args": hf_cases.BERT}
LINES = '{"text": "w3 café", "target": "w5"}\n{"text": "w4", "target": "w6 w7"}\n'


def load(model, root, notice=lambda text: None, **keys):
    tokenizer = hf_cases.tokenizer(ends=model is not GPT2)
    keys = {"name": "text", "root": root, "tokenizer": tokenizer, "max_length": 4} | keys
    recipe = make_recipe(model=model, data=keys)
    return load_data(recipe.data, 0, notice=notice, model=recipe.model)


def column(dataset, name="input_ids"):
    return [dataset[index][name].tolist() for index in range(len(dataset))]


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


SAVINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "joined": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
}


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_a_file_reads_the_same_however_it_was_saved(save):
    pairs = load(T5, saved("a.jsonl", save(LINES))).train
    assert column(pairs) == [[3, 22, END, PAD], [4, END, PAD, PAD]]
    assert column(pairs, "attention_mask") == [[1, 1, 1, 0], [1, 1, 0, 0]]
    assert column(pairs, "labels") == [[5, END, -100, -100], [6, 7, END, -100]]
    plain = load(GPT2, saved("a.txt", save("w3 café\nw4\n"))).train
    assert column(plain) == [[3, 22, END, END], [4, END, END, END]]
    assert column(plain, "labels") == [[3, 22, END, -100], [4, END, -100, -100]]


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text(st.characters(codec="utf-8", min_codepoint=1)), min_size=1))
def test_any_text_comes_back_as_it_was_written(texts):
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    path = Path(write_jsonl("any.jsonl", text=texts))
    assert [record.text("text") for record in textfiles.read_records(path)] == texts


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"text": "w3", "target": ', "this is not JSON"),
        (b'["w3", "w4"]', "this is a list"),
        (b'{"text": "w3", "answer": "w4"}', "no field 'target' .it has 'text', 'answer'"),
        (b'{"text": null, "target": "w4"}', "'text' must be text"),
        (b'{"text": "caf\xe9", "target": "w4"}', "Save the file as UTF-8"),
        (b'{"text": "\\ud800", "target": "w4"}', "not a character"),
        (b"[" * 100_000, "nested too deeply"),
        (b"a" * (textfiles.MAX_LINE + 1), "may have 16,777,216 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_by_number(line, problem):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 4: .*{problem}"):
        load(T5, saved("a.jsonl", LINES.encode() + b"\n" + line))


@pytest.mark.parametrize(
    ("model", "root", "keys", "problem"),
    [
        (T5, "missing", {}, "cannot read missing"),
        (T5, ".", {}, "has no train.jsonl"),
        (T5, "empty.jsonl", {}, "has no examples"),
        (T5, "a.xlsx", {}, "must be a .jsonl"),
        (T5, "a.txt", {}, "is plain text"),
        (T5, "a.jsonl", {"fields": "text"}, "needs a text and a target"),
        (T5, "a.jsonl", {"pack": True}, "is for causal models"),
        (T5, "a.jsonl", {"tokenizer": None}, "Set data.tokenizer"),
        (GPT2, "a.jsonl", {"max_target_length": 4}, "is for seq2seq models"),
        (GPT2, "a.jsonl", {"max_length": 129}, "has 128 positions"),
        (GPT2, "long.jsonl", {}, "No example has a token left"),
        (BERT, "a.jsonl", {"fields": ["text", "score"]}, "no field 'score'"),
        (BERT, "long.jsonl", {}, "line 1: 'label' must be a class's name or number"),
        (BERT, "long.jsonl", {"fields": ["text", "target"]}, "needs two classes"),
        (T5 | {"args": hf_cases.T5 | {"vocab_size": 22}}, "a.jsonl", {}, "gave the id 22"),
        ("mlp", "a.jsonl", {}, "is for Hugging Face's"),
    ],
)
def test_data_that_cannot_be_used_is_refused(model, root, keys, problem):
    for name in ("a.jsonl", "a.txt", "a.xlsx"):
        saved(name, LINES)
    saved("empty.jsonl", "\n")
    write_jsonl("long.jsonl", text=["w3 " * 9], target=["w4"], label=[0.5])
    with pytest.raises(InputError, match=problem):
        load(model, root, **keys)


def test_a_folder_with_a_config_alone_is_no_tokenizer():
    for sizes in (hf_cases.T5, hf_cases.GPT2, hf_cases.BERT):
        hf_cases.config(sizes).save_pretrained("bare")
        with pytest.raises(InputError, match=r"data\.tokenizer"):
            load(T5, saved("a.jsonl", LINES), tokenizer="bare")


def test_long_examples_are_cut_but_keep_their_end_and_the_user_is_told():
    notices = []
    root = write_jsonl("a.jsonl", text=["w3 w4 w5 w6 w7", "w3"], target=["w9 w8 w7", "w4"])
    splits = load(T5, root, notices.append, max_target_length=3)
    assert column(splits.train)[0] == [3, 4, 5, END]
    assert column(splits.train, "labels")[0] == [9, 8, END]
    assert notices[0].startswith("1 of 2 examples were too long")
    assert splits.tokenizer.backend_tokenizer.truncation is None


def test_packing_loses_no_token():
    texts = sentences(30, 9, seed=0)
    packed = load(GPT2, saved("a.txt", "\n".join(texts)), pack=True).train
    labels = [token for row in column(packed, "labels") for token in row]
    expected = [token for text in texts for token in [*ids(text), END]]
    assert labels == expected + [-100] * (-len(expected) % 4)


def test_held_out_examples_are_not_trained_on():
    splits = load(GPT2, saved("a.txt", "\n".join(hf_cases.WORDS)), val_fraction=0.25)
    train, val = ([row[0] for row in column(part)] for part in (splits.train, splits.val))
    assert len(val) == 5
    assert sorted(train + val) == list(range(3, 23))


def test_classes_are_numbered_alike_in_both_splits():
    write_jsonl("train.jsonl", text=["w3", "w4"], label=["spam", "ham "])
    write_jsonl("validation.jsonl", text=["w3", "w4"], label=["spam", "eggs"])
    splits = load(BERT, ".")
    assert splits.classes == ["eggs", "ham", "spam"]
    assert (column(splits.train, "labels"), column(splits.val, "labels")) == ([2, 1], [2, 0])
    trained = BERT | {"args": hf_cases.BERT | {"id2label": {0: "spam", 1: "ham", 2: "eggs"}}}
    assert column(load(trained, ".").val, "labels") == [0, 2]


def test_numbered_labels_keep_their_numbers():
    splits = load(BERT, write_jsonl("a.jsonl", text=["w3"] * 4, label=[10, "2", 3.0, True]))
    assert (column(splits.train, "labels"), splits.num_classes) == ([10, 2, 3, 1], 11)


def test_a_name_among_numbered_labels_is_pointed_out():
    notices = []
    load(BERT, write_jsonl("a.jsonl", text=["w3"] * 3, label=[0, "2+", 1]), notices.append)
    assert "mix numbers with names, such as '2+'" in notices[0]
    for odd in ("n/a", "1.0"):
        with pytest.raises(InputError, match=f"'{odd}' would be a class of its own"):
            load(BERT, write_jsonl("a.jsonl", text=["w3"] * 3, label=[0, odd, 1]))


def test_a_pair_of_texts_has_segment_ids():
    root = write_jsonl("a.jsonl", a=["w3", "w4"], b=["w5 w6", "w7"], y=[0, 1])
    example = load(BERT, root, fields=["a", "b", "y"], max_length=6).train[0]
    assert example["input_ids"].tolist() == [3, END, 5, 6, END, PAD]
    assert example["token_type_ids"].tolist() == [0, 0, 1, 1, 1, 0]


@pytest.mark.parametrize(("cores", "accumulate"), [(1, 1), (4, 1), (2, 2)])
def test_all_cores_pad_a_step_alike_and_its_examples_stay_the_same(cores, accumulate):
    texts = sentences(50, 11, seed=0)
    dataset = load(GPT2, saved("a.txt", "\n".join(texts)), max_length=[4, 8, 12]).train
    shares = [Share(core, cores, 4 // cores // accumulate, accumulate) for core in range(cores)]
    options = LoadingOptions(steps_per_execution=1)
    feeds = [batch_source(Fetcher(dataset, None, 42), share, options) for share in shares]
    steps = zip(*(feed.epoch(0, 2, None) for feed in feeds), strict=True)
    expected = [rows for rows, _ in zip(reference.global_batches(50, 4), range(12), strict=False)]
    widths = set()
    for chunks, rows in zip(steps, expected[2:], strict=True):
        parts = [part for chunk in chunks for part in chunk.parts]
        indices = torch.cat([part["indices"].flatten() for part in parts])
        assert sorted(indices.tolist()) == sorted(rows.tolist())
        longest = max(len(ids(texts[row])) + 1 for row in rows)
        (width,) = {part["examples"]["input_ids"].shape[-1] for part in parts}
        assert longest <= width < longest + 4
        widths.add(width)
    assert len(widths) > 1


def test_steps_are_grouped_by_bucket_unless_a_stored_run_was_not():
    texts = sentences(203, 11, seed=0)
    dataset = load(GPT2, saved("a.txt", "\n".join(texts)), max_length=[4, 8, 12]).train
    options = LoadingOptions(steps_per_execution=1, groups_by_length=True)

    def steps(cores, epoch=0, skip=0, **stored):
        shares = [Share(core, cores, 8 // cores) for core in range(cores)]
        feeds = [batch_source(Fetcher(dataset, None, 42), share, options) for share in shares]
        for feed in feeds:
            feed.load_state_dict(stored.get("state", feed.state_dict(epoch, skip)))
        assert (feeds[0].state_dict(epoch, skip) is None) == bool(stored)
        by_step = zip(*(feed.epoch(epoch, skip, None) for feed in feeds), strict=True)
        return [{int(i) for c in step for i in c.parts[0]["indices"].flatten()} for step in by_step]

    batches = zip(reference.global_batches(203, 8), range(25), strict=False)
    shuffled, grouped = [set(rows.tolist()) for rows, _ in batches], steps(1)
    buckets = [{len(ids(texts[row])) // 4 for row in step} for step in grouped]
    assert set().union(*grouped) == set().union(*shuffled)
    assert sum(len(found) > 1 for found in buckets) <= 2
    assert list(map(max, buckets)) != sorted(map(max, buckets))
    assert steps(4, skip=3) == grouped[3:]
    assert steps(1, epoch=1) != grouped
    assert steps(2, state=None) == shuffled


@pytest.mark.parametrize("model", [T5, GPT2, BERT])
def test_an_example_batch_has_the_real_shapes(model):
    root = write_jsonl("a.jsonl", text=["w3", "w4"], target=["w5", "w6"], label=[0, 1])
    keys = {"max_length": [4, 9], "max_target_length": [3, 5] if model is T5 else None}
    real = torch.utils.data.default_collate([load(model, root, **keys).train[0]] * 2)
    recipe = make_recipe(model=model, data={"name": "text", "root": "absent", **keys})
    made = example_batch(recipe.data, recipe.model, 2)
    assert {n: (t.shape, t.dtype) for n, t in made.items()} == {
        n: (t.shape, t.dtype) for n, t in real.items()
    }
