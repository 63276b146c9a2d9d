"""What a piece of text means: a number, a truth value, nothing, or just itself."""

import re

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_HEXADECIMAL = re.compile(r"[-+]?0x[0-9a-f]+")
_FLOAT = re.compile(rf"[-+]?({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})(e[-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LONGEST_NUMBER = 400


def meaning(text: str) -> object:
    """The value of unquoted text. Leading zeros are decimal, and dates and times stay text."""
    word = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    # Lower-case "none" stays text: torch has reduction="none".
    if word in ("", "~", "null") or text == "None":
        return None
    if len(word) > _LONGEST_NUMBER:
        return text
    if word.startswith("(") and word.endswith(")") and _FLOAT.fullmatch(word[1:-1]):
        word = word[1:-1]
    if _INTEGER.fullmatch(word):
        return int(word)
    if _HEXADECIMAL.fullmatch(word):
        return int(word, 16)
    if _FLOAT.fullmatch(word):
        return float(word)
    if _NOT_FINITE.fullmatch(word):
        return float(word.replace(".", ""))
    return _TRUTH.get(word, text)


def is_null(value: object) -> bool:
    """Whether the value of one of the recipe's own keys says "nothing"."""
    if isinstance(value, str):
        return value.strip().lower() in ("", "null", "none")
    return value is None
