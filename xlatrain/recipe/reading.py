"""Reads YAML into plain values, and notes the line of each.

Only under `args` does a scalar's spelling decide its type. Elsewhere it stays text until the schema
reads it, so `output_dir: 007` keeps its zeros and `epochs: "3"` is a number.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import yaml

from xlatrain.errors import InputError

KeyPath = tuple[str | int, ...]

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 32

TUPLE_TAG = "tag:yaml.org,2002:python/tuple"
_UNQUOTED = "?"
_TYPED_TAGS = {_UNQUOTED, *(f"tag:yaml.org,2002:{t}" for t in ("int", "float", "bool", "null"))}
_TAGS = {*_TYPED_TAGS, TUPLE_TAG, *(f"tag:yaml.org,2002:{t}" for t in ("str", "seq", "map"))}
_PARENTHESES = re.compile(r"\(((?:[^()\n]|\([^()\n]*\))*)\)(?= *[,)\]}#\n\0])")
_CURLY_QUOTES = tuple("\u2018\u2019\u201c\u201d\u201e")
_NUMBER = re.compile(r"[-+]?(0x[0-9a-f]{1,400}|[0-9_.]{1,400}(e[-+]?[0-9]+)?|\.inf)|\.nan")
_TRUTH = yaml.SafeLoader.bool_values
_TOO_LARGE = f"a recipe may hold {MAX_VALUES:,} values, {MAX_DEPTH} deep, with aliases written out"


def meaning(text: str) -> object:
    """The value of unquoted text. Leading zeros are decimal, and dates and times stay text."""
    word = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(number := re.sub(r"^\(([^xn]*)\)$", r"\1", word)):
        with suppress(ValueError):
            return int(number, 16 if "x" in number else 10)
        with suppress(ValueError):
            return float(number.replace(".inf", "inf").replace(".nan", "nan"))
    # Lower-case "none" stays text: torch has reduction="none".
    return None if word in ("", "~", "null") or text == "None" else _TRUTH.get(word, text)


def is_null(value: object) -> bool:
    """Whether the value of one of the recipe's own keys is null, in any spelling."""
    if isinstance(value, str):
        return value.strip().lower() in ("", "null", "none")
    return value is None


def read_file(path: Path) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    """A recipe file's keys, and the line of each."""
    try:
        loader = _Loader(_text(path))
        keys = loader.load(())
    except yaml.MarkedYAMLError as error:
        line, problem = _explained(error)
        raise InputError(f"{path}, line {line}: {problem}") from None
    if not isinstance(keys, dict) or not keys:
        problem = "this is not a list of 'key: value' lines" if keys else "the recipe is empty"
        raise InputError(f"{path}, line 1: {problem}. It needs at least 'model:' and 'data:'.")
    return keys, loader.lines


def read_value(text: str, path: KeyPath) -> Any:
    """The value of an override. Only brackets and quotes are YAML, so `*.bias` needs no quotes."""
    if not text.startswith(("[", "{", "(", "'", '"')):
        value = meaning(text)
        return value if "args" in path or value is None else text
    try:
        return _Loader(text).load(path)
    except yaml.MarkedYAMLError as error:
        raise InputError(_explained(error)[1]) from None


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is too large: a recipe may have {MAX_BYTES // 1024} KiB.")
    # Bytes of another encoding do no harm in a comment; a value that has them is refused.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    lines = re.split(r"\r{0,2}\n|\r", text.rstrip("\x1a"))
    return "\n".join(_tidied(line) for line in lines)


def _tidied(line: str) -> str:
    """The line without what a copy from a web page adds: fences, no-break and trailing spaces."""
    if line.startswith("```"):
        return ""
    return re.sub(r"(?:^|(?<=[:,-]))[ \xa0]+", lambda run: " " * len(run[0]), line.rstrip())


def _explained(error: yaml.MarkedYAMLError) -> tuple[int, str]:
    mark = error.problem_mark
    assert mark is not None and mark.buffer is not None and mark.pointer is not None
    problem, context = error.problem or "", error.context or ""
    if mark.buffer[mark.pointer] == "\t":
        problem = "YAML does not allow a tab here. Use spaces"
    elif "alias" in context or "undefined alias" in problem:
        problem = "* starts an alias in YAML, and there is none of this name. Quote a pattern"
    elif "mapping values" in problem or "block" in context:
        problem += ". Check the indentation, and that each key ends in a colon and a space"
    elif error.context_mark is not None:
        mark, problem = error.context_mark, f"{context}, {problem}"
    return mark.line + 1, f"{problem}."


def _refuse(problem: str, mark: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.BaseLoader):
    """PyYAML's parser, plus tuples in parentheses. `load` fills `lines`."""

    def __init__(self, text: str) -> None:
        self.lines: dict[KeyPath, int] = {}
        self.count = 0
        self.tuple_ends: set[int] = set()
        super().__init__(text)

    def peek(self, index: int = 0) -> str:
        at = self.pointer + index
        return "]" if at in self.tuple_ends else self.buffer[at]

    def check_printable(self, data: str) -> None:
        if found := self.NON_PRINTABLE.search(data):
            line = data.count("\n", 0, found.start())
            mark = yaml.Mark("", found.start(), line, 0, data, found.start())
            _refuse(f"the character {found[0]!r} is not text. Save the file as plain UTF-8", mark)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            return _UNQUOTED
        return super().resolve(kind, value, implicit)

    def fetch_plain(self) -> None:
        found = _PARENTHESES.match(self.buffer, self.pointer)
        if found and ("," in found[1] or not found[1]):
            self.tuple_ends.add(found.end() - 1)
            self.fetch_flow_sequence_start()
        else:
            super().fetch_plain()

    def load(self, path: KeyPath) -> Any:
        """The value of the one document. `path` is where in a recipe it goes."""
        documents = []
        try:
            while self.check_node():
                if (node := self.get_node()) and not _is_blank(node):
                    documents.append(node)
        except RecursionError:
            _refuse(_TOO_LARGE, self.get_mark())
        if len(documents) > 1:
            _refuse("a second document starts here. A file holds one", documents[1].start_mark)
        return self._value(documents[0], path) if documents else None

    def _value(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self.count += 1
        if self.count > MAX_VALUES or depth > MAX_DEPTH:
            _refuse(_TOO_LARGE, node.start_mark)
        if node.tag not in _TAGS:
            problem = f"the tag {node.tag} builds nothing here. Name objects as module:attribute"
            _refuse(problem, node.start_mark)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node, typed="args" in path)
        items = []
        for index, item in enumerate(node.value):
            self.lines[*path, index] = item.start_mark.line + 1
            items.append(self._value(item, (*path, index), depth + 1))
        start: Any = node.start_mark
        is_tuple = node.tag == TUPLE_TAG or start.buffer[start.pointer] == "("
        return tuple(items) if is_tuple else items

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        for key, value in node.value:
            if (key.tag, key.value) == (_UNQUOTED, "<<"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        _refuse("<< takes an alias of a mapping", key.start_mark)
                    merged = self._value(source, path, depth) | merged
        own: dict[Any, Any] = {}
        for key, value in node.value:
            if (key.tag, key.value) == (_UNQUOTED, "<<"):
                continue
            name = _key(key, numbers="args" in path[:-1])
            if name in own:
                first = self.lines[*path, name]
                _refuse(f"'{name}' is repeated from line {first}. Keep one", key.start_mark)
            # YAML reads {lr:0.1} and {size: 1,000} as keys with no value.
            if _is_blank(value) and _lacks_colon(key):
                problem = f"'{name}' has no value. Write 'key: value', and numbers without commas"
                _refuse(problem, key.start_mark)
            own[name] = self._value(value, (*path, name), depth)
            self.lines[*path, name] = key.start_mark.line + 1
        return merged | own


def _is_blank(node: yaml.Node) -> bool:
    return (node.tag, node.value) == (_UNQUOTED, "")


def _lacks_colon(key: Any) -> bool:
    return not re.compile(r"\s*:").match(key.end_mark.buffer, key.end_mark.pointer)


def _key(node: yaml.Node, numbers: bool) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        _refuse("a key must be a name", node.start_mark)
    value = _scalar(node, typed=numbers)
    return value if type(value) in (int, float) else node.value


def _scalar(node: yaml.ScalarNode, typed: bool) -> object:
    text = node.value
    if "\N{REPLACEMENT CHARACTER}" in text:
        _refuse("this text is in an unknown encoding. Save the file as UTF-8", node.start_mark)
    if node.tag not in _TYPED_TAGS:
        return text
    if text.startswith(_CURLY_QUOTES):
        _refuse(f"{text[:40]} has curly quotes. Use straight ones", node.start_mark)
    value = meaning(f"{text}.0" if node.tag.endswith(":float") and text.isdigit() else text)
    return value if typed or value is None else text
