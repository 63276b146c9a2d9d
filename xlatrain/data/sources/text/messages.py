"""Reads a record as a chat, in the forms that data sets of chats come in."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from xlatrain.data.sources.text.arrow import as_before_arrow
from xlatrain.data.sources.text.marks import is_learned
from xlatrain.data.sources.text.textfiles import Record
from xlatrain.recipe.lookup import suggest
from xlatrain.recipe.values import shown

Message = dict[str, Any]

ASSISTANT = "assistant"
_ROLES = ("system", "user", ASSISTANT, "tool", "developer", "ipython")
_OTHER_NAMES = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT, "bot": ASSISTANT}
# ShareGPT's turn that holds a call as JSON text, and its and OpenAI's words for the result.
_CALL = "function_call"
_OTHER_NAMES |= {_CALL: ASSISTANT} | dict.fromkeys(
    ("observation", "function_response", "function"), "tool"
)
# The key under which a message keeps that text, for a template that writes no calls.
CALL_TEXT = "xlatrain_call_text"
# ShareGPT's words for the two parts of a message.
_OTHER_KEYS = {"from": "role", "value": "content"}
_EXAMPLE = '{"role": "user", "content": "..."}'
# A table's cell holds its messages as text. An answer in JSON may have some of their keys.
_SPEAKERS = "|".join([*_ROLES, *_OTHER_NAMES])
_SPELLED_OUT = re.compile(
    rf"""(?is)\s*\[\s*\{{(?=.*?["'](content|value|tool_calls)["']\s*:)"""
    rf""".*?["'](role["']\s*:|from["']\s*:\s*["']({_SPEAKERS})["'])"""
)


@dataclass(frozen=True)
class Chat:
    """A record's messages. The assistant's are trained on, from number `first` on."""

    record: Record
    messages: list[Message]
    first: int = 0

    @property
    def answers(self) -> list[int]:
        """The numbers of the messages to train on."""
        return [
            number
            for number, message in enumerate(self.messages)
            if number >= self.first and message["role"] == ASSISTANT and is_learned(message)
        ]

    @cached_property
    def tools(self) -> Any:
        record = self.record
        tools = _parsed(record.fields.get(record.spelled("tools")))
        if not isinstance(tools, list):
            return tools or None
        if record.spelled("conversations") in record.fields:  # ShareGPT lists bare functions.
            tools = [_as_function(tool) for tool in tools]
        return tools or None


def holds_messages(value: Any) -> bool:
    return isinstance(value, list) or bool(isinstance(value, str) and _SPELLED_OUT.match(value))


def read_chat(record: Record, fields: list[str]) -> Chat:
    """From messages; from a prompt and its answer; or from an instruction, input and output."""
    record = replace(record, fields=as_before_arrow(record.fields))
    if len(fields) == 1:
        return _answered(record, [], read_messages(record, fields[0]))
    answer = read_messages(record, fields[-1], ASSISTANT)
    return _answered(record, _up_to_the_answer(record, fields[:-1], fields), answer)


def read_prompt(record: Record, fields: list[str]) -> Chat:
    """A chat that may have no answer: from messages or a prompt, or an instruction and input."""
    record = replace(record, fields=as_before_arrow(record.fields))
    messages = _up_to_the_answer(record, fields, fields)
    return Chat(record, _system_message(record, messages) + messages)


def history_of(record: Record, fields: list[str]) -> Any:
    """Alpaca's `history`, if the record is an instruction that has one."""
    name = record.spelled("history")
    is_alpacas = fields[0].lower() == "instruction" and name not in fields
    return (_parsed(record.fields.get(name)) or None) if is_alpacas else None


def read_pair(record: Record, fields: list[str]) -> list[Chat]:
    """The chosen chat and the rejected one. Where both hold the prompt, its field is not read."""
    record = replace(record, fields=as_before_arrow(record.fields))
    sides = [read_messages(record, field, ASSISTANT) for field in fields[1:]]
    if all(side[0]["role"] == ASSISTANT for side in sides):
        prompt = read_messages(record, fields[0], "user")
        return [_answered(record, prompt, side) for side in sides]
    shared, most = 0, min(map(len, sides)) - 1
    while shared < most and sides[0][shared] == sides[1][shared]:
        shared += 1
    if not shared:
        record.refuse(f"'{fields[1]}' and '{fields[2]}' must answer the same prompt.")
    return [_answered(record, side[:shared], side[shared:]) for side in sides]


def read_messages(record: Record, field: str, role: str | None = None) -> list[Message]:
    """The field's messages. With a `role`, plain text is one message of that role."""
    value = record.value(field)
    if role and not holds_messages(value):
        return [{"role": role, "content": record.text(field)}]
    if not isinstance(items := _parsed(value), list) or not items:
        found = "an empty one" if items == [] else shown(value)
        record.refuse(f"'{field}' must be a JSON list such as [{_EXAMPLE}], not {found}.")
    return [
        _message(record, f"message {number} of '{field}'", item)
        for number, item in enumerate(items, 1)
    ]


def _up_to_the_answer(record: Record, prompt: list[str], fields: list[str]) -> list[Message]:
    """The history and the prompt. `prompt` names those of `fields` that hold it."""
    if len(prompt) == 1:
        return _earlier_turns(record, fields) + read_messages(record, prompt[0], "user")
    parts = record.text(prompt[0]), record.optional_text(prompt[1])
    question = {"role": "user", "content": "\n\n".join(filter(None, parts))}
    return [*_earlier_turns(record, fields), question]


def _earlier_turns(record: Record, fields: list[str]) -> list[Message]:
    pairs = history_of(record, fields) or []
    if not (isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        record.refuse(
            f"""'history' must be pairs such as [["question", "answer"]], not {shown(pairs)}."""
        )
    return [
        _message(record, f"pair {number} of 'history'", {"role": role, "content": text})
        for number, pair in enumerate(pairs, 1)
        for role, text in zip(("user", ASSISTANT), pair, strict=True)
    ]


def _system_message(record: Record, messages: list[Message]) -> list[Message]:
    """The one in the record's `system` field, unless the messages start with their own."""
    system = record.optional_text(record.spelled("system"))
    is_needed = system and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}] if is_needed else []


def _answered(record: Record, prompt: list[Message], rest: list[Message]) -> Chat:
    prompt = _system_message(record, prompt + rest) + prompt
    if not any(message["role"] == ASSISTANT for message in rest):
        record.refuse("there is no message of the assistant's to train on. Add one.")
    return Chat(record, prompt + rest, len(prompt))


def _message(record: Record, place: str, item: Any) -> Message:
    if not isinstance(item, dict):
        record.refuse(f"{place} is {shown(item)}, and not an object such as {_EXAMPLE}.")
    message = {_OTHER_KEYS.get(key) or key: v for key, v in item.items() if v is not None}
    if not isinstance(given := message.get("role"), str):
        record.refuse(f"{place} has no role. Write it as {_EXAMPLE}.")
    role = _OTHER_NAMES.get(name := given.strip().lower(), name)
    if role not in _ROLES:  # A template would leave it out, or take it for the user.
        hint = suggest(role, _ROLES) or " Use system, user, assistant or tool."
        record.refuse(f"{place} has the role {shown(given)}.{hint}")
    if name == _CALL and not message.get("tool_calls"):
        message |= {CALL_TEXT: message.get("content"), "content": ""}
        message["tool_calls"] = _calls_in(record, place, message[CALL_TEXT])
    elif _CALL in message and not message.get("tool_calls"):  # OpenAI's older form.
        message["tool_calls"] = _calls_in(record, place, message.pop(_CALL))
    if calls := _parsed(message.pop("tool_calls", None)):
        message = {"content": ""} | message | {"tool_calls": _with_parsed_arguments(calls)}
    content = message.get("content")
    if isinstance(content, list):
        parts = list(map(_text_of, content))
        if not all(isinstance(part, str) for part in parts):
            record.refuse(f"{place} has a part that is not text, and only text is read.")
        message.setdefault("train_detail", content)  # Each part may have a mark of its own.
        content = "".join(parts)
    if not isinstance(content, str):
        record.refuse(f"{place} needs text in quotes as its content, not {shown(content)}.")
    content = replace(record, fields={"content": content}).text("content")
    return message | {"role": role, "content": content}


def _text_of(part: Any) -> Any:
    if not isinstance(part, dict):
        return None
    # torchtune and LLaMA-Factory have their own words for it.
    keys = ("text", "content", "value") if part.get("type") == "text" else ("text",)
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _calls_in(record: Record, place: str, value: Any) -> list[Any]:
    calls = found if isinstance(found := _parsed(value), list) else [found]
    if not (calls and all(isinstance(call, dict) and "name" in call for call in calls)):
        example = '{"name": "...", "arguments": {}}'
        record.refuse(f"{place} must hold a call such as {example}, not {shown(value)}.")
    return list(map(_as_function, calls))


def _as_function(value: Any) -> Any:
    """A tool or a call in the form that templates take."""
    is_bare = isinstance(value, dict) and "name" in value and "function" not in value
    return {"type": "function", "function": value} if is_bare else value


def _with_parsed_arguments(value: Any) -> Any:
    """OpenAI's files hold a call's arguments as JSON text, which a template would quote again."""
    if isinstance(value, list):
        return list(map(_with_parsed_arguments, value))
    if not isinstance(value, dict):
        return value
    readers = {"arguments": _parsed, "function": _with_parsed_arguments}
    return {key: readers[key](item) if key in readers else item for key, item in value.items()}


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value
