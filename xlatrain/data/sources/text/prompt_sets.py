"""GRPO's data: prompts that come with no answer, and whatever columns the rewards need."""

import itertools
import json
from dataclasses import replace
from typing import Any, TypedDict

from xlatrain.data.holdout import hold_out
from xlatrain.data.io.files import Report
from xlatrain.data.sources.objects import resolve_objects
from xlatrain.data.sources.streams.huggingface import is_a
from xlatrain.data.sources.text import samples
from xlatrain.data.sources.text.in_memory import tables
from xlatrain.data.sources.text.loading import task_and_config
from xlatrain.data.sources.text.messages import holds_messages
from xlatrain.data.sources.text.prompts import PromptEncoder
from xlatrain.data.sources.text.textfiles import Record, find_files, is_plain
from xlatrain.data.sources.text.tokenising import records_in
from xlatrain.data.splits import PromptFormat, Splits
from xlatrain.data.weighting import with_sample_weights
from xlatrain.errors import InputError
from xlatrain.hf.library import load_tokenizer
from xlatrain.hf.models import CAUSAL_LM
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import Data, Model

_PICTURES = ("image", "images")


class PromptExample(TypedDict):
    """A prompt's tokens, and the prompt and the other columns as the data has them."""

    ids: list[int]
    prompt: Any
    columns: dict[str, Any]


def load_prompts(section: Data, model: Model, seed: int, progress: Report) -> Splits:
    """Each split as a list of `PromptExample`s. A column that a record lacks is None there."""
    task, config = task_and_config(model)
    if task != CAUSAL_LM:
        raise InputError("grpo is for Hugging Face's causal models.")
    if (source := section.tokenizer or config.name_or_path) == "":
        raise InputError("The model comes with no tokenizer. Set data.tokenizer.")
    tokenizer, (splits, test_split) = load_tokenizer(source), _read(section)
    first = splits[0][0]
    usual = "text" if is_plain(first.path) else first.spelled("prompt")
    field = section.fields[0] if section.fields else usual
    is_chat = section.chat or holds_messages(first.value(field))
    if is_chat and not tokenizer.chat_template:
        raise InputError(
            "The prompts are chats, but the tokenizer has no chat template. Give plain text, or "
            "set data.tokenizer to one that has."
        )
    # In a mix, plain text stays plain unless data.chat says otherwise.
    form = PromptFormat([field, "completion"], section.chat)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**20
    encoder = PromptEncoder(tokenizer, task, form, positions - 1)
    names = dict.fromkeys(name for split in splits for record in split for name in record.fields)
    count = itertools.count(1)

    def example(record: Record) -> PromptExample:
        if (number := next(count)) % 500 == 0:
            progress(f"Tokenising prompts: {number:,}")
        if any(record.fields.get(name) is not None for name in _PICTURES):
            record.refuse("this has a picture, and grpo gives the model only text. Remove it.")
        prompt, ids = record.value(field), encoder.prompt(record).ids
        if isinstance(prompt, str) and holds_messages(prompt) and tokenizer.chat_template:
            prompt = json.loads(prompt, strict=False)  # A table's cell holds a chat as text.
        columns = {name: record.fields.get(name) for name in names if name != field}
        return {"ids": ids, "prompt": prompt, "columns": columns}

    parts: list[Any] = [list(map(example, split)) for split in splits]
    found = Splits(parts[0], parts[1] if parts[1:] else None, test_split=test_split)
    found = replace(found, tokenizer=tokenizer, prompt_format=replace(form, is_chat=is_chat))
    return with_sample_weights(hold_out(found, section, seed), section)


def _read(section: Data) -> tuple[list[list[Record]], str | None]:
    """Each split's records, and `Splits.test_split`."""
    if is_builtin(section.name):
        files = find_files(samples.located(section.root))
        return [[record for file in split for record in records_in(file)] for split in files], None
    given = resolve_objects(section)
    for part in given.parts:
        if is_a(part, "IterableDataset") or not hasattr(part, "__len__"):
            raise InputError(
                f"data: grpo cannot read prompts from this {type(part).__name__}. Give a "
                "datasets.Dataset, a list of dicts, or files."
            )
    return [list(table.records()) for table in tables(given.parts)], given.test_split
