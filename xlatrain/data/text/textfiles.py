"""Finds text and JSONL files, and reads their examples however the files were saved."""

import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from xlatrain.errors import InputError
from xlatrain.recipe.values import shown

MAX_LINE = 2**24
_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json")
_VALIDATION = ("val", "valid", "validation", "dev")
# What undecodable bytes and broken JSON escapes become, and the padding of a binary file.
_NOT_TEXT = re.compile("[\ud800-\udfff\0]")


@dataclass(frozen=True)
class Record:
    """One line of a file. A line of plain text has the one field `text`."""

    path: Path
    line: int
    fields: dict[str, Any]

    def text(self, field: str) -> str:
        value = self._value(field)
        if not isinstance(value, str):
            self.refuse(f"'{field}' must be text in quotes, not {shown(value)}.")
        if _NOT_TEXT.search(value):
            self.refuse(f"'{field}' has an escape that is not a character. Remove it.")
        return unicodedata.normalize("NFC", value)

    def label(self, field: str) -> int | str:
        value = self._value(field)
        if isinstance(value, str) and value.strip():
            name = self.text(field).strip()
            return int(name) if re.fullmatch(r"0|[1-9][0-9]{0,5}", name) else name
        if not isinstance(value, int | float) or not 0 <= value < 10**6 or value != int(value):
            self.refuse(f"'{field}' must be a class's name or number from 0, not {shown(value)}.")
        return int(value)

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self.path}, line {self.line}: {problem}")

    def _value(self, field: str) -> Any:
        if field not in self.fields:
            found = ", ".join(map(shown, itertools.islice(self.fields, 10))) or "none"
            self.refuse(
                f"there is no field '{field}' (it has {found}). Add it, or set data.fields."
            )
        return self.fields[field]


def find_files(root: str) -> tuple[Path, Path | None]:
    """The training file, and the validation file if there is one."""
    path = Path(root)
    try:
        if path.is_file():
            if path.suffix.lower() not in _SUFFIXES:
                raise InputError(f"data.root: {path} must be a .jsonl or a .txt file.")
            return path, None
        files = sorted(file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES)
    except OSError as error:
        raise InputError(
            f"data.root: cannot read {path}: {error.strerror}. Name a .jsonl or .txt file, or a "
            "folder with train.jsonl in it."
        ) from None
    if (train := _only(files, ["train"])) is None:
        raise InputError(
            f"data.root: {path} has no train.jsonl or train.txt. Add one, or name the file itself."
        )
    return train, _only(files, _VALIDATION)


def is_plain(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def read_records(path: Path) -> Iterator[Record]:
    """At least one."""
    is_empty = True
    for number, line in _lines(path):
        is_empty = False
        yield Record(path, number, {"text": line} if is_plain(path) else _parse(path, number, line))
    if is_empty:
        raise InputError(f"{path} has no examples. Write one on each line.")


def _only(files: list[Path], stems: Sequence[str]) -> Path | None:
    found = [file for file in files if file.stem.lower() in stems]
    if found[1:]:
        raise InputError(f"data.root has both {found[0]} and {found[1].name}. Keep one.")
    return found[0] if found else None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                where = Record(path, number, {})
                if len(line) > MAX_LINE:
                    where.refuse(f"a line may have {MAX_LINE:,} characters. Split it.")
                if _NOT_TEXT.search(line):
                    where.refuse("this is not Unicode text. Save the file as UTF-8.")
                # Files that were joined keep their byte-order marks; DOS ends one with Ctrl-Z.
                if text := line.lstrip("\ufeff").rstrip().rstrip("\x1a"):
                    yield number, text
    except UnicodeError:
        raise InputError(f"{path} is not valid {encoding}. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _parse(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line.strip(), strict=False)
        problem = f"this is {shown(fields)}"
    except json.JSONDecodeError as error:
        fields, problem = None, f"this is not JSON ({error.msg}: column {error.colno})"
    except (ValueError, RecursionError):
        fields, problem = None, "this JSON is nested too deeply, or has too long a number"
    if not isinstance(fields, dict):
        Record(path, number, {}).refuse(
            f'{problem}. Each line must be one whole object, such as {{"text": "..."}}.'
        )
    return fields
