"""Reads records as prompts for a model to answer, in the form of its training examples."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from xlatrain.data.sources.text.chat import ChatEncoder
from xlatrain.data.sources.text.encoding import Encoder
from xlatrain.data.sources.text.messages import (
    ASSISTANT,
    Chat,
    holds_messages,
    read_chat,
    read_prompt,
)
from xlatrain.data.sources.text.special_tokens import SpecialTokens
from xlatrain.data.sources.text.textfiles import Record
from xlatrain.data.splits import PromptFormat
from xlatrain.errors import InputError
from xlatrain.hf.models import CAUSAL_LM

# Where a record's prompt is looked for, if it lacks the training data's field.
_USUAL_FIELDS = (["prompt"], ["messages"], ["conversations"], ["instruction", "input"], ["text"])
_EMPTY = "the prompt is empty. Write one, or remove it."


@dataclass(frozen=True)
class Prompt:
    """The tokens that a model is given, and the text to show for them: a chat's last message."""

    ids: list[int]
    text: str
    # The right answer, if this is a validation example.
    reference: str | None = None


def is_one_prompt(given: Any) -> bool:
    """Whether it is a string, a chat or a record, and not a list of those."""
    first = given[0] if isinstance(given, list) and given else None
    return isinstance(given, str | dict) or (isinstance(first, dict) and "role" in first)


def read_given(prompts: Any, is_collated: bool) -> Any:
    """Prompts from Python as records, or a data set that makes batches of tokens as it is.

    With `is_collated`, a collate_fn may be what tokenises a dict.
    """
    if isinstance(prompts, DataLoader | IterableDataset):
        return prompts
    if hasattr(prompts, "iloc"):  # pandas indexes by label, and iterates over a table's names.
        prompts = prompts.to_dict("records") if prompts.ndim > 1 else prompts.tolist()
    elif isinstance(prompts, Iterable) and not hasattr(prompts, "__getitem__"):
        prompts = list(prompts)
    if not hasattr(prompts, "__len__"):
        raise InputError(f"generate takes strings or chats, and no {type(prompts).__name__}.")
    first = prompts[0] if len(prompts) else ""
    if isinstance(first, Mapping):
        is_text = not (is_collated or {"input_ids", "input_features"} & set(first))
    else:
        is_text = not isinstance(first, tuple)
    if not is_text:
        return prompts
    return as_records("The prompts", [prompts[i] for i in range(len(prompts))])


def as_records(name: str, prompts: list[Any]) -> list[Record]:
    """Strings, chats and dicts as records, whose errors start with `name`."""
    rows = (prompt if isinstance(prompt, dict) else {"prompt": prompt} for prompt in prompts)
    return [Record(name, number, row, "item") for number, row in enumerate(rows, 1)]


class PromptEncoder:
    """Tokenises prompts, and refuses one that is empty or has more than `most_tokens`.

    `form` is None for a run whose data came tokenised. Its prompts go through the chat template,
    if the tokenizer has one.
    """

    def __init__(
        self, tokenizer: Any, task: str, form: PromptFormat | None, most_tokens: int
    ) -> None:
        self._tokenizer, self._task, self._most_tokens = tokenizer, task, most_tokens
        self._has_template = task == CAUSAL_LM and bool(tokenizer.chat_template)
        self._form = form or PromptFormat(["prompt", "completion"], self._has_template)
        self._plain = Encoder(task, tokenizer, self._form.fields, {})
        self._special = SpecialTokens(tokenizer)

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer, [], {})

    @property
    def end_tokens(self) -> list[int]:
        """The tokens with which the training data ends an answer."""
        return self._special.end_tokens(of_turns=self._has_template)

    def prompt(self, record: Record) -> Prompt:
        """The record's prompt. It may be a whole example, whose answer is then left out."""
        if record.warning:
            record.refuse(record.warning)
        fields = self._prompt_fields(record)
        has_messages = self._has_template and holds_messages(record.value(fields[0]))
        if not (self._form.is_chat or has_messages):
            return self._of_text(record, fields, None)
        chat = read_prompt(record, fields)
        messages = list(chat.messages)
        while messages and messages[-1]["role"] == ASSISTANT:
            if fields == ["prompt"]:
                record.refuse("this ends with the assistant's message. Remove that, to get one.")
            messages.pop()
        return self._of_chat(replace(chat, messages=messages))

    def example(self, record: Record) -> Prompt:
        """A validation example's prompt, with its last answer as the reference."""
        form = self._form
        if not form.is_chat:
            prompt = self._of_text(record, form.fields[:-1], form.cut_to)
            answer = self._special.unended(self._special.unstarted(record.text(form.fields[-1])))
            return replace(prompt, reference=self._special.as_answered(answer))
        chat = read_chat(record, form.fields)
        last = chat.answers[-1]
        answer = self._chats.answer(replace(chat, messages=chat.messages[: last + 1], first=last))
        prompt = self._of_chat(replace(chat, messages=chat.messages[:last]))
        return replace(prompt, reference=self._special.as_answered(answer))

    def _prompt_fields(self, record: Record) -> list[str]:
        trained = self._form.fields[:-1] or self._form.fields
        choices = [
            [record.spelled(name if name in record.fields else name.lower()) for name in fields]
            for fields in (trained, *_USUAL_FIELDS)
        ]
        present = [fields for fields in choices if fields[0] in record.fields]
        # Arrow gives a record a null for each field that only others have.
        filled = [fields for fields in present if record.fields[fields[0]] is not None]
        if present and not filled:
            record.refuse(_EMPTY)
        return filled[0] if filled else trained

    def _of_text(self, record: Record, fields: list[str], cut_to: int | None) -> Prompt:
        parts = record.text(fields[0]), *map(record.optional_text, fields[1:])
        if not (text := "\n\n".join(filter(None, parts))).strip():
            record.refuse(_EMPTY)
        return self._checked(record, self._plain.prompt(text, cut_to), text)

    def _of_chat(self, chat: Chat) -> Prompt:
        if not any(m["content"].strip() for m in chat.messages if m["role"] != "system"):
            chat.record.refuse(_EMPTY)
        return self._checked(chat.record, self._chats.prompt(chat), chat.messages[-1]["content"])

    def _checked(self, record: Record, ids: list[int], text: str) -> Prompt:
        if not ids:
            record.refuse(_EMPTY)
        if len(ids) > self._most_tokens:
            record.refuse(
                f"the prompt has {len(ids):,} tokens, but the model can answer one of "
                f"{self._most_tokens:,} at most. Shorten it."
            )
        return Prompt(ids, text)
