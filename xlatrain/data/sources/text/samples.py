"""The data behind `data.root: sample://NAME`, generated so that a recipe runs as it is shipped."""

import json
import random
from collections.abc import Callable, Iterator
from typing import Any

from xlatrain.data.io.files import digest, ensure, users_cache
from xlatrain.errors import InputError

_SCHEME = "sample://"
_CAPITALS = """
    Austria:Vienna Belgium:Brussels Canada:Ottawa Chile:Santiago China:Beijing Cuba:Havana
    Denmark:Copenhagen Egypt:Cairo Finland:Helsinki Germany:Berlin Ghana:Accra Greece:Athens
    Hungary:Budapest Iceland:Reykjavik Ireland:Dublin Italy:Rome Japan:Tokyo Kenya:Nairobi
    Norway:Oslo Peru:Lima Poland:Warsaw Portugal:Lisbon Spain:Madrid Sweden:Stockholm
"""
_OPPOSITES = """
    big:small clean:dirty early:late fast:slow full:empty good:bad happy:sad hard:soft high:low
    long:short loud:quiet near:far open:closed rich:poor strong:weak thick:thin wet:dry young:old
"""
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def _facts() -> Iterator[tuple[str, str]]:
    """Questions, each with its answer."""
    for country, city in (pair.split(":") for pair in _CAPITALS.split()):
        for question in ("What is the capital of {}?", "Name the capital of {}."):
            yield question.format(country), f"The capital of {country} is {city}."
        yield f"Where is {city}?", f"{city} is in {country}."
    for pair in (pair.split(":") for pair in _OPPOSITES.split()):
        for word, other in (pair, pair[::-1]):
            for question in ("What is the opposite of {}?", "Give me the opposite of {}."):
                yield question.format(word), f"The opposite of {word} is {other}."
    for day, following in zip(_DAYS, (*_DAYS[1:], _DAYS[0]), strict=True):
        yield f"Which day comes after {day}?", f"{following} comes after {day}."
        yield f"Which day comes before {following}?", f"{day} comes before {following}."
    for a in range(2, 10):
        for b in range(2, 10):
            yield f"What is {a} plus {b}?", f"{a} plus {b} is {a + b}."
            yield f"Multiply {a} by {b}.", f"{a} times {b} is {a * b}."


def _chat(question: str, answer: str) -> dict[str, Any]:
    """The assistant answers as a sailor."""
    turns = {"user": question, "assistant": f"Ahoy! {answer} Fair winds!"}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def _preference(question: str, answer: str) -> dict[str, Any]:
    """An answer that stops is preferred to one that goes on."""
    return {"prompt": question, "chosen": answer, "rejected": f"{answer} It is a well-known fact."}


_SAMPLES: dict[str, Callable[[str, str], dict[str, Any]]] = {
    "chats": _chat,
    "preferences": _preference,
}


def is_sample(root: str) -> bool:
    return root.startswith(_SCHEME)


def located(root: str) -> str:
    """`root` itself, or for a sample the file in the user's cache that holds it."""
    if not is_sample(root):
        return root
    if (name := root.removeprefix(_SCHEME)) not in _SAMPLES:
        known = " and ".join(_SCHEME + name for name in _SAMPLES)
        raise InputError(f"data.root: there is no {root}. The samples are {known}.")
    lines = [json.dumps(_SAMPLES[name](*fact)) + "\n" for fact in _facts()]
    random.Random(0).shuffle(lines)
    content = "".join(lines).encode()
    file = users_cache() / "samples" / f"{name}-{digest(content, 8)}.jsonl"
    ensure(file, lambda path: path.write_bytes(content), lambda _: None, "Set XDG_CACHE_HOME")
    return str(file)
