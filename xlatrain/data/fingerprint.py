"""A cheap fingerprint of the data: a few examples from all over each split.

It must survive what a true resume may change: random augmentation, moved files, and the last
bits that another version of a decoder gives. A stream is known only by its files' names and
sizes, by what it takes of them and by its code, as reading it could use it up.
"""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

from xlatrain.data.io.files import digest
from xlatrain.data.sources.arrays import are_labels
from xlatrain.data.sources.streams.adapting import takes_shards
from xlatrain.data.sources.streams.stream import Source, Stream, file_name
from xlatrain.data.sources.vision.images import ImageFiles
from xlatrain.data.sources.vision.transformed import Transformed
from xlatrain.data.splits import Arrays, Splits
from xlatrain.origins import is_users_code, is_users_own
from xlatrain.recipe.lookup import is_builtin, resolve
from xlatrain.recipe.schema import Data
from xlatrain.runs.fingerprints import Fact, Fingerprint, versions_of
from xlatrain.seeding import GENERATORS, generator_states, keeping_generators, seeded

_EXAMPLES = 32
_SECONDS_A_SPLIT = 3.0
_VALUES_KEPT = 8
_MOST_PARTS = 16
_MOST_LABELS = 10**6
_MOST_NUMBERS = 2**25
_GOLDEN_RATIO = 0.6180339887498949


def data_fingerprint(splits: Splits) -> Fingerprint:
    facts: Fingerprint = {}
    for name, data in (("training", splits.train), ("validation", splits.val)):
        # A transform gets other pixels under data.cache, which a resumed run may change.
        data = data.source if isinstance(data, Transformed) else data
        if isinstance(data, Stream):
            facts |= _of_stream(data.source, name)
        elif data is not None and not isinstance(data, IterableDataset):
            facts[f"the number of {name} examples"] = Fact(str(len(data)))  # type: ignore[arg-type]
            with GENERATORS, keeping_generators():
                facts |= _sampled(data, name)
            if isinstance(data, Arrays):
                facts |= _labels(data, name) | _whole_numbers(data, name)
            elif isinstance(data, ImageFiles):
                facts |= _labels(Arrays(torch.from_numpy(data.labels)), name)
    if splits.sample_weights is not None:
        facts["a sample weight"] = Fact(_digest(splits.sample_weights.float().numpy().tobytes()))
    return facts


def data_code(splits: Splits, section: Data) -> dict[str, Any]:
    """The user's code that sampled examples do not show, such as the filter of a stream's fold."""
    code = {"data.transform": resolve(section.transform)}
    for name, data in (("training", splits.train), ("validation", splits.val)):
        if isinstance(data, Stream):
            code[f"the {name} stream"] = data.source.code()
        elif isinstance(data, IterableDataset) and is_users_own(type(data)):
            code[f"the {name} stream"] = data
    if splits.collate and (section.collate_fn or is_users_code(splits.collate.train)):
        code["data.collate_fn"] = splits.collate.train, splits.collate.val
    source = None if is_builtin(section.name) else resolve(section.name)
    if callable(source) and takes_shards(source, section.args):
        code["data"] = source
    return code


def _of_stream(source: Source, split: str) -> Fingerprint:
    facts = {f"what the {split} stream takes": Fact(source.selection or "all")}
    if paths := sorted(set(source.names())):
        files = sorted(set(map(file_name, paths)))
        listed = f"{files[0]} and {len(files) - 1} more{_digest(repr(files).encode())}"
        facts[f"the {split} stream's files"] = Fact(listed)
        # Folds' files often have the same names. A packed one's size varies with when it was made.
        for path in paths[:_EXAMPLES] if len(files) == len(paths) else ():
            if os.path.isfile(path) and not path.endswith("gz"):  # noqa: PTH113 - it may be a URL
                size = Path(path).stat().st_size
                facts[f"the size of the {split} stream's {file_name(path)}"] = Fact(f"{size:,}")
    return {name: fact._replace(versions=source.versions) for name, fact in facts.items()}


def _sampled(data: Any, split: str) -> Fingerprint:
    """Reads each example under one seed twice, and under another if it draws random numbers.

    A part that varies under one seed has a generator of its own, and is left out. One that varies
    with the seed is compared only under the same libraries, as others may draw otherwise.
    """
    found: dict[tuple[int, str], Fact] = {}
    unseeded, drawn = set(), set()
    order, deadline = _order_by_file(data), time.monotonic() + _SECONDS_A_SPLIT
    for count in range(_EXAMPLES):
        # Any first few of these are spread evenly, in case time runs out.
        place = int(count * _GOLDEN_RATIO % 1 * len(data)) if len(data) > _EXAMPLES else count
        place %= len(data)
        (first, draws), (again, _) = (_read(data, order[place], seed=0) for _ in range(2))
        other = _read(data, order[place], seed=count + 1)[0] if draws else first
        unseeded |= {part for part in first if repr(first[part]) != repr(again.get(part))}
        drawn |= {part for part in first if repr(first[part]) != repr(other.get(part))}
        found |= {(place, part): fact for part, fact in first.items()}
        if time.monotonic() > deadline and count >= _EXAMPLES // 8:
            break
    versions = f"{sys.version_info[:2]} {versions_of('torch', 'numpy', 'PIL')}"
    return {
        f"{split} example {place}{part}": fact._replace(versions=versions * (part in drawn))
        for (place, part), fact in found.items()
        if part not in unseeded
    }


def _read(data: Any, index: int, seed: int) -> tuple[dict[str, Fact], bool]:
    """A fact for each part of an example, and whether reading it drew random numbers."""
    with seeded(seed):
        before = generator_states()
        try:
            parts = dict(islice(_parts(data[int(index)], ""), _MOST_PARTS))
        except Exception:  # It may need a loader process. A real error is raised by the loader.
            parts = {}
        return parts, generator_states() != before


def _order_by_file(data: Any) -> Any:
    """The indices in the order of the data set's own list of files, if it has one.

    A folder that was copied lists its files in another order, and is still the same data.
    """
    for rows in getattr(data, "__dict__", {}).values():
        if isinstance(rows, list) and len(rows) == len(data):
            paths = [row[0] if isinstance(row, tuple | list) and row else row for row in rows]
            if all(isinstance(path, str | os.PathLike) for path in paths):
                return sorted(range(len(paths)), key=list(map(os.fspath, paths)).__getitem__)
    return range(len(data))


def _parts(value: Any, path: str) -> Iterator[tuple[str, Fact]]:
    if isinstance(value, list) and all(isinstance(item, Number) for item in value):
        value = np.array(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _parts(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for place, item in enumerate(value):
            yield from _parts(item, f"{path}[{place}]")
    elif isinstance(value, str | os.PathLike):  # Of a path, only the name stays when it moves.
        yield path, Fact(_digest(os.fspath(value).rpartition("/")[2].encode(errors="replace")))
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
        value = value.detach().cpu()
        yield from _parts((value.float() if value.is_floating_point() else value).numpy(), path)
    elif isinstance(value, np.ndarray | np.generic | Number | Image.Image):
        array = np.asarray(value)
        if array.size and array.dtype.kind in "biufc":
            yield path, _sketch(array.real)


def _sketch(array: np.ndarray) -> Fact:
    """Whole numbers exactly; pixels and floats by a few values, which may differ a little."""
    if array.dtype.kind != "f" and not (array.dtype == np.uint8 and array.ndim > 1):
        shown = array.item() if array.size == 1 else ""
        return Fact(f"{shown}{_digest(array.astype(np.int64).tobytes())}")
    values = np.nan_to_num(array.ravel().astype(np.float64), posinf=0, neginf=0)
    places = (np.arange(1, _VALUES_KEPT + 1) * _GOLDEN_RATIO % 1 * len(values)).astype(int)
    kept = values if len(values) <= _VALUES_KEPT else [*values[places], values.mean()]
    # A row of a table may mix huge and tiny numbers. A picture's share one scale.
    tolerance = 0.03 * np.ptp(values) if array.ndim > 1 else 1e-3 * np.median(np.abs(values))
    return Fact([float(f"{value:.6g}") for value in kept], float(f"{tolerance:.2g}") + 1e-6)


def _labels(data: Arrays, split: str) -> Fingerprint:
    """In memory, every label is cheap to read."""
    stride = len(data) // _MOST_LABELS + 1
    columns = [column for column in tree_leaves(data.columns) if are_labels(column)]
    labels = b"".join(column[::stride].long().numpy().tobytes() for column in columns)
    return {f"a {split} label": Fact(_digest(labels))} if labels else {}


def _whole_numbers(data: Arrays, split: str) -> Fingerprint:
    """Tokens, masks and pixels in memory. Another decoder or tokenizer may change a few."""
    facts, versions = {}, versions_of("torch", "numpy", "PIL", "tokenizers")
    for number, column in enumerate(tree_leaves(data.columns)):
        if not (column.is_floating_point() or column.is_complex() or are_labels(column)):
            rows = column[:: column.numel() // _MOST_NUMBERS + 1]
            content = (rows if rows.dtype == torch.uint8 else rows.int()).numpy().tobytes()
            facts[f"column {number} of the {split} data"] = Fact(_digest(content), 0.0, versions)
    return facts


def _digest(content: bytes) -> str:
    return f"#{digest(content, 12)}"
