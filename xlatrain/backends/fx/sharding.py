"""FSDP over a process group, in which each core keeps a `LocalShard` of each split tensor.

A step is traced on whole tensors, between nodes that gather and split them. That graph is right as
it stands, and `partitioning.py` then rewrites it to hold few whole tensors at a time.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from xlatrain.backends.fx import collectives
from xlatrain.backends.fx.graph import add_node, recorder
from xlatrain.backends.protocols import Device
from xlatrain.sharding.mesh import DATA, Mesh, PartitionSpec
from xlatrain.sharding.shards import LocalShard, Shards, shards_of, without_padding

T = TypeVar("T")


class ProcessSharding:
    """The `Sharding` and the `Gathering` of a back end that has a process for each core."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def cores_of_process(self) -> list[int]:
        return [dist.get_rank()]

    def upload_sharded(
        self,
        part: Tensor,
        mesh: Mesh,
        spec: PartitionSpec,
        shape: Sequence[int] | None = None,
        start: Sequence[int] | None = None,
    ) -> Any:
        (shard,) = shards_of(part, mesh, spec, shape, start)
        return LocalShard(self._device.upload(shard), torch.Size(shape or part.shape), _dim(spec))

    def download_shards(self, tensor: Any, mesh: Mesh, spec: PartitionSpec) -> Shards:
        return without_padding([self._device.download(tensor.local)], tensor.shape, mesh, spec)

    def pin(self, tensor: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
        if isinstance(tensor, LocalShard) or not any(spec):
            return tensor
        shape, dim = mesh.shard_shape(tensor.shape, spec), _dim(spec)
        return LocalShard(_call(own_shard, shape, tensor, self._rank, dim=dim), tensor.shape, dim)

    def gather(self, tree: T) -> T:
        def whole(leaf: Any) -> Any:
            if not isinstance(leaf, LocalShard):
                return leaf
            return _call(gather, leaf.shape, leaf.local, dim=leaf.dim, size=leaf.shape[leaf.dim])

        return tree_map(whole, tree, is_leaf=LocalShard.is_one)

    def scatter(self, gradient: Tensor, weight: Any) -> Any:
        if not isinstance(weight, LocalShard):
            return gradient
        local = _call(scatter, weight.local.shape, gradient, dim=weight.dim)
        return LocalShard(local, weight.shape, weight.dim)

    @cached_property
    def _rank(self) -> Tensor:
        """A tensor, since all cores must run one program. DTensor would slice at a constant."""
        return self._device.upload(torch.tensor([dist.get_rank()]))


def gather(shard: Tensor, *, dim: int, size: int) -> Tensor:
    """The whole tensor, which has `size` along `dim`."""
    stacked = collectives.all_gather(shard[None].contiguous())
    return stacked.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, size).contiguous()


def scatter(whole: Tensor, *, dim: int) -> Tensor:
    """This core's shard of the mean of all cores' tensors."""
    total = collectives.reduce_scatter(_stacked(whole, dim).contiguous())
    return total[0] / collectives.world_size()


def own_shard(whole: Tensor, rank: Tensor, *, dim: int) -> Tensor:
    """This core's shard of a tensor that all cores have."""
    return _stacked(whole, dim).index_select(0, rank)[0].contiguous()


def reduce(shard: Tensor, dim: int, operation: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    """A reduction of the whole tensor, which DTensor computes from shards that have no padding."""
    from torch.distributed.tensor import DTensor, Shard  # It is slow to import.

    shape = [n * collectives.world_size() if i == dim else n for i, n in enumerate(shard.shape)]
    like, mesh = torch.empty(shape, device="meta"), _device_mesh(shard.device.type)
    split = DTensor.from_local(shard, mesh, [Shard(dim)], shape=like.shape, stride=like.stride())
    partial = operation(split, *args, **kwargs)
    with collectives.waiting():
        return partial.full_tensor()


@cache
def _device_mesh(device: str) -> Any:
    return dist.DeviceMesh.from_group(dist.group.WORLD, device)  # type: ignore[arg-type]


def _stacked(whole: Tensor, dim: int) -> Tensor:
    """Every core's shard, along a new first dimension."""
    cores = collectives.world_size()
    if missing := -whole.shape[dim] % cores:
        whole = F.pad(whole, [0, 0] * (whole.ndim - 1 - dim) + [0, missing])
    return whole.unflatten(dim, (cores, -1)).movedim(dim, 0)


def _dim(spec: PartitionSpec) -> int:
    return spec.index(DATA)


def _call(
    function: Callable[..., Tensor], shape: Sequence[int], *operands: Tensor, **options: int
) -> Tensor:
    """Call `function`, or in a trace add a node that will. Its result has `shape`."""
    if (recording := recorder()) is None:
        return function(*operands, **options)
    result = recording.fake(torch.Size(shape), operands[0].dtype)
    add_node(function, list(operands), result, options)
    return result
