"""Text that already holds its special tokens gets none of them twice."""

import chat_cases
import hf_cases
import pytest
import tokenizers
from chat_cases import chat, load, prompt_ids, shown, sides, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

from xlatrain.data.sources.text.loading import load_texts
from xlatrain.data.splits import Splits
from xlatrain.errors import InputError

FAMILIES = ["chatml", "gemma", "mistral"]
BERT = hf_cases.BERT | {"vocab_size": 40}


def with_start(family):
    return "<s>" + chat_cases.TEMPLATES[family].removeprefix("<s>")


def formatted(family, messages, is_prompt=False):
    tokenizer = chat_cases.tokenizer(with_start(family))
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_prompt)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_formatted_chat_has_the_tokens_of_its_messages(family):
    text, prompt = formatted(family, chat("a", "b")), formatted(family, chat("a"), True)
    answer, template = text.removeprefix(prompt), with_start(family)
    assert shown(load([{"text": text}], template).train[0]) == f"«{text}»"
    for is_chat in (False, True):
        notices, line = [], {"prompt": prompt, "completion": answer}
        splits = load([line], template, notices, chat=is_chat)
        assert shown(splits.train[0]) == f"{prompt}«{answer}»"
        assert not any("template" in notice for notice in notices)
        line = {"prompt": prompt, "chosen": "<s>" + answer, "rejected": "c"}
        pair = load([line], template, preferences=True, chat=is_chat).train[0]
        assert sides(pair) == [f"{prompt}«{answer}»", f"{prompt}«c</s>»"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_formatted_prompt_is_answered_as_it_stands(family):
    tokenizer, prompt = chat_cases.tokenizer(with_start(family)), formatted(family, chat("a"), True)
    expected = [tokenizer.apply_chat_template(chat("a"), add_generation_prompt=True).input_ids]
    assert prompt_ids(Splits([], tokenizer=tokenizer), [prompt]) == expected
    for line in ({"text": "a"}, {"messages": chat("a", "b")}):
        assert prompt_ids(load([line], with_start(family)), [prompt]) == expected


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.lists(st.tuples(st.booleans(), st.text("ab", min_size=1, max_size=8), st.booleans())))
def test_marked_and_bare_texts_mix_and_are_cut_alike(parts):
    parts = [(False, "a", False), *parts]
    lines = [{"text": "<s>" * start + text + "</s>" * end} for start, text, end in parts]
    expected = ["«" + "".join(["<s>", *text, "</s>"][:6]) + "»" for _, text, _ in parts]
    assert list(map(shown, load(lines, max_length=6).train)) == expected


def test_a_formatted_call_of_a_tool_keeps_its_own_end():
    text = "<s>2025<|head|>assistant<|/head|>{}<|eom_id|>"
    assert shown(load([{"text": text}], "llama3").train[0]) == f"«{text}»"


def test_a_prompt_keeps_the_end_token_that_it_spells_out():
    assert shown(load([{"prompt": "a</s>", "completion": "b"}]).train[0]) == "<s>a</s>«b</s>»"


def test_an_answer_that_ends_its_own_turn_is_ended_once():
    example = load([{"messages": chat("a", "b</s>\n")}], "mistral").train[0]
    assert shown(example) == "<s>[INST]a[/INST]«b</s>»"


def test_a_start_token_alone_does_not_make_a_prompt_a_chat():
    splits = load([{"prompt": "<s>a", "completion": "b"}], "mistral", chat=True)
    assert shown(splits.train[0]) == "<s>[INST]a[/INST]«b</s>»"
    assert prompt_ids(splits, ["<s>a"]) == prompt_ids(splits, ["a"])


def test_a_formatted_message_is_not_formatted_again():
    with pytest.raises(InputError, match="line 1: this is already in the model's format"):
        load([{"messages": chat("<s>[INST]a[/INST]", "b")}], "mistral")


@pytest.mark.parametrize("order", [1, -1])
def test_formatted_prompts_and_others_do_not_mix_as_chats(order):
    lines = [{"prompt": prompt, "completion": "b"} for prompt in ("a", "<s>[INST]a[/INST]")]
    with pytest.raises(InputError, match=r"line 2: .*chat template"):
        load(lines[::order], "mistral", chat=True)


def berts_tokenizer():
    tokenizer = hf_cases.tokenizer(ends=False)
    roles = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
    tokenizer.add_special_tokens(roles)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", tokenizer.cls_token_id), ("[SEP]", tokenizer.sep_token_id)],
    )
    return tokenizer


@pytest.mark.parametrize(
    ("name", "bare", "marked"),
    [
        ("hf_classifier", {"text": "w3 " * 9, "label": 1}, {"text": f"[CLS] {'w3 ' * 9}[SEP]\n"}),
        ("hf_classifier", {"a": "w3", "b": "w4", "y": 1}, {"a": "[CLS] w3 [SEP]", "b": "w4 [SEP]"}),
        ("hf_seq2seq", {"text": "w3", "to": "w4"}, {"text": "w3 [SEP]", "to": "[CLS] w4 [SEP]"}),
        ("hf_masked_lm", {"text": "w3 w4 w5 w6"}, {"text": "[CLS] w3 w4 w5 w6 [SEP]"}),
        (
            "hf_token_classifier",
            {"tokens": ["w3", "w4"], "tags": ["A", "B"]},
            {"tokens": ["[CLS]", "w3", "w4", "[SEP]"], "tags": ["X", "A", "B", -100]},
        ),
    ],
)
def test_other_models_read_marked_text_as_they_read_bare_text(name, bare, marked):
    model = {"name": name, "args": hf_cases.T5 | {"vocab_size": 40} if "seq2" in name else BERT}
    keys = {"model": model, "tokenizer": berts_tokenizer(), "fields": [*bare], "max_length": 6}

    def read(line):
        data = load([line], **keys).train
        example = data.rows[0] if name == "hf_masked_lm" else data[0]
        return {key: values.tolist() for key, values in example.items()}

    assert read(bare | marked) == read(bare)


def test_a_marked_text_is_predicted_for_as_a_bare_one():
    tokenizer, model = berts_tokenizer(), {"name": "hf_classifier", "args": BERT}
    keys = {"model": model, "tokenizer": tokenizer, "max_length": 4}
    recipe = chat_cases.recipe_for(write_lines("a.jsonl", []), **keys)
    examples = load_texts(["[CLS] w3 w4 [SEP]", "w3 w4"], recipe.data, recipe.model)
    assert [e["input_ids"].tolist() for e in examples] == [tokenizer("w3 w4").input_ids] * 2
