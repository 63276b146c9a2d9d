"""Chats and preference pairs: their tokens, their labels, and how they are packed."""

import csv
import json
from pathlib import Path

import chat_cases
import hf_cases
import numpy as np
import pytest
import torch
import transformers
from chat_cases import chat, load, recipe_for, shown, sides, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from xlatrain.data.sources.text.loading import example_batch
from xlatrain.data.sources.text.packing import best_fit
from xlatrain.errors import InputError

HI = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (
            "chatml",
            "<|im_start|>system\nZ<|im_end|>\n<|im_start|>user\na<|im_end|>\n"
            "<|im_start|>assistant\n«a <|im_end|>»\n<|im_start|>user\nc<|im_end|>\n"
            "<|im_start|>assistant\n«d<|im_end|>»\n",
        ),
        (
            "llama3",
            "<s>2025<|head|>system<|/head|>\n\nZ<|eot_id|><|head|>user<|/head|>\n\na<|eot_id|>"
            "<|head|>assistant<|/head|>\n\n«a<|eot_id|>»<|head|>user<|/head|>\n\nc<|eot_id|>"
            "<|head|>assistant<|/head|>\n\n«d<|eot_id|>»",
        ),
        (
            "gemma",
            "<s><turn>user\na</turn>\n<turn>model\n«a</turn>»\n<turn>user\nc</turn>\n"
            "<turn>model\n«d</turn>»\n",
        ),
        ("mistral", "<s>[INST]a[/INST]«a </s>»[INST]c[/INST]«d</s>»"),
        (
            "thinking",
            "<|im_start|>system\nZ<|im_end|>\n<|im_start|>user\na<|im_end|>\n"
            "<|im_start|>assistant\n«a <|im_end|>»\n<|im_start|>user\nc<|im_end|>\n"
            "<|im_start|>assistant\n«(hm)d<|im_end|>»\n",
        ),
        ("plain", "system:Z ##\nuser:a ##\nassistant:«a  ##»\nuser:c ##\nassistant:«d ##\n</s>»"),
    ],
    ids=lambda value: value if value in chat_cases.TEMPLATES else "text",
)
def test_the_labels_are_the_assistants_turns_with_their_end_tokens(family, expected):
    messages = chat("a", "a ", "c", "d", system=None if family in ("gemma", "mistral") else "Z")
    messages[-1]["reasoning_content"] = "hm" if family == "thinking" else None
    assert shown(load([{"messages": messages}], family).train[0]) == expected


@settings(derandomize=True, deadline=None, max_examples=8)
@given(
    st.lists(st.sampled_from(["", " a\n", "assistant\n", "<|im_end|>b"]), min_size=2, max_size=5)
)
def test_the_labels_are_those_of_a_template_that_marks_them(texts):
    marked = chat_cases.TEMPLATES["chatml"].replace(
        "{{ m.content }}",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}",
    )
    marked = marked.replace("{% endif %}<|im_end|>\n", "{% endif %}{{ '\n' }}")
    theirs = chat_cases.tokenizer(marked).apply_chat_template(
        chat(*texts), return_assistant_tokens_mask=True
    )
    for template in ("chatml", marked):
        ours = load([{"messages": chat(*texts)}], template).train[0]
        real = ours["attention_mask"].bool()
        assert ours["input_ids"][real].tolist() == theirs["input_ids"]
        assert (ours["labels"][real] != -100).int().tolist() == theirs["assistant_masks"]


@pytest.mark.parametrize(("family", "end"), [("chatml", "<|im_end|>"), ("llama3", "<|eom_id|>")])
def test_a_call_of_a_tool_is_trained_on_and_its_result_is_not(family, end):
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"x": 1}'}}]}
    messages = [*chat("a"), call, {"role": "tool", "content": "r"}, chat("", "b")[1]]
    text = shown(load([{"messages": messages}], family).train[0])
    trained = [part.partition("»")[0] for part in text.split("«")[1:]]
    assert trained == ['{"x": 1}' + end, "b" + end.replace("eom", "eot")]


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ({"messages": chat("hi", "é")}, {}),
        ({"messages": chat("hi", "e\u0301"), "text": "other"}, {"chat": True}),
        ({"talk": chat("hi", "é")}, {"fields": "talk"}),
        ({"messages": json.dumps(chat("hi", "é"))}, {}),
        ({"messages": chat([{"type": "text", "text": "hi"}], "é")}, {}),
        ({"conversations": [{"from": "Human", "value": "hi"}, {"from": "gpt", "value": "é"}]}, {}),
        ({"prompt": chat("hi"), "completion": chat("", "é")[1:]}, {}),
        ({"prompt": "hi", "completion": "é"}, {"chat": True}),
        ({"instruction": "hi", "input": "", "output": "é", "text": "other"}, {"chat": True}),
        ({"Instruction": "", "Input": "hi", "Output": "é"}, {"chat": True}),
        ({"q": "hi", "a": "é"}, {"chat": True, "fields": ["q", "a"]}),
    ],
)
def test_each_form_of_a_line_gives_the_same_chat(line, keys):
    assert shown(load([line], **keys).train[0]) == f"{HI}«é<|im_end|>»\n"


def calling(arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}
    return {"messages": [*chat("a"), call], "tools": [{"parameters": dict.fromkeys(arguments, 0)}]}


def test_parquet_gives_a_tool_and_its_call_no_keys_of_another():
    pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    lines = [calling({"x": [1, None]}), calling({"y": {"z": ""}})]
    parquet.write_table(pyarrow.Table.from_pylist(lines), "a.parquet")
    template = "{{ tools | tojson }}" + chat_cases.TEMPLATES["mistral"].replace(
        "{{ m.content }}</s>", "{{ m.content or m.tool_calls[0].function.arguments | tojson }}</s>"
    )
    examples = load("a.parquet", template).train
    assert [shown(examples[0]), shown(examples[1])] == [
        '[{"parameters": {"x": 0}}]<s>[INST]a[/INST]«{"x": [1, null]}</s>»',
        '[{"parameters": {"y": 0}}]<s>[INST]a[/INST]«{"y": {"z": ""}}</s>»',
    ]


def test_a_null_argument_that_a_line_spells_out_is_kept():
    assert '«{"x": null}<|im_end|>»' in shown(load([calling({"x": None})]).train[0])


def test_messages_are_read_from_a_table():
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps(chat("hi", "yo"))]])
    assert shown(load("a.csv").train[0]) == f"{HI}«yo<|im_end|>»\n"


@pytest.mark.parametrize(
    "answer", ['[{"from": "Oslo"}]', '[{"value": 3}]', '[{"role": "user", "id": 7}]']
)
def test_an_answer_in_json_is_not_taken_for_messages(answer):
    line = {"prompt": "hi", "completion": answer}
    assert shown(load([line], chat=True).train[0]) == f"{HI}«{answer}<|im_end|>»\n"
    assert shown(load([line]).train[0]) == f"<s>hi«{answer}</s>»"


def test_messages_in_a_cell_may_start_with_any_key():
    prompt = json.dumps([{"name": "Kim", "role": "user", "content": "hi"}])
    example = load([{"prompt": prompt, "completion": "yo"}], chat=True).train[0]
    assert shown(example) == f"{HI}«yo<|im_end|>»\n"


def test_a_system_column_may_have_capitals_as_the_others_may():
    Path("a.csv").write_text("System,Prompt,Completion\nZ,hi,yo\n")
    expected = f"<|im_start|>system\nZ<|im_end|>\n{HI}«yo<|im_end|>»\n"
    assert shown(load("a.csv", chat=True).train[0]) == expected


def test_an_instruction_goes_through_the_template_only_if_asked():
    line, notices = {"instruction": "a", "input": "b", "output": "c", "system": "Z"}, []
    assert (
        shown(load([line], notices=notices, fields=[*line][:3]).train[0]) == "<s>a\n\nb\n\n«c</s>»"
    )
    assert "set data.chat: true" in notices[0]
    assert shown(load([line], "plain", chat=True).train[0]) == (
        "system:Z ##\nuser:a\n\nb ##\nassistant:«c ##\n</s>»"
    )


@pytest.mark.parametrize("spell", [list, json.dumps])
def test_an_instructions_history_comes_before_it(spell):
    line = {"instruction": "c", "output": "d", "system": "Z"}
    lines = [line | {"history": spell(pairs)} for pairs in ([["a", "b"]], [])]
    assert list(map(shown, load(lines, "plain", chat=True).train)) == [
        "system:Z ##\nuser:a ##\nassistant:b ##\nuser:c ##\nassistant:«d ##\n</s>»",
        "system:Z ##\nuser:c ##\nassistant:«d ##\n</s>»",
    ]


@pytest.mark.parametrize("history", ["ab", ["ab"], [["a"]], [["a", 1]]])
def test_a_history_that_is_not_pairs_of_texts_is_refused(history):
    with pytest.raises(InputError, match=r"line 1: .*'history'"):
        load([{"instruction": "c", "output": "d", "history": history}], chat=True)


def test_answers_in_the_prompt_or_of_no_weight_are_not_trained_on():
    messages = chat("a", "b", "c", "d")
    split = load([{"prompt": messages[:3], "completion": "d"}], "mistral").train[0]
    messages[1]["weight"] = 0
    weighed = load([{"messages": messages}], "mistral").train[0]
    assert shown(split) == shown(weighed) == "<s>[INST]a[/INST]b</s>[INST]c[/INST]«d</s>»"


def test_another_template_is_not_given_the_cached_tokens():
    root = write_lines("a.jsonl", [{"messages": chat("a", "b")}])
    assert shown(load(root, "gemma").train[0]) != shown(load(root, "mistral").train[0])


@pytest.mark.parametrize("pack", [False, "apart"])
def test_examples_that_are_cut_or_left_with_no_label_are_counted(pack):
    lines = [{"messages": chat(*texts)} for texts in (["a", "b"], ["a", "b" * 9], ["a" * 9, "b"])]
    root = write_lines("a.jsonl", lines)
    for _ in ("tokenised", "cached"):
        notices = []
        load(root, "mistral", notices, max_length=8, pack=pack)
        assert notices[0].startswith("2 of 3 examples were too long")
        assert notices[1].startswith("1 of 3 examples have no label")


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("hello", "'messages' must be a JSON list"),
        ([], "not an empty one"),
        (["hello"], "message 1 of 'messages' is 'hello', and not an object"),
        ([{"content": "a"}], "message 1 of 'messages' has no role"),
        ([*chat("a"), {"role": "asistant", "content": "b"}], "Did you mean 'assistant'"),
        (chat("a", None), "message 2 of 'messages' needs text in quotes"),
        (chat("a", "\ud800"), "not a character"),
        (chat([{"type": "image"}], "b"), "a part that is not text"),
        (chat("a"), "no message of the assistant's"),
        (chat("a", "b", system="Z"), "the chat template does not take this: No system role"),
    ],
)
def test_a_bad_chat_is_named_by_file_and_line(messages, problem):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{problem}"):
        load([{"messages": chat("a", "b")}, {"messages": messages}], "gemma")


@pytest.mark.parametrize(
    ("line", "keys", "problem"),
    [
        ({"messages": chat("a", "b")}, {"family": None}, "Chats need a chat template"),
        ({"messages": chat("a", "b")}, {"family": "{{ 1 }}"}, "leaves out the assistant's"),
        ({"text": "a"}, {"chat": True}, "data.chat needs 'messages'"),
        ({"chosen": "a", "rejected": "b"}, {}, "with the dpo recipe"),
        ({"chosen": "a", "rejected": "b"}, {"preferences": True}, "no field 'prompt'"),
        ({"chosen": chat("a", "b"), "rejected": chat("c", "d")}, {"preferences": True}, "same pr"),
        ({}, {"chat": True, "model": {"name": "hf_seq2seq", "args": hf_cases.T5}}, "for causal"),
    ],
)
def test_data_that_does_not_suit_the_recipe_is_refused(line, keys, problem):
    with pytest.raises(InputError, match=problem):
        load([line], **keys)


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ({"prompt": chat("a", "b", "c"), "chosen": chat("", "y")[1:], "rejected": "no"}, {}),
        ({"chosen": chat("a", "b", "c", "y"), "rejected": chat("a", "b", "c", "no")}, {}),
        (
            {"q": "c", "A": chat("a", "b", "c", "y"), "B": chat("a", "b", "c", "no")},
            {"fields": [*"qAB"]},
        ),
    ],
)
def test_a_pair_of_chats_has_labels_on_the_last_answers(line, keys):
    prompt = "<s>[INST]a[/INST]b</s>[INST]c[/INST]"
    pair = load([line], "mistral", preferences=True, **keys).train[0]
    assert sides(pair) == [f"{prompt}«y</s>»", f"{prompt}«no</s>»"]


def test_a_pair_of_strings_is_plain_text_unless_it_is_asked_to_be_a_chat():
    lines = [
        {"prompt": "a", "chosen": " b", "rejected": " c"},
        {"chosen": "a b", "rejected": "a c"},
    ]
    for pair in load(lines, preferences=True).train:
        assert sides(pair) == ["<s>a« b</s>»", "<s>a« c</s>»"]
    pair = load(lines[:1], "mistral", preferences=True, chat=True).train[0]
    assert sides(pair) == ["<s>[INST]a[/INST]« b</s>»", "<s>[INST]a[/INST]« c</s>»"]


def test_pairs_stay_together_when_they_are_held_out_cut_and_padded():
    lines = [{"prompt": p, "chosen": "y" * len(p), "rejected": "n"} for p in ("a", "bb", "c" * 9)]
    notices = []
    splits = load(lines, notices=notices, preferences=True, max_length=[4, 8], val_fraction=0.3)
    found = {}
    for part in (splits.train, splits.val):
        for index in torch.arange(len(part)).split(1):
            batch = part.padded(index, index)
            found[tuple(sides({n: rows[0] for n, rows in batch.items()}))] = batch["labels"].shape
    assert found == {
        ("<s>a«y</s>»", "<s>a«n</s>»"): (1, 2, 4),
        ("<s>bb«yy</s>»", "<s>bb«n</s>»"): (1, 2, 8),
        ("<s>ccccccc", "<s>ccccccc"): (1, 2, 8),
    }
    assert notices[1].startswith("1 of 3 examples have no token that differs")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 12), min_size=1))
def test_no_row_overflows_and_no_two_would_fit_in_one(sizes):
    filled = np.sort(np.bincount(best_fit(np.array(sizes), 12), sizes))
    assert 0 < filled[0] <= filled[-1] <= 12
    assert len(filled) == 1 or filled[0] + filled[1] > 12


@pytest.mark.parametrize(
    "line",
    [
        {"messages": chat("a", "b")},
        {"prompt": "[INST]a[/INST]", "completion": "b"},
        {"text": "<s>[INST]a[/INST]b"},
    ],
)
def test_chats_and_prompts_are_always_packed_apart(line):
    (row,) = load([line] * 2, "mistral", pack=True, max_length=12).train
    assert row["position_ids"].tolist() == [*range(6)] * 2
    assert "attention_mask" not in row


def test_a_text_longer_than_a_row_is_split_and_no_label_crosses_a_boundary():
    rows = load([{"text": "abcdef"}, {"text": "g"}], pack="apart", max_length=6).train
    tokens = [*chat_cases.IDS]
    assert ["".join(tokens[i] for i in row["input_ids"]) for row in rows] == [
        "<s>abcde",
        "f</s><s>g</s></s>",
    ]
    assert rows[1]["position_ids"].tolist() == [0, 1, 0, 1, 2, 0]
    assert (rows[1]["labels"] != -100).tolist() == [False, True, False, True, True, False]


@pytest.mark.parametrize(
    "sizes",
    [
        {"model_type": "bloom", "hidden_size": 16, "n_layer": 1, "n_head": 2},
        {"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 1},
        {"model_type": "lfm2", "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    ],
    ids=lambda sizes: sizes["model_type"],
)
def test_a_model_that_ignores_the_positions_is_not_packed_apart(sizes):
    with pytest.raises(InputError, match="lets a row's examples see each other"):
        load([{"text": "a"}], pack="apart", model={"name": "hf_causal_lm", "args": sizes})


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["llama", "mistral", "mixtral", "qwen2", "qwen3_moe", "gemma3_text", "phi3", "gpt2"]
)
def test_popular_architectures_are_packed_apart_at_their_real_sizes(kind):
    model = {"name": "hf_causal_lm", "args": {"model_type": kind}}
    row = load([{"text": "a"}, {"text": "b"}], pack="apart", model=model, max_length=6).train[0]
    assert row["position_ids"].tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("keys", [{"preferences": True}, {"pack": "apart"}, {"pack": True}])
def test_an_example_batch_has_the_real_shapes(keys):
    line = {"prompt": "a", "completion": "b", "chosen": "b", "rejected": "c"}
    real = torch.utils.data.default_collate([load([line], **keys).train[0]] * 3)
    recipe = recipe_for("a.jsonl" if keys.get("pack") is True else "absent", **keys)
    made = example_batch(recipe.data, recipe.model, 3)
    assert {n: t.shape for n, t in made.items()} == {n: t.shape for n, t in real.items()}


@pytest.mark.slow
def test_a_real_tokenizers_labels_are_the_assistants_turns(chat_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    messages = chat("Hi!", "Héllo, 世界 🙂", "And?", " 12\n\nmore.\n")
    model = {"name": "hf_causal_lm", "config": chat_model}
    example = load([{"messages": messages}], model=model, tokenizer=None).train[0]
    ids, labels = example["input_ids"][example["attention_mask"].bool()], example["labels"]
    assert ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    # The template's last newline and the answer's first space are one token.
    trained = tokenizer.decode(labels[labels != -100]).replace("<|im_end|>\n", "<|im_end|>")
    assert trained == "Héllo, 世界 🙂<|im_end|> 12\n\nmore.\n<|im_end|>"
