"""Reading prompts and references as training read them, scoring answers, and writing them."""

import csv
import json
import sys
from pathlib import Path

import chat_cases
import pytest
import torch
import transformers
from chat_cases import chat, encoder_of, load, prompt_ids, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from xlatrain.data.sources.text.prompts import is_one_prompt, read_given
from xlatrain.data.sources.text.textfiles import read_records
from xlatrain.errors import InputError
from xlatrain.recipe.loading import make_recipe
from xlatrain.recipe.schema import Generate
from xlatrain.reporting.predictions import write_table
from xlatrain.training.evaluation.answering.batches import Example
from xlatrain.training.evaluation.scoring.from_text import TextScorer

FORMS = {
    "messages": lambda q, a: {"messages": chat("x", "y", q, a), "system": "s"},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "alpaca": lambda q, a: {"instruction": "do", "input": q, "output": a},
}
ANSWERS = ("completion", "output")


def examples(splits):
    count, read = splits.val_records
    return [encoder_of(splits).example(record) for record in read(list(range(count)))]


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_held_out_example_is_split_where_its_last_labels_start(form, is_chat):
    lines = [FORMS[form](f"q{n}", f"a{n}") | {"weight": int(n % 3 > 0)} for n in range(12)]
    splits = load(lines, chat=is_chat, val_fraction=0.5)
    found = examples(splits)
    assert len(found) == len(splits.val) == 4
    for prompt, example in zip(found, splits.val, strict=False):
        before, _, answer = chat_cases.shown(example).rpartition("«")
        assert splits.tokenizer.decode(prompt.ids) == before.replace("«", "").replace("»", "")
        assert answer.startswith(prompt.reference + "<")
        # The same record gives that prompt in a file of prompts, with its answer or without.
        line = lines[int(prompt.reference[1:])]
        bare = {name: value for name, value in line.items() if name not in ANSWERS}
        assert prompt_ids(splits, [line, bare]) == [prompt.ids] * 2


def test_a_reference_is_whole_where_training_cuts_or_packs_it():
    write_lines("train.jsonl", [{"prompt": "a", "completion": "b"}] * 3)
    write_lines("val.jsonl", [{"prompt": "q", "completion": c} for c in ("long" * 9, "c</s>")])
    splits = load(".", max_length=8, pack=True)
    assert [each.reference for each in examples(splits)] == ["long" * 9, "c"]


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_reference_loses_the_special_tokens_that_an_answer_loses(is_chat):
    write_lines("train.jsonl", [{"prompt": "a", "completion": "b"}] * 3)
    write_lines("val.jsonl", [{"prompt": "q", "completion": c} for c in ("a<|eot_id|>b", "a , b")])
    assert [each.reference for each in examples(load(".", chat=is_chat))] == ["ab", "a , b"]


@pytest.mark.parametrize(
    ("family", "end"), [("chatml", "<|im_end|>"), ("llama3", "<|eot_id|>"), ("plain", "</s>")]
)
def test_an_answer_ends_where_the_template_ends_a_turn(family, end):
    ends = encoder_of(load([{"messages": chat("a", "b")}], family)).end_tokens
    assert set(ends) == {chat_cases.IDS["</s>"], chat_cases.IDS[end]}


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ({"prompt": " "}, "the prompt is empty"),
        ({"prompt": None}, "the prompt is empty"),
        ({"messages": chat("", "b", system="s")}, "the prompt is empty"),
        ({"prompt": "a" * 200}, "the prompt has 2.. tokens, but .* 100 at most"),
        ({"prompt": chat("a", "b")}, "this ends with the assistant's message"),
        ({"question": "a"}, "there is no field 'messages'"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_line(line, problem):
    encoder = encoder_of(load([{"messages": chat("a", "b")}]))
    with pytest.raises(InputError, match=f"p.jsonl, line 2: {problem}"):
        list(map(encoder.prompt, read_records(write_lines("p.jsonl", [{"Text": "a"}, line]))))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\ufeffa, b\r\n\r\nc, d\r\n"),
        ("p.csv", 'prompt\n"a, b"\n"c, d"\n'),
        ("p.csv", "My prompts;\nID;Prompt\n1;a, b\n;\n2;c, d\n"),
        ("p.json", json.dumps([{"messages": chat("a, b")}, {"messages": chat("c, d", "e")}])),
    ],
)
def test_a_file_of_prompts_is_read_however_it_was_saved(name, text):
    splits = load([{"messages": chat("a", "b")}])
    Path(name).write_bytes(text.encode())
    found = [encoder_of(splits).prompt(record).ids for record in read_records(name)]
    assert found == prompt_ids(splits, ["a, b", "c, d"])


def test_prompts_from_python_are_told_from_one_prompt_and_from_tokens():
    import datasets
    import pandas as pd

    assert [is_one_prompt(p) for p in ("a", chat("a"), ["a"], [chat("a")])] == [1, 1, 0, 0]
    table = datasets.Dataset.from_dict({"prompt": ["a", "b"]})
    frame = pd.DataFrame({"prompt": ["a", "b"]}, index=[1, 0])
    for prompts in (["a", "b"], iter("ab"), table, table["prompt"], frame, frame["prompt"]):
        assert [record.fields["prompt"] for record in read_given(prompts, False)] == ["a", "b"]
    tokens = [{"input_ids": [3]}]
    assert read_given(tokens, False) is tokens
    with pytest.raises(InputError, match="strings or chats, and no PosixPath"):
        read_given(Path("prompts.txt"), False)


def test_a_tokenised_example_is_split_at_its_last_run_of_labels():
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**chat_cases.LLAMA)
    )

    def split(**columns):
        tensors = {name: torch.tensor(row) for name, row in columns.items()}
        return Example((0, 0, 0), 7, tensors).prompt_and_reference(model)

    ids, mask = [0, 3, 4, 5, 6, 7, 8], [0, 1, 1, 1, 1, 1, 1]
    expected = [3, 4, 5], [6, 7]
    assert split(input_ids=ids, attention_mask=mask, loss_mask=[0, 0, 1, 0, 1, 1, 0]) == expected
    with pytest.raises(InputError, match=r"Example 7: .* needs a prompt"):
        split(input_ids=ids, labels=ids)
    model.generation_config.pad_token_id = 0
    assert Example((0, 0, 0), 7, {"input_ids": torch.tensor(ids)}).whole(model) == ids[1:]


@pytest.mark.parametrize(
    ("section", "problem"),
    [
        ({"metrics": ["ROUGE"]}, "rouge scores generated answers. Set eval.generate: true"),
        ({"metrics": ["wer"], "generate": {"return_tensors": True}}, "wer scores text"),
        ({"generate": {"num_beams": 4}}, "num_beams: there is no such key"),
        ({"generate": {"args": {"num_return_sequences": 2}}}, "one answer"),
        ({"generate": True, "max_new_tokens": 4}, "set eval.generate.max_new_tokens"),
    ],
)
def test_settings_that_do_not_fit_are_refused(section, problem):
    with pytest.raises(InputError, match=problem):
        make_recipe(model="mlp", data="digits", eval=section)


def test_a_bad_keyword_is_named():
    with pytest.raises(InputError, match=r"^top_p: expected a number from 0 to 1, not 7"):
        Generate.of({"top_p": 7})


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jiwer", None)
    with pytest.raises(InputError, match=r"wer needs .* 'xlatrain\[text-metrics\]'"):
        TextScorer({"wer": "wer"}, print)


def test_rouge_says_when_it_cannot_read_the_language():
    notes = []
    scores = TextScorer({"rouge": "rouge"}, notes.append).score(["привет"], ["привет"])
    assert scores["val_rouge"] == 0
    assert "reads only the letters a to z" in notes[0]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.text('a=+@;,"\r\n\t '))
def test_any_answer_stays_one_cell_of_text(text):
    write_table(Path("out.csv"), iter([[text, "end"]]), lambda note: None, quote_all=True)
    with Path("out.csv").open(newline="") as file:
        ((cell, _),) = csv.reader(file)
    assert cell.removeprefix("'") == text
    assert not cell.lstrip().startswith("=")
