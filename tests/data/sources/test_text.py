"""Text in each form and place, its cache of tokens, and pre-training from it."""

import csv
import gzip
import json
import os
import pickle
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import hf_cases
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import torch
import transformers
from hf_cases import END, ids, sentences, write_jsonl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from objectstore import failing_reads, object_store

from xlatrain import Trainer
from xlatrain.data.io import stores
from xlatrain.data.loading.batches import Fetcher
from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.text.corruption import SpanSizes
from xlatrain.data.sources.text.loading import example_batch
from xlatrain.data.sources.text.textfiles import find_files, read_records
from xlatrain.errors import InputError
from xlatrain.recipe.loading import make_recipe

T5 = {"name": "hf_seq2seq", "args": hf_cases.T5 | {"vocab_size": 40}}
GPT2 = {"name": "hf_causal_lm", "args": hf_cases.GPT2}
BERT = {"name": "hf_masked_lm", "args": hf_cases.BERT | {"vocab_size": 40}}
ROWS = [{"text": 'w3, "w4"\nw5', "target": "007"}, {"text": "café; NA", "target": "NA"}]
TEXTS = sentences(300, 9, seed=0)
# Those of `tokenizer_for_noise`.
START, SEPARATOR, MASK, FIRST_SENTINEL = 23, 24, 25, 26


def tokenizer_for_noise():
    tokenizer = hf_cases.tokenizer()
    for role in ("cls", "sep", "mask"):
        tokenizer.add_special_tokens({f"{role}_token": f"[{role}]"})
    tokenizer.add_tokens([f"<extra_id_{number}>" for number in range(10)], special_tokens=True)
    return tokenizer


def recipe(model, root, **keys):
    tokenizer = hf_cases.tokenizer(ends=False) if model is GPT2 else tokenizer_for_noise()
    keys = {"name": "text", "root": str(root), "tokenizer": tokenizer, "max_length": 12} | keys
    return make_recipe(model=model, data=keys)


def load(model, root, progress=lambda text: None, notice=lambda text: None, **keys):
    given = recipe(model, root, **keys)
    return load_data(given.data, 0, progress, notice, given.model)


def tokens(dataset, name="labels"):
    return [[t for t in dataset[i][name].tolist() if t >= 0] for i in range(len(dataset))]


def corpus(name="train.txt", texts=TEXTS):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(texts))
    return name


def write_csv(path, rows=ROWS, encoding="utf-8", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([rows[0], *(row.values() for row in rows), ("", "")])


def write_parquet(path, rows=ROWS):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


FORMS = {
    "a.parquet": write_parquet,
    "a.csv": write_csv,
    "excel.CSV": lambda path: write_csv(path, encoding="utf-8-sig", delimiter=";"),
    "excel.tsv": lambda path: write_csv(path, encoding="utf-16", delimiter="\t"),
    "array.json": lambda path: Path(path).write_text(json.dumps(ROWS, indent=2), "utf-8-sig"),
    "lines.json.gz": lambda path: Path(path).write_bytes(
        gzip.compress("\n".join(map(json.dumps, ROWS)).encode())
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_records(name):
    FORMS[name](name)
    ((file,),) = find_files(name)
    assert [record.fields for record in read_records(file)] == ROWS


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text('ab,;"\n\t é'), min_size=1), st.sampled_from(",;\t"))
def test_any_cell_comes_back_as_it_was_written(texts, delimiter):
    rows = [{"text": text, "label": "x"} for text in texts]
    write_csv("any.csv", rows, delimiter=delimiter)
    assert [record.fields for record in read_records("any.csv")] == rows


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.sampled_from([["Labels"], ["Reviews, 2024; all"], [], ["Made:", "today"]]), max_size=3
    ),
    st.sampled_from([["text", "label", "id"], ["a", "b", "c"], ["", "a", "b"]]),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_a_title_above_the_header_is_passed_over(titles, names, delimiter, is_padded):
    rows = [["x, y", "text", "1"], ["z", "", "2"]]
    titles = [(title + [""] * 3)[:3] if is_padded else title for title in titles]
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([*titles, names, *rows])
    records = list(read_records("a.csv"))
    assert [r.fields for r in records] == [dict(zip(names, row, strict=True)) for row in rows]
    assert records[0].number == len(titles) + 2


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Reviews, 2024\ntext,label\na,b\n", [{"text": "a", "label": "b"}]),
        ("q;Price, EUR\na;1,5\n", [{"q": "a", "Price, EUR": "1,5"}]),
        ("q,r,s; t\na,b,c\n", [{"q": "a", "r": "b", "s; t": "c"}]),
        ('q, r\na, "b, c"\n', [{"q": "a", "r": "b, c"}]),
        ("Reviews\ntext\na; b\nc; d\n", [{"text": "a; b"}, {"text": "c; d"}]),
        ("q,r\na,b\nq,r\nc,d\n", [{"q": "a", "r": "b"}, {"q": "c", "r": "d"}]),
    ],
)
def test_the_header_is_told_from_titles_and_rows(content, expected):
    Path("a.csv").write_text(content)
    assert [record.fields for record in read_records("a.csv")] == expected


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", b"\ntext,target\nw3,w4\nw3, w4,w5\n", "line 4: there are 3 cells under 2"),
        ("a.csv", b'text,target\n"w3,w4\nw3,w5\n', "line 3: unexpected end of data"),
        ("a.csv", b"text,target\n", "has no examples"),
        ("a.csv", b"id,text,target\n1,w3,w4\nTotal,,1\n,,\n", "line 3: .* row of totals"),
        ("a.csv", b"id,text,target\n,(en),-\n1,w3,w4\n", "line 2: .* row of units"),
        ("a.csv", b"Survey, 2024\ntext,reply\nw3,w4\n", "line 2: .* remove the title above"),
        ("a.json", b'[{"text": "w3", "target": "w4"}, 3]', "item 2: this is 3"),
        ("a.json", b'[{"text": "w3"},\n{"text"}]', "line 2: this is not JSON"),
        ("a.parquet", b"PAR1 and no more", "is damaged"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "w3", "target": "w4"}')[:-9], "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(name, content, problem):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=rf"{name}.*{problem}"):
        load(T5, name)


def test_total_is_an_example_unless_it_ends_the_table_beside_numbers():
    Path("a.csv").write_text("text,target\nTotal,3\nw3,w4\nTotal,w5\n")
    assert len(load(T5, "a.csv").train) == 3


def test_a_stored_run_keeps_its_row_of_totals_and_is_told():
    Path("a.csv").write_text("text,target\nw3,w4\nTotal,1\n")
    given, notices = recipe(T5, "a.csv"), []
    splits = load_data(given.data, 0, notice=notices.append, model=given.model, is_new=False)
    assert len(splits.train) == 2
    assert "line 3: this looks like a row of totals" in notices[0]


def test_alpacas_form_trains_on_the_output():
    rows = [{"instruction": "w3", "input": "w4", "output": "w5"}]
    rows += [{"instruction": "w6", "input": "", "output": "w7"}]
    Path("alpaca.json").write_text(json.dumps(rows))
    causal, seq2seq = (load(model, "alpaca.json").train for model in (GPT2, T5))
    assert [row[:3] for row in tokens(causal, "input_ids")] == [[3, 4, 5], [6, 7, END]]
    assert tokens(seq2seq, "input_ids")[0][:3] == [3, 4, END]
    assert tokens(causal) == tokens(seq2seq) == [[5, END], [7, END]]


@pytest.mark.parametrize(
    ("names", "root", "expected"),
    [
        ("train-0 train-1 validation-0 test-0", "test", ["train-0 train-1", "validation-0"]),
        ("train-0 train-1 validation-0 test-0", "test/*.txt", ["train-0 train-1", "validation-0"]),
        ("train-0 validation-0 validation-1", "test/val*", ["validation-0 validation-1"]),
        ("train/a train/b dev/a", "test", ["train/a train/b", "dev/a"]),
        ("train/a train/b", "test", ["train/a train/b"]),
        ("interval retrain .hidden val", "test/*.txt", ["interval retrain", "val"]),
        ("train train_old val val_old", "test", ["train", "val"]),
    ],
)
def test_names_tell_the_splits(tmp_path, names, root, expected):
    for name in names.split():
        corpus(f"test/{name}.txt")
    start = len(str(tmp_path / "test")) + 1
    assert [" ".join(name[start:-4] for name in split) for split in find_files(root)] == expected


def test_reads_from_an_object_store_are_retried(monkeypatch):
    monkeypatch.setitem(stores._BUFFERING, "block_size", 2**14)
    texts = sentences(6000, 9, seed=1)
    write_parquet("val.parquet", [{"text": text} for text in TEXTS])
    with object_store() as store:
        s3 = fsspec.filesystem("s3")
        s3.put_file(corpus(texts=texts), f"{store.url}/train-0.txt")
        s3.put_file("val.parquet", f"{store.url}/val-0.parquet")
        with failing_reads() as cuts:
            cuts += [True] * 4
            with pytest.raises(InputError, match=r"Cannot read s3://.*/train-0\.txt"):
                load(GPT2, f"{store.url}/*")
            cuts += [False, False, True, True, False, True]
            splits = load(GPT2, f"{store.url}/*")
            assert not cuts
    assert tokens(splits.train) == [[*ids(text), END] for text in texts]
    assert tokens(splits.val) == [[*ids(text), END] for text in TEXTS]


def test_a_file_is_read_over_http():
    write_parquet("a.parquet", [{"text": text} for text in TEXTS])
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert len(load(GPT2, f"{url}/a.parquet").train) == len(TEXTS)
            with pytest.raises(InputError, match=r"b\.txt: there is no such file"):
                load(GPT2, f"{url}/b.txt?token=secret")
        finally:
            server.shutdown()


def test_a_changed_file_that_a_web_page_lists_is_tokenised_again():
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            for text in ("w3 w4", "w5 w6 w7"):
                Path("a.txt").write_text(text)
                splits = load(GPT2, f"http://127.0.0.1:{server.server_port}/*.txt")
                assert tokens(splits.train) == [[*ids(text), END]]
        finally:
            server.shutdown()


def test_text_is_tokenised_again_only_when_something_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def tokenises(**keys):
        said, notices = [], []
        found = tokens(load(GPT2, "a.txt", said.append, notices.append, max_length=3, **keys).train)
        assert "1 of 2 examples were too long" in notices[0]
        return bool(said), found

    corpus("a.txt", ["w3", "w4 w5 w6"])
    expected = [[3, END], [4, 5, 6]]
    assert (tokenises(), tokenises()) == ((True, expected), (False, expected))
    os.truncate(next(tmp_path.rglob("*.ids")), 4)
    assert tokenises() == (True, expected)
    corpus("a.txt", ["w7", "w4 w5 w6"])
    assert tokenises() == (True, [[7, END], [4, 5, 6]])
    assert len(list(tmp_path.rglob("*.ids"))) == 1
    other = hf_cases.tokenizer(ends=False)
    other.add_tokens(["w5 w6"])
    corpus("a.txt", ["w7", "w4 w5 w6 w7"])
    assert tokenises()[1] == [[7, END], [4, 5, 6]]
    assert tokenises(tokenizer=other) == (True, [[7, END], [4, 23, 7]])


def test_a_loader_process_is_sent_no_tokens():
    data = load(GPT2, corpus(), pack=True).train
    expected, sent = tokens(data), pickle.dumps(data)
    assert len(sent) < 1500 and tokens(pickle.loads(sent)) == expected


def test_packing_keeps_held_out_examples_apart():
    apart, packed = (load(GPT2, corpus(), val_fraction=0.3, pack=pack) for pack in (False, True))
    for examples, rows in ((apart.train, packed.train), (apart.val, packed.val)):
        assert np.array_equal(np.concatenate(tokens(examples)), np.concatenate(tokens(rows)))


def test_spans_have_the_sizes_of_the_t5_paper():
    sizes = SpanSizes.filling(512, 0.15, 3)
    assert (sizes.raw, sizes.inputs, sizes.targets) == (568, 512, 114)


def batch_of(dataset, epoch=0, seed=0):
    batch = Fetcher(dataset, None, seed)[epoch, list(range(len(dataset)))]
    return batch.skeleton.fill(batch.tensors)["examples"]


@pytest.mark.parametrize(("share", "span"), [(0.15, 3), (0.3, 2), (0.5, 7.5), (0.01, 1)])
def test_putting_the_spans_back_gives_the_text(share, span):
    keys = {"corruption": share, "span_length": span, "max_length": 40}
    batch = batch_of(load(T5, corpus(), **keys).train)
    given = recipe(T5, "absent", **keys)
    planned = example_batch(given.data, given.model, len(batch["labels"]))
    assert {n: t.shape for n, t in batch.items()} == {n: t.shape for n, t in planned.items()}
    restored, hidden = [], 0
    for inputs, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True):
        assert inputs[-1] == labels[-1] == END
        spans = {}
        for token in labels[:-1]:
            if token >= FIRST_SENTINEL:
                current = spans[token] = []
            else:
                current.append(token)
        assert list(spans) == list(range(FIRST_SENTINEL, FIRST_SENTINEL + len(spans)))
        restored += [token for part in inputs[:-1] for token in spans.get(part, [part])]
        hidden += sum(map(len, spans.values()))
    text = [token for line in TEXTS for token in [*ids(line), END]]
    assert restored == text[: len(restored)] and len(text) - len(restored) < 80
    assert hidden / len(restored) == pytest.approx(share, abs=0.02)


def test_masking_has_berts_shares_and_spares_special_tokens():
    texts = sentences(3000, 30, seed=0)
    batch = batch_of(load(BERT, corpus(texts=texts), max_length=102).train)
    shown, labels = batch["input_ids"], batch["labels"]
    chosen = labels >= 0
    original = torch.where(chosen, labels, shown)
    assert (shown[:, 0] == START).all() and (shown[:, -1] == SEPARATOR).all()
    text = [token for line in texts for token in [*ids(line), END]]
    assert original[:, 1:-1].flatten().tolist() == text[: 100 * len(shown)]
    is_word = (original > 2) & (original < START)
    assert is_word[chosen].all()
    assert chosen.sum() / is_word.sum() == pytest.approx(0.15, abs=0.005)
    assert (shown[chosen] == MASK).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (shown == labels)[chosen].float().mean() == pytest.approx(0.105, abs=0.02)


@pytest.mark.parametrize("model", [T5, BERT], ids=["spans", "masking"])
def test_noise_follows_the_seed_and_the_epoch(model):
    data = load(model, corpus(), corruption=0.3, max_length=24).train
    first, again, *others = (batch_of(data, *at)["labels"] for at in [(0,), (0,), (1,), (0, 1)])
    assert first.equal(again) and not any(map(first.equal, others))


@pytest.mark.parametrize(
    ("model", "keys", "problem"),
    [
        (T5, {}, "set data.corruption"),
        (T5, {"corruption": 0.15, "tokenizer": hf_cases.tokenizer()}, "<extra_id_0>"),
        (T5, {"corruption": 0.5, "max_target_length": 4}, "hidden spans take"),
        (T5, {"corruption": 0.001, "max_length": 9000}, "less text than"),
        (T5, {"corruption": 0.15, "max_length": [8, 16]}, "no buckets"),
        (BERT, {"tokenizer": hf_cases.tokenizer()}, "mask token"),
        (BERT, {"span_length": 2}, "is for a seq2seq"),
        (GPT2, {"corruption": 0.15}, "for seq2seq and masked"),
    ],
)
def test_pre_training_that_cannot_work_is_refused(model, keys, problem):
    with pytest.raises(InputError, match=problem):
        load(model, corpus(), **keys)


@pytest.mark.parametrize("model", [T5, BERT], ids=["spans", "masking"])
def test_a_model_learns_from_raw_text(model):
    corpus("corpus/train.txt", ["w3 w4 w5"] * 200)
    write_jsonl("corpus/val.jsonl", text=["w3 w4 w5"] * 20)
    data = dict(recipe(model, "corpus", corruption=0.2).data)
    keys = {"optimizer": {"lr": 0.02}, "batch_size": 4, "cores": 2, "max_steps": 30}
    result = Trainer(model=model, data=data, capture=True, num_workers=0, **keys).fit()
    assert result.metrics["val_loss"] < 1.5  # Guessing among the 40 tokens gives 3.7.


def test_a_tokenizer_with_a_closed_vocabulary_and_no_unknown_token():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"END": 0, "AC": 1, "GT": 2}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="END")
    data = load(GPT2, corpus(texts=["AC GT GT"]), tokenizer=tokenizer)
    assert tokens(data.train) == [[1, 2, 2, 0]]
