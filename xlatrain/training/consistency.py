"""On a pod each host runs the user's script by itself, and may come to other inputs."""

import hashlib
import json
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from xlatrain.data.feed.batches import Fetcher
from xlatrain.data.splits import Splits
from xlatrain.errors import InputError
from xlatrain.trees import shapes
from xlatrain.worker.identity import Worker

_EXAMPLES_COMPARED = 16
_PATHS = ("output_dir", "import_paths", "init_from")


def require_same_recipe(worker: Worker, recipe: dict[str, Any]) -> None:
    shared = recipe | {"data": recipe["data"] | {"root": None}} | dict.fromkeys(_PATHS)
    texts = worker.exchange({key: json.dumps(value, default=repr) for key, value in shared.items()})
    if keys := [key for key in texts[0] if any(t.get(key) != texts[0][key] for t in texts)]:
        raise InputError(
            f"The hosts' recipes differ in {', '.join(keys)}. Give all the same recipe, and the "
            "same version of xlatrain."
        )


def require_same_data(worker: Worker, data: Splits, seed: int) -> None:
    """Goes by a few examples. What a host cannot read alike twice is noise, and is left out."""
    mine: dict[tuple[Any, ...], object] = {}
    for split, dataset in (("training", data.train), ("validation", data.val)):
        if dataset is None or isinstance(dataset, IterableDataset) or not worker.leads_host:
            continue
        mine[split, "size"] = size = len(dataset)  # type: ignore[arg-type]
        fetcher = Fetcher(dataset, data.collate, seed)
        for index in range(0, size, max(size // _EXAMPLES_COMPARED, 1)):
            first, again = (_digests(fetcher[0, [index]]) for _ in range(2))
            mine |= {(split, index, part): digest for part, digest in first & again}
    agreed: dict[Any, object] = {}
    for theirs in worker.exchange(mine):
        for key, value in theirs.items():
            if agreed.setdefault(key, value) != value:
                raise InputError(
                    f"The hosts have different {key[0]} data. Give all the same files, and call "
                    "torch.manual_seed before a random_split."
                )


def take_masters_weights(worker: Worker, model: nn.Module) -> None:
    tensors = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]
    everyones = worker.exchange((shapes(tensors), [_digest(tensor) for tensor in tensors]))
    if any(theirs[0] != everyones[0][0] for theirs in everyones):
        raise InputError("The hosts built models of different shapes. Give all the same code.")
    for i, tensor in enumerate(tensors):
        if len({digests[i] for _, digests in everyones}) > 1:
            tensor.copy_(
                worker.exchange(tensor.clone() if worker.is_master else tensor.new_empty(0))[0]
            )


def _digests(batch: Any) -> set[tuple[int, str]]:
    if isinstance(batch, Exception):
        raise batch
    return {(part, _digest(tensor)) for part, tensor in enumerate(batch.tensors)}


def _digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(
        tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data
    ).hexdigest()
