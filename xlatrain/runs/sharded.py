"""Sharded tensors in a checkpoint, planned by torch.distributed.checkpoint.

Its planners decide which host writes each shard, check that the shards cover their tensor, and
map them back. The files are ours, since its own are pickles and have no checksums.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from xlatrain.sharding.deferred import Deferred
from xlatrain.sharding.shards import Shards
from xlatrain.trees import Named

# For each sharded tensor: its `shape`, `dtype` and `piece_shape`.
Index = dict[str, dict[str, Any]]


def shards_to_write(
    sharded: dict[str, Shards], all_gather: Callable[[Any], list[Any]], host: int
) -> tuple[Named, Index]:
    """The shards that this host must write, by their stored names, and the `Index`.

    Every host must call this, as they all-gather their plans.
    """
    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({name: _Writable(shards) for name, shards in sharded.items()})
    plans, _ = planner.create_global_plan(all_gather(planner.create_local_plan()))
    mine = {
        _key(item.index): sharded[item.index.fqn].held[tuple(item.index.offset or ())]
        for item in plans[host].items
    }
    index = {
        name: {
            "shape": shards.shape,
            "dtype": str(shards.dtype).removeprefix("torch."),
            "piece_shape": shards.shard_shape,
        }
        for name, shards in sharded.items()
    }
    return mine, index


def put_together(stored: Iterable[tuple[str, torch.Tensor]], index: Index) -> Named:
    """`stored` with each shard moved into its whole tensor. Raises KeyError if one is missing."""
    described = {name: _described(**entry) for name, entry in index.items()}
    tensors = {n: torch.empty(d.size, dtype=d.properties.dtype) for n, d in described.items()}
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(dict(tensors), Metadata(dict(described)))
    wanted = {_key(item.storage_index): item for item in planner.create_local_plan().items}
    for name, tensor in stored:
        if name in wanted:
            planner.resolve_tensor(wanted.pop(name)).copy_(tensor)
        else:
            tensors[name] = tensor
    if wanted:
        raise KeyError(next(iter(wanted)))
    return tensors


def put_together_later(stored: Iterable[tuple[str, torch.Tensor]], index: Index) -> Named:
    """As `put_together`, for deferred shards. Each whole tensor is deferred too."""
    tensors = dict(stored)

    def read(name: str, shards: Named) -> torch.Tensor:
        return put_together(shards.items(), {name: index[name]})[name]

    for name, entry in index.items():
        whole = _described(**entry)
        keys = (_key(MetadataIndex(name, chunk.offsets)) for chunk in whole.chunks)
        shards = {key: tensors.pop(key) for key in keys}
        tensors[name] = Deferred(whole.size, whole.properties.dtype, partial(read, name, shards))
    return tensors


class _Writable:
    def __init__(self, shards: Shards) -> None:
        self._shards = shards

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        whole = TensorProperties(self._shards.dtype), torch.Size(self._shards.shape)
        return [
            WriteItem(
                MetadataIndex(name, corner),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(_chunk(corner, shard.shape), *whole),
            )
            for corner, shard in self._shards.held.items()
        ]


def _described(shape: list[int], dtype: str, piece_shape: list[int]) -> TensorStorageMetadata:
    along = [
        [(start, min(step, size - start)) for start in range(0, size, step)]
        for size, step in zip(shape, piece_shape, strict=True)
    ]
    chunks = [_chunk(*zip(*spans, strict=True)) for spans in itertools.product(*along)]
    return TensorStorageMetadata(TensorProperties(getattr(torch, dtype)), torch.Size(shape), chunks)


def _chunk(corner: Sequence[int], shape: Sequence[int]) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(corner), torch.Size(shape))


def _key(index: MetadataIndex) -> str:
    return f"{index.fqn}@{','.join(map(str, index.offset or ()))}"
