"""Chats from Python, or by way of Arrow, give the tokens that their JSON lines give."""

import chat_cases
import pytest
import torch
from chat_cases import LLAMA_MODEL, TEMPLATES, chat, load, shown, write_lines

from xlatrain.data.sources.load import load_data
from xlatrain.errors import InputError
from xlatrain.recipe.loading import make_recipe

datasets = pytest.importorskip("datasets")
TEMPLATE = "{{ tools | tojson if tools }}" + TEMPLATES["chatml"]


def calling(name):
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": {name: 1}}}]}
    return {"messages": [*chat("a"), call], "tools": [{"properties": {name: {"type": "number"}}}]}


LINES = [calling("x"), calling("y"), {"messages": chat("a", "b"), "system": "Z"}]
PADDED = [dict.fromkeys(["text", "tools", "system"]) | line for line in LINES]


def load_given(data, model=LLAMA_MODEL, **keys):
    keys = {"name": data, "tokenizer": chat_cases.tokenizer(TEMPLATE)} | keys
    recipe = make_recipe(model=model, data=keys)
    return load_data(recipe.data, 0, model=recipe.model)


def by_arrow():
    pyarrow = pytest.importorskip("pyarrow")
    return datasets.Dataset(pyarrow.Table.from_pylist(PADDED))


def exported(data, name):
    (data.to_parquet if name.endswith("parquet") else data.to_json)(name)
    return load(name, TEMPLATE)


FORMS = {
    "list": lambda: load_given(LINES),
    "data set": lambda: load_given(by_arrow()),
    "formatted": lambda: load_given(by_arrow().with_format("numpy")),
    "function": lambda: load_given(by_arrow),
    "loaded": lambda: load_given(
        datasets.Dataset.from_json(write_lines("b.jsonl", LINES), cache_dir=".")
    ),
    "model object": lambda: load_given(by_arrow(), chat_cases.save_model("base")),
    "exported": lambda: exported(by_arrow(), "b.jsonl"),
    "parquet": lambda: exported(by_arrow(), "b.parquet"),
    "loaded parquet": lambda: exported(
        datasets.Dataset.from_json(write_lines("b.jsonl", LINES), cache_dir="."), "b.parquet"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_examples(form):
    expected = list(map(shown, load(LINES, TEMPLATE).train))
    assert '«{"y": 1}<|im_end|>»' in expected[1]
    assert list(map(shown, FORMS[form]().train)) == expected


def test_rows_that_are_tokenised_already_are_used_as_they_are():
    data, notices = by_arrow().add_column("input_ids", [[3, 4]] * 3), []
    recipe = make_recipe(model=LLAMA_MODEL, data={"name": data, "max_length": 8})
    splits = load_data(recipe.data, 0, notice=notices.append, model=recipe.model)
    assert splits.train[0]["input_ids"].tolist() == [3, 4]
    assert "Unused: data.max_length" in notices[0]


def test_the_keys_of_text_apply_and_splits_are_kept():
    keys = {"pack": True, "max_length": 200, "val_fraction": 0.3}
    ours, theirs = load_given(by_arrow(), **keys), load(LINES, TEMPLATE, **keys)
    torch.testing.assert_close([*ours.train, *ours.val], [*theirs.train, *theirs.val])
    both = datasets.DatasetDict(train=by_arrow().select([0, 1]), test=by_arrow().select([2]))
    splits = load_given(both)
    assert shown(splits.val[0]) == shown(load(LINES, TEMPLATE).train[2])
    assert splits.test_split == "the split 'test'"
    splits = load_given(both, val_fraction=0.5)
    assert (len(splits.train), len(splits.val), splits.test_split) == (1, 1, None)


@pytest.mark.parametrize(
    ("data", "keys", "problem"),
    [
        (lambda: [*LINES, {"messages": chat("a")}], {}, "The training data, row 3: there is no"),
        (lambda: by_arrow().to_iterable_dataset(), {}, "a stream of text is not tokenised"),
        (lambda: LINES, {"flip": True}, "flip has no effect with text"),
    ],
)
def test_what_cannot_be_read_is_refused(data, keys, problem):
    with pytest.raises(InputError, match=problem):
        load_given(data, **keys)
