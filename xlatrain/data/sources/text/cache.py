"""Tokenised text in files that every process maps into memory, and that later runs find again."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from xlatrain.data.io.files import Report, digest, ensure_cache, users_cache

# Raise this when tokenising changes, so that older caches are not used.
ENCODER_VERSION = 5
# Raise this when only the facts change: a run stores ENCODER_VERSION, to compare on resuming.
_FACTS_VERSION = 2
_FACTS = "facts.json"

# For each of the model's inputs, each example's token ids.
Columns = dict[str, list[list[int]]]


class Sequences:
    """Many sequences of ids: all of them end to end, and the offset at which each starts."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    def __reduce__(self) -> tuple[Any, ...]:
        return Sequences, (self._folder, self._name)  # A loader process maps the files itself.

    @cached_property
    def ids(self) -> np.ndarray:
        return _mapped(self._folder / f"{self._name}.ids", np.int32)

    @cached_property
    def offsets(self) -> np.ndarray:
        """One more than there are sequences: the last is where they end."""
        return _mapped(self._folder / f"{self._name}.offsets", np.int64)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]


Corpus = dict[str, Sequences]


def cached(
    settings: object,
    contents: object,
    tokenise: Callable[[dict[str, Any]], Iterable[Columns]],
    progress: Report,
) -> tuple[Corpus, dict[str, Any]]:
    """The tokens that `tokenise` yields, and the facts that it notes in the dict that it is given.

    It is called only if there is no cache for these `settings` and `contents`. One with the same
    settings and other contents is stale, and is removed.
    """
    family = digest(json.dumps([ENCODER_VERSION, _FACTS_VERSION, settings]))
    folder = users_cache() / "tokens" / f"{family}-{digest(json.dumps(contents))}"

    def make(partial: Path) -> None:
        partial.mkdir()
        facts: dict[str, Any] = {}
        _write(tokenise(facts), partial)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        (partial / _FACTS).write_text(json.dumps(facts | {"sizes": sizes}))

    ensure_cache(folder, make, lambda: _is_whole(folder), progress, "Set XDG_CACHE_HOME")
    facts = json.loads((folder / _FACTS).read_bytes())
    names = sorted({Path(file).stem for file in facts["sizes"]})
    return {name: Sequences(folder, name) for name in names}, facts


def _write(groups: Iterable[Columns], folder: Path) -> None:
    """Written and not mapped: a full disk is then an error, and not a SIGBUS."""
    with ExitStack() as stack:
        files: dict[str, list[Any]] = {}
        for columns in groups:
            for name, rows in columns.items():
                if name not in files:
                    paths = (folder / f"{name}.{kind}" for kind in ("ids", "offsets"))
                    files[name] = [stack.enter_context(path.open("wb")) for path in paths]
                    files[name][1].write(np.int64(0).tobytes())
                ids, offsets = files[name]
                ends = np.cumsum(list(map(len, rows)), dtype=np.int64)
                offsets.write((ends + ids.tell() // 4).tobytes())
                ids.write(np.fromiter(chain.from_iterable(rows), np.int32, ends[-1]).tobytes())
        for file in chain.from_iterable(files.values()):
            file.flush()
            os.fsync(file.fileno())


def _is_whole(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        sizes = json.loads((folder / _FACTS).read_bytes())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    return False


def _mapped(path: Path, dtype: type) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
