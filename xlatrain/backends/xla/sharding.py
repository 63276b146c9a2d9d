"""Tensors that GSPMD splits over a mesh. Only for a process that uses SPMD."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch_xla.distributed.spmd import ShardingType

from xlatrain.backends.xla.transfer import READING, XLAC
from xlatrain.sharding.mesh import Mesh, PartitionSpec
from xlatrain.sharding.shards import Shards, shards_of, without_padding


def cores_of_process() -> list[int]:
    """The ordinals of this process's cores, in the order in which a tensor lists its shards."""
    return [int(name.split(":")[1]) for name in XLAC._xla_get_runtime_devices()]


def upload_sharded(
    part: torch.Tensor,
    mesh: Mesh,
    spec: PartitionSpec,
    shape: Sequence[int] | None = None,
    start: Sequence[int] | None = None,
) -> torch.Tensor:
    """Send each of this host's cores its shard, and no more."""
    shards, shape = shards_of(part, mesh, spec, shape, start), list(shape or part.shape)
    return XLAC._global_tensor_from_cpu_shards(shards, _sharding(mesh, spec), shape)


def download_shards(tensor: torch.Tensor, mesh: Mesh, spec: PartitionSpec) -> Shards:
    """Fetch this host's shards. A plain download would first gather the tensor on every core."""
    if XLAC._get_xla_sharding_spec(tensor) != sharding_text(mesh, spec):
        raise RuntimeError("a tensor is not sharded as it was meant to be")
    with READING:
        (shards,) = XLAC._get_local_shards([tensor])
    return without_padding([shard for shard, _ in shards], tensor.shape, mesh, spec)


def pin(tensor: torch.Tensor, mesh: Mesh, spec: PartitionSpec) -> torch.Tensor:
    """In a trace: the same values, which the compiler must keep split by `spec`."""
    pinned = tensor.detach().clone()
    XLAC._xla_annotate_custom_sharding(pinned, _sharding(mesh, spec))
    return pinned


def sharding_text(mesh: Mesh, spec: PartitionSpec) -> str:
    """The sharding as HLO writes it, such as `{devices=[2,1]0,1}`."""
    tiles = mesh.tiles(spec)
    *sizes, copies = tiles.shape
    if copies == mesh.cores:
        return "{replicated}"
    sizes, ending = (sizes, "") if copies == 1 else (tiles.shape, " last_tile_dim_replicate")
    return f"{{devices=[{','.join(map(str, sizes))}]{','.join(map(str, tiles.flat))}{ending}}}"


@cache
def _sharding(mesh: Mesh, spec: PartitionSpec) -> Any:
    """Build an `OpSharding`. torch_xla's Mesh takes only real devices, and a plan has none."""
    tiles = mesh.tiles(spec)
    copies = tiles.shape[-1]
    if copies == mesh.cores:
        return XLAC.OpSharding([], [], [], ShardingType.REPLICATED)
    if copies == 1:
        return XLAC.OpSharding(tiles[..., 0].tolist(), [], [], ShardingType.TILED)
    groups = torch.arange(mesh.cores // copies).view(tiles.shape[:-1]).tolist()
    return XLAC.OpSharding([], groups, tiles.reshape(-1, copies).tolist(), ShardingType.PARTIAL)
