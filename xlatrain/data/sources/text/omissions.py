"""Finds what a chat template has left out of the text that it wrote."""

import json
import re
from collections.abc import Iterator
from typing import Any

from xlatrain.data.sources.text.messages import Message

# Where the common formats keep what an assistant says.
_SAID = (
    *("content", "tool_calls", "function_calls", "tool_plan", "refusal"),
    *("reasoning_content", "reasoning", "reasoning_details", "thinking", "thought", "thoughts"),
)
# These name or frame a call, and a template need not write them.
_FRAME = ("id", "type", "index", "format", "signature")
# A template may write its own tags for those such as <think>.
_TAG = re.compile(r"</?[a-z_]+>")


def omitted_key(message: Message, text: str, keys: tuple[str, ...] = _SAID) -> str | None:
    """The first key of an assistant's message with something that `text` lacks.

    Each part uses up its place in the text, so that an answer cannot stand in for a call that it
    quotes. A template may trim a part, or write it as JSON.
    """
    parts = [(key, part.strip()) for key in keys for part in _parts(message.get(key))]
    # Some servers give the same thoughts under two keys.
    for part, key in sorted({p: k for k, p in parts[::-1]}.items(), key=lambda p: -len(p[0])):
        if part in text:
            text = text.replace(part, "\0", 1) if part else text
        elif not _has_words(text, _TAG.sub(" ", part)):
            return key
    return None


def omitted_tool(tools: Any, text: str) -> str | None:
    """The name of a tool that `text` does not hold."""
    for tool in tools if isinstance(tools, list) else []:
        described = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(described, dict) and not _has_words(text, str(described.get("name", ""))):
            return described["name"]
    return None


def _parts(value: Any, is_argument: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if is_argument or key not in _FRAME:
                yield from _parts(item, is_argument or key == "arguments")
    elif isinstance(value, list):
        for item in value:
            yield from _parts(item, is_argument)
    elif isinstance(value, str) or type(value) is int:  # Other values have many spellings.
        yield str(value)


def _has_words(text: str, part: str) -> bool:
    """Whether the part's words are in the text, in their order."""
    place = 0
    for word in re.findall(r"\w+", part):
        if (found := text.find(word, place)) < 0:
            found = text.find(word := json.dumps(word)[1:-1], place)
        if found < 0:
            return False
        place = found + len(word)
    return True
