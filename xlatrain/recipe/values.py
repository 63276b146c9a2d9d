"""The types of a recipe's values.

pydantic checks each type and its range. A `Kind` reads the ways in which people write the value,
and words the error.
"""

import numbers
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
)
from pydantic_core import CoreSchema, core_schema

from xlatrain.recipe.lookup import check_form, suggest
from xlatrain.recipe.reading import is_null, meaning

_SYNONYMS = {"float32": "fp32", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Kind:
    """An annotation that converts a value with `read` before pydantic validates it.

    `read` gives None for a value that it refuses. An empty `expected` lists a Literal's choices.
    """

    expected: str
    read: Callable[[Any], Any]
    # To suggest for a misspelt word.
    words: tuple[str, ...] = ()

    def for_type(self, source: Any) -> "Kind":
        if self.expected:
            return self
        *others, last = words = get_args(source)
        return replace(self, expected=f"{', '.join(others)} or {last}", words=words)

    def __get_pydantic_core_schema__(self, source: Any, inner: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_wrap_validator_function(
            self.for_type(source).check, inner(source)
        )

    def check(self, value: object, validate: Callable[[Any], Any] = lambda value: value) -> Any:
        if (read := self.read(value)) is not None:
            try:
                return validate(read)
            except ValidationError as error:
                if error.errors()[0]["type"] == "value_error":  # An item's own kind has worded it.
                    raise
        hint = suggest(value, self.words) if isinstance(value, str) else ""
        raise ValueError(f"expected {self.expected}, not {shown(value)}.{hint}")


def shown(value: object) -> str:
    """A value as an error quotes it: cut to 60 characters, or for a container its type."""
    if value is None:
        return "null"
    if isinstance(value, str | numbers.Number):
        text = repr(value)
        return text if len(text) <= 60 else f"{text[:57]}..."
    return "a mapping" if isinstance(value, dict) else f"a {type(value).__name__}"


def _meant(value: object) -> Any:
    return meaning(value) if isinstance(value, str) else value


def _number(value: object) -> float | None:
    number = _meant(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        return None
    plain = int(number) if isinstance(number, numbers.Integral) else float(number)
    return plain if abs(plain) <= sys.float_info.max else None


def _word(value: object) -> str | None:
    word = value.strip().lower() if isinstance(value, str) else ""
    return _SYNONYMS.get(word, word) or None


def _or_word(word: str, expected: str, read: Callable[[Any], Any]) -> Kind:
    return Kind(expected, lambda value: word if _word(value) == word else read(value), (word,))


def _flag(value: object) -> bool | None:
    truth = _meant(value)
    return bool(truth) if isinstance(truth, int) and truth in (0, 1) else None


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value.strip() and "\0" not in value else None


def _location(value: object) -> str | None:
    text = _text(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return text and os.path.expanduser(text)  # noqa: PTH111 - Path would turn gs:// into gs:/.


def _reference(value: object) -> object:
    if isinstance(value, str):
        if ":" in value:
            check_form(value.strip())
        return value.strip()
    return None if isinstance(value, numbers.Number | os.PathLike) else value


def _prompt(value: object) -> object:
    """Messages are checked where chats are read."""
    return value if isinstance(value, list) and value else _text(value)


def _flag_or_location(value: object) -> bool | str | None:
    return _location(value) if (flag := _flag(value)) is None else flag


def _sample_weights(value: object) -> object:
    if isinstance(value, str):
        return _reference(value) if ":" in value else None
    if isinstance(value, list | tuple):
        weights = [item if hasattr(item, "__array__") else _number(item) for item in value]
        return None if any(weight is None for weight in weights) else weights
    return value if hasattr(value, "__array__") or callable(value) else None


def _by_name(value: object) -> object:
    """Functions by their names, from one of them, a list, or a list with mappings in it."""
    named: dict[Any, Any] = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        name = (
            re.split("[:.]", item)[-1] if isinstance(item, str) else getattr(item, "__name__", "")
        )
        new = item if isinstance(item, dict) else {name.strip().lower(): item}
        if not all(str(key).isidentifier() and key not in named for key in new):
            return None
        named |= new
    return named


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _flag_or_patterns(value: object) -> object:
    if isinstance(truth := _meant(value), bool):
        return truth or []
    patterns = [_text(item) for item in (value if isinstance(value, list | tuple) else [value])]
    return None if None in patterns else patterns


def _numbers(value: Any) -> object:
    return _listed(value.tolist() if hasattr(value, "tolist") else value)


def _pair(value: object) -> object:
    items = value.split(",") if isinstance(value, str) else value
    return items if isinstance(items, list | tuple) and len(items) == 2 else None


def _switch(value: object) -> object:
    truth = _meant(value)
    return {} if truth is True else None if truth is False else value


FLAG = Kind("true or false", _flag)
CHOICE = Kind("", _word)
ONE_OR_MANY = BeforeValidator(_listed)
BY_NAME = Kind("a list of names, or a mapping of names to functions", _by_name)
FLAG_OR_PATTERNS = Kind("true or false, or patterns of names", _flag_or_patterns)
NUMBERS = BeforeValidator(_numbers)
PAIR = Kind("two numbers, such as [0.9, 0.999]", _pair)
# For a section: true gives its defaults, and false leaves it out.
SWITCH = BeforeValidator(_switch)
NULL_IN_WORDS = BeforeValidator(lambda value: None if is_null(value) else value)
OFF_IS_NULL = BeforeValidator(lambda value: None if _meant(value) is False else value)

Flag = Annotated[bool, FLAG]
AutoFlag = Annotated[bool | Literal["auto"], _or_word("auto", "auto, or true or false", _flag)]
Packing = Annotated[bool | Literal["apart"], _or_word("apart", "true, false or apart", _flag)]
Prompt = Annotated[str | list[Any], Kind("text, or a list of messages", _prompt)]
_Int64 = Annotated[int, Field(lt=2**63)]
Whole = Annotated[_Int64, Field(ge=0), Kind("a whole number from 0", _number)]
Count = Annotated[_Int64, Field(ge=1), Kind("a whole number from 1", _number)]
Folds = Annotated[_Int64, Field(ge=2), Kind("a whole number from 2", _number)]
Seed = Annotated[int, Field(ge=0, lt=2**32), Kind("a whole number from 0 to 4294967295", _number)]
Length = Annotated[int, Field(ge=2, le=2**20), Kind("a whole number from 2 to 1048576", _number)]
AutoWhole = Annotated[
    Annotated[_Int64, Field(ge=0)] | Literal["auto"],
    _or_word("auto", "auto, or a whole number from 0", _number),
]
AutoCount = Annotated[
    Annotated[_Int64, Field(ge=1)] | Literal["auto"],
    _or_word("auto", "auto, or a whole number from 1", _number),
]
Real = Annotated[float, Kind("a number", _number)]
Positive = Annotated[float, Field(gt=0), Kind("a number above 0", _number)]
NonNegative = Annotated[float, Field(ge=0), Kind("a number from 0", _number)]
Fraction = Annotated[float, Field(ge=0, le=1), Kind("a number from 0 to 1", _number)]
BelowOne = Annotated[float, Field(ge=0, lt=1), Kind("a number from 0 to below 1", _number)]
Factor = Annotated[float, Field(gt=0, le=1), Kind("a number above 0, up to 1", _number)]
Dtype = Annotated[Literal["fp32", "bf16"], CHOICE]
Text = Annotated[str, Kind("text", _text)]
Patterns = Annotated[list[Text], ONE_OR_MANY]
Axes = Annotated[list[Annotated[Text | None, NULL_IN_WORDS]], ONE_OR_MANY]
Location = Annotated[str, Kind("a path", _location)]
Weights = Annotated[bool | str, Kind("true or false, or a hub name or folder", _flag_or_location)]
Tokenizer = Annotated[
    Any, Kind("a hub name or folder", lambda v: v if callable(v) else _location(v))
]
SampleWeights = Annotated[
    Any, _or_word("balanced", "balanced, or a number for each example", _sample_weights)
]
Lengths = Annotated[list[Length], NUMBERS]
Folder = Annotated[Location, AfterValidator(lambda folder: str(Path(folder).resolve()))]
# A built-in name or "module:attribute"; from Python, also the object itself.
Reference = Annotated[Any, Kind("a name", _reference)]
