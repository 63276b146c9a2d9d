"""Tokenises chats by the tokenizer's template, with labels on the assistant's turns alone.

Few templates mark those turns, and many write an earlier turn otherwise than the last. So a turn is
found by writing the whole chat again with a marker in its place, and seeing what changed.
"""

import copy
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from xlatrain.data.sources.text.cache import Columns
from xlatrain.data.sources.text.marks import unusable_mark
from xlatrain.data.sources.text.messages import (
    ASSISTANT,
    CALL_TEXT,
    Chat,
    Message,
    read_chat,
)
from xlatrain.data.sources.text.omissions import omitted_key, omitted_tool
from xlatrain.data.sources.text.special_tokens import SpecialTokens
from xlatrain.data.sources.text.textfiles import Record
from xlatrain.data.sources.text.tokens import IGNORED, Bucket
from xlatrain.errors import InputError
from xlatrain.recipe.values import shown

_MARKER = "xlatrain7c1f09answer"
# Some templates write today's date. A run that resumes tomorrow must find the same data.
_TODAY = datetime(2025, 1, 1)
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Where an answer starts and ends in a chat's text.
Span = tuple[int, int]


class ChatEncoder:
    """Turns records into a causal model's inputs. It cuts them to `longest`, and counts those.

    A chat whose answers are all marked as not to be learned gives no example.
    """

    def __init__(self, tokenizer: Any, fields: list[str], longest: Bucket) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise InputError(
                "Chats need a chat template, and this tokenizer has none. Use the model's "
                "instruction-tuned version, or set data.tokenizer to that one's."
            )
        if not tokenizer.is_fast:
            raise InputError("Chats need a tokenizer that has a tokenizer.json, to find the turns.")
        self._tokenizer = copy.deepcopy(tokenizer)  # It would forget its own truncation.
        self._fields, self._longest = fields, longest.get("input_ids")
        self._added = set(tokenizer.added_tokens_decoder)
        self._special = SpecialTokens(self._tokenizer)
        self._closing = ""
        with suppress(Exception):  # A template may insist on more, such as a system message.
            turns = [{"role": "user", "content": "?"}, {"role": ASSISTANT, "content": _MARKER}]
            self._closing = self._render(turns).partition(_MARKER)[2].rstrip()
        self.cut = 0
        # What is wrong with the first chat whose tokens are not what it means.
        self.warning: str | None = None

    def __call__(self, records: list[Record]) -> Columns:
        chats = [chat for record in records if (chat := read_chat(record, self._fields)).answers]
        columns = self.encode(chats) if chats else {"input_ids": [], "labels": []}
        if most := self._longest:
            self.cut += sum(len(ids) > most for ids in columns["input_ids"])
        return {name: [row[:most] for row in rows] for name, rows in columns.items()}

    def encode(self, chats: list[Chat]) -> Columns:
        """The chats' ids and labels, whole."""
        texts, spans = zip(*map(self._written, chats), strict=True)
        found = self._tokenize(list(texts), return_offsets_mapping=True)
        rows = map(self._labelled, texts, spans, found["input_ids"], found["offset_mapping"])
        ids, labels = zip(*rows, strict=True)
        return {"input_ids": list(ids), "labels": list(labels)}

    def prompt(self, chat: Chat) -> list[int]:
        """The ids that the model is to go on from, to answer the chat."""
        if len(chat.messages) == 1 and self._special.is_chat(text := chat.messages[0]["content"]):
            return self._tokenize(text)["input_ids"]
        try:
            messages = list(map(self._for_template, chat.messages))
            return self._tokenize(self._render(messages, chat.tools, is_prompt=True))["input_ids"]
        except Exception as error:
            chat.record.refuse(f"the chat template does not take this: {error}")

    def answer(self, chat: Chat) -> str:
        """The chat's last answer as the model is trained to write it, with any calls of tools."""
        text, spans = self._written(chat)
        return text[slice(*spans[-1])]

    def _tokenize(self, text: Any, **options: Any) -> Any:
        # The template has written the special tokens.
        options |= {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(text, **options)

    def _render(self, messages: list[Message], tools: Any = None, is_prompt: bool = False) -> str:
        template = self._tokenizer.get_chat_template(None, tools)
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools,
            add_generation_prompt=is_prompt,
            tokenize=False,
            chat_template=_DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), template),
        )

    def _written(self, chat: Chat) -> tuple[str, list[Span]]:
        if not chat.answers:
            chat.record.refuse("an answer of this pair is marked as not to be learned. Remove it.")
        chat = replace(chat, messages=list(map(self._for_template, chat.messages)))
        try:
            text = self._render(chat.messages, chat.tools)
            text.encode()
            spans = {number: self._span(chat, number, text) for number in chat.answers}
            if not any(spans.values()):
                chat.record.refuse("the chat template leaves out the assistant's messages.")
            if not self.warning and (problem := next(self._problems(chat, text, spans), None)):
                self.warning = chat.record.located(problem)
        except InputError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            chat.record.refuse(f"the chat template does not take this: {error}")
        return text, list(filter(None, spans.values()))

    def _for_template(self, message: Message) -> Message:
        if isinstance(message.get(CALL_TEXT), str) and not self._writes_calls:
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": message[CALL_TEXT]}
        if message["role"] == ASSISTANT:  # The template ends the turn.
            return message | {"content": self._special.unended(message["content"])}
        if self._special.is_chat(message["content"]):  # It is to be refused.
            return message
        return message | {"content": self._special.unstarted(message["content"])}

    @cached_property
    def _writes_calls(self) -> bool:
        call = {"type": "function", "function": {"name": _MARKER, "arguments": {"a": _MARKER}}}
        answer = {"role": ASSISTANT, "content": "", "tool_calls": [call]}
        with suppress(Exception):  # Such as for want of the call's id, which ShareGPT lacks too.
            return _MARKER in self._render([{"role": "user", "content": "?"}, answer])
        return True

    def _problems(self, chat: Chat, text: str, spans: dict[int, Span | None]) -> Iterator[str]:
        """What the template did not write, of the answers and of all that leads up to them."""
        other_template = "use a model or a data.tokenizer whose template writes"
        for number, span in spans.items():
            message = chat.messages[number]
            if problem := unusable_mark(message):
                yield f"message {number + 1} {problem}"
            if key := omitted_key(message, text[slice(*span)]) if span else "content":
                remedy = (
                    "Some write only the last answer whole: give each answer a line of its own, "
                    'with "weight": 0 on those before it. Or '
                    if number < len(chat.messages) - 1
                    else "Write it into the answer's text, or "
                )
                yield (
                    f"the chat template leaves out all or part of the '{key}' of message "
                    f"{number + 1}, which is to be trained on. {remedy}{other_template} it."
                )
        # An answer may quote what came before it, so a marker tells whether that was written.
        context = {n: m for n, m in enumerate(chat.messages[: max(spans)]) if n not in spans}
        marked = {
            n: m | {"content": f"{m['content']}{_MARKER}{n}x"}
            for n, m in context.items()
            if m["content"].strip() and not m.get("tool_calls")
        }
        written = self._render([marked.get(n, m) for n, m in enumerate(chat.messages)], chat.tools)
        for number, message in context.items():
            if self._special.is_chat(message["content"]) and not number:
                yield (
                    "this is already in the model's format, and the chat template would format it "
                    "again. Remove its special tokens, or give it as 'text' or a 'prompt'."
                )
            key = omitted_key(message, text, ("tool_calls",))
            if key or (number in marked and f"{_MARKER}{number}x" not in written):
                yield (
                    f"the chat template leaves out the {message['role']}'s '{key or 'content'}' in "
                    f"message {number + 1}, on which the answer rests. Write it into the text of a "
                    f"user's message, or {other_template} it."
                )
        edges = [0, *(edge for span in filter(None, spans.values()) for edge in span), len(text)]
        prompts = " ".join(text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True))
        if name := omitted_tool(chat.tools, prompts):
            yield (
                f"the chat template leaves out the tool {shown(name)} of 'tools'. Describe it in "
                f"the system message, or {other_template} tools."
            )

    def _span(self, chat: Chat, number: int, text: str) -> Span | None:
        """Where a message lies in `text`, without its end token. None if it was left out."""
        earlier, later, tools = chat.messages[:number], chat.messages[number + 1 :], chat.tools
        before, after = None, None
        with suppress(Exception):  # A tool's result may have to follow a call.
            marked = [*earlier, {"role": ASSISTANT, "content": _MARKER}, *later]
            before, marker, after = self._render(marked, tools).partition(_MARKER)
            if not marker:
                return None
        # The model must write all that follows the prompt, such as an empty block of thoughts.
        with suppress(Exception):  # There may be no earlier message, or none of the user's.
            if text.startswith(prompt := self._render(earlier, tools, is_prompt=True)):
                before = prompt
        unknown = f"cannot tell where the chat template puts message {number + 1}."
        if before is None:
            chat.record.refuse(unknown)
        if after is not None and text.startswith(before) and text.endswith(after):
            return len(before), max(len(before), len(text) - len(after))
        # A call of a tool may end in a token of its own, which the marked turn lacks.
        whole = self._render(chat.messages[: number + 1], tools).rstrip()
        if not (text.startswith(whole) and whole.startswith(before)):
            chat.record.refuse(unknown)
        ends = self._tokenize(whole, return_offsets_mapping=True)["offset_mapping"]
        return len(before), ends[-1][0]

    def _labelled(
        self, text: str, spans: list[Span], ids: list[int], offsets: list[Span]
    ) -> tuple[list[int], list[int]]:
        starts, ends = zip(*offsets, strict=True)
        labels = [IGNORED] * len(ids)
        for start, end in spans:
            stop = following = bisect_left(starts, end)
            while following < len(ids) and not text[slice(*offsets[following])].strip():
                following += 1
            if following < len(ids) and ids[following] in self._added:
                stop = following + 1
            else:  # The template ends a turn with plain text, or with nothing.
                end += len(self._closing) * text.startswith(self._closing, end)
                stop = bisect_left(starts, end)
                is_open = not (text[end:].strip() or ids[stop - 1] in self._added)
                if is_open and self._tokenizer.eos_token_id is not None:
                    ids, labels = [*ids, self._tokenizer.eos_token_id], [*labels, IGNORED]
                    stop = len(ids)
            first = bisect_right(ends, start)
            labels[first:stop] = ids[first:stop]
        return ids, labels
