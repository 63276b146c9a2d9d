"""Makes sure that all cores start from one recipe, one model and the same data.

Each process builds its own model and data, and each core reads its own copy of a stream. The run's
seed covers the global generators, but not one that users' code makes for itself.
"""

import hashlib
import itertools
import json
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset, Subset

from xlatrain.data.io.files import Report
from xlatrain.data.loading.batches import Fetcher
from xlatrain.data.sources.streams.stream import Stream, own_copy
from xlatrain.data.splits import Arrays, Splits
from xlatrain.errors import InputError, StrictWarning, strict_notice
from xlatrain.seeding import seeded
from xlatrain.sharding.deferred import Deferred, loaded
from xlatrain.trees import shapes
from xlatrain.worker.identity import Worker

# A digest of each part of an example, by its path.
Digests = dict[str, bytes]

_EXAMPLES_COMPARED = 16
_READINGS_OF_A_SUSPECT = 32
_STREAM_EXAMPLES_SEARCHED = 512
_PATHS = ("output_dir", "import_paths", "init_from")
_SEED_IT = (
    "Each core keeps its share of that order, so some examples are then skipped and "
    "others repeated. Give each of the stream's shuffles a seed, as in .shuffle(1000, seed=0)."
)
_SHARDS_ITSELF = (
    "Each core gets examples of its own from the {split} stream, as when that reads the core's "
    "ordinal. xlatrain shares the stream out too, so most examples would be skipped. Have it give "
    "every core all of them, or give the data function `shard` and `shards` parameters."
)


def require_same_recipe(worker: Worker, recipe: dict[str, Any]) -> None:
    """Refuse a pod whose hosts were given different recipes."""
    if worker.hardware.hosts == 1:
        return
    shared = recipe | {"data": recipe["data"] | {"root": None}} | dict.fromkeys(_PATHS)
    texts = worker.all_gather(
        {key: json.dumps(value, default=repr) for key, value in shared.items()}
    )
    if keys := [key for key in texts[0] if any(t.get(key) != texts[0][key] for t in texts)]:
        raise InputError(
            f"The hosts' recipes differ in {', '.join(keys)}. Give all the same recipe, and the "
            "same version of xlatrain."
        )


def take_masters_weights(worker: Worker, model: nn.Module) -> None:
    """Copy the tensors of the master's model to every process whose own differ."""
    processes, is_first = _processes(worker)
    if processes == 1:
        return
    # Besides parameters and buffers, a module may keep a fixed random matrix as an attribute.
    held = tree_leaves([vars(module) for module in model.modules()])
    distinct = {id(value): value for value in held if isinstance(value, torch.Tensor)}
    tensors = [tensor.detach() for tensor in distinct.values() if tensor.is_cpu]
    mine = (shapes(tensors), [_digest(tensor) for tensor in tensors]) if is_first else None
    everyones = list(filter(None, worker.all_gather(mine)))
    if any(theirs[0] != everyones[0][0] for theirs in everyones):
        raise InputError(
            "The cores' processes built models of different shapes. Give every host the same "
            "code, and a seed to whatever draws the model's sizes."
        )
    for i, tensor in enumerate(tensors):
        if len({digests[i] for _, digests in everyones}) > 1:
            if isinstance(tensor, Deferred):
                raise InputError("The hosts read different weights. Give them all the same files.")
            masters = worker.all_gather(tensor.clone() if worker.is_master else None)[0]
            if is_first and masters is not None:
                tensor.copy_(masters)
    worker.all_gather(None)  # The other core of a process must not read the model sooner.


def require_same_data(worker: Worker, data: Splits, seed: int, is_new: bool = True) -> None:
    """Refuse data that differs among the cores, as they share it out by position."""
    processes, is_first = _processes(worker)
    for split, dataset in (("training", data.train), ("validation", data.val)):
        if dataset is None or max(processes, worker.replicas) == 1:
            continue
        if isinstance(dataset, Stream) and processes == 1:  # Its parts come from one object.
            continue
        if isinstance(dataset, Stream) and len(set(worker.all_gather(dataset.source.order()))) > 1:
            raise InputError(
                f"The cores read the {split} stream in different orders. {_SEED_IT} Sort its list "
                "of files too."
            )
        fetcher = Fetcher(dataset, None, seed)
        if isinstance(dataset, IterableDataset):
            _require_same_order(worker, fetcher, split, strict_notice(worker.notice, is_new))
        elif processes > 1 and _differs(worker, fetcher, is_first):
            files = " Give every host the same files." if worker.hardware.hosts > 1 else ""
            raise InputError(
                f"The cores have different {split} data. Each chip's process loads its own, so "
                "give a seed to whatever shuffles or splits it, as in np.random.default_rng(0), "
                f"and sort any list of files.{files}"
            )


def _require_same_order(worker: Worker, fetcher: Fetcher, split: str, notice: Report) -> None:
    examples = _stream_digests(fetcher)
    mine: list[Digests] = []
    for count in _EXAMPLES_COMPARED, _STREAM_EXAMPLES_SEARCHED:
        mine += itertools.islice(examples, count - len(mine))
        everyones = worker.all_gather(mine)
        parts = [
            [tuple(example.get(path) for example in theirs) for theirs in everyones]
            for path in _paths(itertools.chain(*everyones))
        ]
        agreed = [set(part[0]) for part in parts if len(set(part)) == 1]
        if any(map(_is_reordered, parts)):
            raise InputError(f"The cores read the {split} stream in different orders. {_SEED_IT}")
        # A part that varies, and does so alike on all cores, shows that the rest is augmentation.
        if len(agreed) == len(parts) or any(len(values) > 1 for values in agreed):
            return
    again = list(itertools.islice(_stream_digests(fetcher), _EXAMPLES_COMPARED))
    if all(worker.all_gather(again == mine[:_EXAMPLES_COMPARED])):
        notice(StrictWarning(_SHARDS_ITSELF.format(split=split)))
        return
    notice(
        f"The cores read different examples from the {split} stream. That is harmless if it draws "
        f"new ones at random, but not if it shuffles. {_SEED_IT}"
    )


def _processes(worker: Worker) -> tuple[int, bool]:
    """How many processes the cores span, and whether this core is the first of its own."""
    everyones = worker.all_gather((socket.gethostname(), os.getpid()))
    # Hosts in containers can share both.
    is_first = everyones.index(everyones[worker.ordinal]) == worker.ordinal or worker.leads_host
    return max(len(set(everyones)), worker.hardware.hosts), is_first


def _differs(worker: Worker, fetcher: Fetcher, is_first: bool) -> bool:
    """Compare all that is in memory, and a few examples. Random augmentation is ignored."""
    dataset = fetcher.dataset
    known = worker.all_gather(_known_without_reading(dataset) if is_first else None)
    if any(theirs not in (None, known[0]) for theirs in known):
        return True
    if isinstance(dataset, Arrays):
        return False

    def read(index: int) -> Digests:
        with seeded(fetcher.example_seed(0, index)):
            return dict(_digests(dataset[index]))

    noisy: set[str] = set()
    for index in range(0, len(dataset), max(len(dataset) // _EXAMPLES_COMPARED, 1)):
        if suspects := _varying(worker.all_gather(read(index))) - noisy:
            # One reading may be a rare augmentation. Many that are all alike are the example.
            readings = [read(index) for _ in range(_READINGS_OF_A_SUSPECT)]
            noisy = noisy.union(*worker.all_gather(_varying(readings)))
            if (suspects - noisy) & _varying(worker.all_gather(readings[0])):
                return True
    return False


def _known_without_reading(dataset: Any) -> list[Any]:
    """A data set's length, and digests of its subsets' indices and of its arrays."""
    known: list[Any] = [len(dataset)]
    while isinstance(dataset, Subset):
        known.append(_digest(torch.as_tensor(dataset.indices)))
        dataset = dataset.dataset
    if isinstance(dataset, Arrays):
        known.append(dict(_digests(dataset.columns)))
    return known


def _stream_digests(fetcher: Fetcher) -> Iterator[Digests]:
    """Reads a copy. All examples get one seed, so each is augmented alike wherever it comes."""
    try:
        stream = own_copy(fetcher.dataset)
    except InputError:  # The feed says why it needs a copy too.
        return
    with seeded(fetcher.example_seed(0, -1)):
        examples = iter(stream)
    while True:
        with seeded(fetcher.example_seed(0, 0)):
            following = list(itertools.islice(examples, 1))
        if not following:
            return
        yield dict(_digests(following[0]))


def _is_reordered(by_core: list[tuple[bytes | None, ...]]) -> bool:
    """Whether values recur at other places on other cores, far more often than by chance."""
    placed = {(value, place) for values in by_core for place, value in enumerate(values)}
    moved = len(placed) - len({value for value, _ in placed})
    # Independent draws would repeat within a core as readily as between two.
    repeated = sum(len(values) - len(set(values)) for values in by_core)
    return moved > 8 * (len(by_core) - 1) * (repeated + 1)


def _paths(examples: Iterable[Digests]) -> list[str]:
    return sorted({path for example in examples for path in example})


def _varying(readings: list[Digests]) -> set[str]:
    return {path for path in _paths(readings) if len({r.get(path) for r in readings}) > 1}


def _digests(value: Any, path: str = "") -> Iterator[tuple[str, bytes]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _digests(item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple) and not all(isinstance(v, Number) for v in value):
        for place, item in enumerate(value):
            yield from _digests(item, f"{path}[{place}]")
    elif isinstance(value, torch.Tensor):
        yield path, _digest(value)
    elif isinstance(value, str):  # Hosts may keep a file in different folders.
        yield path, _hash(value.rpartition("/")[2].encode(errors="replace"))
    elif isinstance(value, bytes):
        yield path, _hash(value)
    elif isinstance(value, list | tuple | Number | np.generic | np.ndarray | Image.Image):
        array = np.asarray(value)
        if not array.dtype.hasobject:
            yield path, _hash(array.tobytes())


def _digest(tensor: torch.Tensor) -> bytes:
    dense = loaded(tensor.detach()).to_dense().resolve_conj().reshape(-1).contiguous()
    return _hash(dense.view(torch.uint8).numpy().data)


def _hash(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[:12]
