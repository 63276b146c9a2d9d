"""All that a data set means to be learned reaches the labels, and nothing else does."""

import json
from pathlib import Path

import chat_cases
import hf_cases
import pytest
import torch
from chat_cases import TEMPLATES, chat, load, shown, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.streams.huggingface import drop_unused_columns
from xlatrain.data.sources.text.omissions import omitted_key
from xlatrain.errors import InputError
from xlatrain.hf.objective import OwnLoss
from xlatrain.recipe.loading import make_recipe

CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oslo"}}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "14:05"}
WITH_TOOLS = "{{ tools | tojson if tools }}" + TEMPLATES["chatml"].replace(".arguments", "")
WITHOUT_CALLS = TEMPLATES["chatml"].replace("if m.tool_calls", "if false")


def answer(text="b", **keys):
    return {"role": "assistant", "content": text} | keys


def trained(example):
    return [part.partition("»")[0] for part in shown(example).split("«")[1:]]


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        (WITHOUT_CALLS, [*chat("a"), CALLING], "'tool_calls' of message 2"),
        (WITHOUT_CALLS, [*chat("a"), answer("", function_call=CALL["function"])], "'tool_calls'"),
        ("chatml", [*chat("a"), CALLING], "'tool_calls' of message 2"),  # It writes no name.
        (WITH_TOOLS, [*chat("a"), answer(tool_calls=[CALL, {"function": {"name": "z"}}])], "'tool"),
        (
            "llama3",
            [*chat("a"), answer("Wait.", tool_calls=[{"function": {"arguments": {}}}])],
            "'con",
        ),
        ("chatml", [*chat("a"), answer("4", reasoning_content="Two and two.")], "'reasoning_con"),
        ("thinking", [*chat("a"), answer(thought="hm")], "'thought' of message 2"),
        (
            "thinking",
            [*chat("a"), answer(reasoning_content="hm"), *chat("c", "d")],
            "a line of its",
        ),
        (
            TEMPLATES["chatml"].replace("m.content", "m.content.split('</think>')[-1]"),
            chat("a", "<think>hm</think>b"),
            "'content' of message 2",
        ),
        ("mistral", chat("a", "b", system="b"), "system's 'content' in message 1"),
        ("mistral", [*chat("a"), RESULT, answer("At 14:05.")], "tool's 'content' in message 2"),
        (WITHOUT_CALLS, [*chat("a"), CALLING | {"weight": 0}, RESULT, answer()], "'tool_calls' in"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_a_template_leaves_out_is_refused(template, messages, lost):
    root = write_lines("a.jsonl", [{"messages": chat("a", "b")}, {"messages": messages}])
    for _ in ("tokenised", "cached"):
        with pytest.raises(InputError, match=f"line 2: the chat template leaves out .*{lost}"):
            load(root, template)


def test_tools_that_neither_the_template_nor_the_system_message_names_are_refused():
    line = {"tools": [CALL], "messages": chat("a", "tide")}
    with pytest.raises(InputError, match="leaves out the tool 'tide'"):
        load([line])
    assert trained(load([line | {"system": "Use tide."}]).train[0]) == ["tide<|im_end|>"]


def test_the_thoughts_of_a_turn_that_is_not_learned_may_be_left_out():
    messages = [*chat("a"), answer(reasoning_content="x", weight=0), *chat("c")]
    line = {"messages": [*messages, answer("d", reasoning_content="y", source="a book")]}
    assert trained(load([line], "thinking").train[0]) == ["(y)d<|im_end|>"]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.dictionaries(st.text(), st.text() | st.integers() | st.none() | st.floats()), st.booleans()
)
def test_a_call_that_is_written_as_json_is_not_taken_to_be_left_out(arguments, is_ascii):
    call = {"name": "f", "arguments": arguments}
    message = answer("", tool_calls=[{"id": "call_1", "type": "function", "function": call}])
    assert omitted_key(message, json.dumps(call, ensure_ascii=is_ascii)) is None


def test_a_run_that_has_begun_is_told_and_not_refused():
    root = write_lines("a.jsonl", [{"messages": [*chat("a"), answer(reasoning="hm")]}])
    recipe, notices = chat_cases.recipe_for(root), []
    splits = load_data(recipe.data, 0, notice=notices.append, model=recipe.model, is_new=False)
    assert trained(splits.train[0]) == ["b<|im_end|>"]
    assert "'reasoning' of message 2" in notices[0]


def test_a_call_is_found_by_a_template_that_takes_a_result_only_after_one():
    check = "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('') }}"
    template = WITH_TOOLS.replace("<|im_start|>{{", check + "{% endif %}<|im_start|>{{")
    example = load([{"messages": [*chat("a"), CALLING, RESULT, answer()]}], template).train[0]
    assert trained(example) == [json.dumps(CALL["function"]) + "<|im_end|>", "b<|im_end|>"]


def test_sharegpts_tool_turns_are_calls_and_results():
    call = json.dumps(CALL["function"])
    turns = {"human": "a", "function_call": call, "observation": "14:05", "gpt": "b"}
    line = {"conversations": [{"from": who, "value": text} for who, text in turns.items()]}
    assert trained(load([line], WITHOUT_CALLS).train[0]) == [f"{call}<|im_end|>", "b<|im_end|>"]
    line["tools"] = json.dumps([{"name": "tide"}])
    tools = [{"type": "function", "function": {"name": "tide"}}]
    example = load([line], WITH_TOOLS, max_length=256).train[0]
    assert trained(example) == [f"{call}<|im_end|>", "b<|im_end|>"]
    assert shown(example).replace("«", "").replace("»", "") == chat_cases.tokenizer(
        WITH_TOOLS
    ).apply_chat_template(
        [*chat("a"), CALLING | {"content": ""}, RESULT, answer()], tools, tokenize=False
    )
    line["conversations"][1]["value"] = "tide()"
    with pytest.raises(InputError, match="message 2 of 'conversations' must hold a call"):
        load([line], WITH_TOOLS)


@pytest.mark.parametrize(
    ("key", "no", "yes"),
    [
        ("weight", 0.0, 1),
        ("train", False, True),
        ("train", "false", None),
        ("training", False, True),
        ("loss", False, True),
        ("loss_weight", 0.0, 1.0),
        ("step_loss_mask", 0, 1),
        ("masked", True, False),
    ],
)
def test_a_marked_turn_is_read_and_not_learned(key, no, yes):
    messages = [*chat("a"), answer("b", **{key: no}), *chat("c"), answer("d", **{key: yes})]
    notices = []
    (example,) = load([{"messages": m} for m in (messages[:2], messages)], "mistral", notices).train
    assert shown(example) == "<s>[INST]a[/INST]b</s>[INST]c[/INST]«d</s>»"
    assert notices[0].startswith("1 of 2 examples are marked as not to be learned")


@pytest.mark.parametrize(
    ("line", "key"),
    [
        (lambda text: {"prompt": "a", "completion": text}, "label"),
        (lambda text: {"prompt": chat("a"), "completion": [answer(text)]}, "label"),
        (lambda text: {"messages": chat("a", text)}, "label"),
        (lambda text: {"instruction": "a", "output": text}, "kto_tag"),
        (lambda text: {"messages": chat("a", text)}, "weight"),
    ],
)
def test_a_record_that_is_marked_as_bad_is_left_out(line, key):
    lines = [line("bad") | {key: False}, line("good") | {key: True}]
    assert list(map(trained, load(lines, "mistral").train)) == [["good</s>"]]
    with pytest.raises(InputError, match="Every example of a split is marked"):
        load(lines[:1], "mistral")


def test_a_spreadsheet_marks_records_too_but_a_texts_class_is_no_mark():
    Path("a.csv").write_text("Prompt,Completion,Label\na,bad,FALSE\na,good,TRUE\n")
    assert list(map(trained, load("a.csv").train)) == [["good</s>"]]
    assert len(load([{"text": "a", "label": label} for label in (0, False)]).train) == 2


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (answer(weight=0.5), "has the weight 0.5"),
        (answer(train_detail=[{"begin_offset": 0, "end_offset": 0, "train": False}]), "in part"),
        (answer([{"type": "text", "text": "b", "train": False}]), "in part"),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused(message, problem):
    with pytest.raises(InputError, match=f"line 1: message 2 .*{problem}"):
        load([{"messages": [*chat("a"), message]}])


@pytest.mark.parametrize(
    ("first", "more", "problem"),
    [
        ({"prompt": "a", "completion": "b"}, {"label": 0}, "may be a class"),
        ({"text": "a"}, {"completion_mask": [0, 1]}, "completion_mask marks tokens"),
        ({"text": "a"}, {"messages": [answer(weight=0)]}, "mark turns"),
        ({"text": "a"}, {"target": "b"}, "has a 'target'"),
        ({"instruction": "a", "input": "", "output": "b"}, {"system": "Z"}, "'system' would be"),
        ({"instruction": "a", "input": "", "output": "b"}, {"history": [[*"ab"]]}, "'history' wo"),
    ],
)
def test_a_field_that_matters_is_passed_over_only_on_purpose(first, more, problem):
    with pytest.raises(InputError, match=f"line 2: .*{problem}"):
        load([first, first | more])
    assert len(set(map(shown, load([first, first | more], fields=[*first]).train))) == 1


def test_an_example_is_cut_only_to_a_length_that_the_recipe_gives():
    lines = [{"messages": chat("a", "b" * 200)}]
    with pytest.raises(InputError, match="1 of 1 examples are longer than the default of 128"):
        load(lines)
    assert load(lines, max_length=128).train[0]["attention_mask"].sum() == 128


@pytest.mark.parametrize("has_labels", [False, True])
def test_the_masks_of_a_tokenised_data_set_decide_its_loss(has_labels):
    datasets = pytest.importorskip("datasets")
    model, ids = hf_cases.causal_model("llama"), [3, 4, 5, 6, 7]
    row = {"input_ids": ids, "completion_mask": [0, 0, 1, 1, 1], "assistant_masks": [0, 1, 1, 0, 1]}
    data = datasets.Dataset.from_list([row | {"labels": ids} if has_labels else row])
    recipe = make_recipe(model=model, data=data)
    splits = load_data(recipe.data, 0, model=recipe.model)
    drop_unused_columns(splits, model)
    loss = OwnLoss(recipe)(model, torch.utils.data.default_collate([splits.train[0]]))["loss"]
    labels = torch.tensor([[-100, -100, 5, -100, 7]])
    torch.testing.assert_close(loss, model(torch.tensor([ids]), labels=labels).loss)
