"""The policy that the trainer and `compile_step` share."""

import pytest

from xlatrain.compiled.cache import GraphCache
from xlatrain.compiled.capture.checks import Unsafe
from xlatrain.compiled.transforms.attention.choosing import Attention
from xlatrain.errors import InputError

UNSAFE = Unsafe("it counts its calls", "Stop that.")


def cache_with(notes, mode="auto", most_graphs=None):
    attention = Attention("auto", notes.append)
    return GraphCache("The step", mode, "Or allow it.", notes.append, attention, most_graphs)


def captured_keys(cache, keys):
    captured = []
    for key in keys:

        def build(key=key):
            return cache.find_graph(key, lambda: captured.append(key) or key).upper()

        assert cache.find_program(key, build) == key.upper()
    return "".join(captured)


def test_each_key_is_captured_once_until_there_are_too_many():
    assert captured_keys(cache_with([]), "ababcab") == "abc"
    assert captured_keys(cache_with([], most_graphs=2), "ababcca") == "abca"


def test_one_unsafe_key_ends_all_replays_with_one_note_but_what_cores_share_stays():
    cache = cache_with(notes := [])
    captured_keys(cache, "a")
    cache.find_shared("a", lambda: "agreed")
    assert [cache.find_graph(key, lambda: UNSAFE) for key in "bca"] == [None] * 3
    assert cache.find_program("a", pytest.fail) is None
    assert cache.find_shared("a", pytest.fail) == "agreed"
    assert notes == [UNSAFE.note("The step")]


def test_mode_true_refuses_and_mode_false_never_captures():
    with pytest.raises(InputError, match=r"counts its calls\. Stop that\. Or allow it\."):
        cache_with([], mode=True).find_graph("a", lambda: UNSAFE)
    assert cache_with([], mode=False).find_graph("a", pytest.fail) is None
