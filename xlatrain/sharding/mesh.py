"""Cores arranged in a grid, and the rules by which its axes split each parameter."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xlatrain.errors import InputError
from xlatrain.patterns import matching

# The axis that splits the batch.
DATA = "data"
# For each dimension of a tensor, the axis that splits it.
PartitionSpec = tuple[str | None, ...]
Shapes = Mapping[str, Sequence[int]]


def mesh_axes(wanted: Mapping[str, int], cores: int, hosts: int = 1) -> dict[str, int]:
    """The recipe's `mesh` with `data` first, so that the other axes join neighbouring cores."""
    others = {axis: size for axis, size in wanted.items() if axis != DATA}
    axes = {DATA: wanted.get(DATA, max(cores // math.prod(others.values()), 1)), **others}
    if math.prod(axes.values()) != cores:
        sizes = " x ".join(f"{axis} {size}" for axis, size in axes.items())
        raise InputError(
            f"mesh is {sizes}, but the run has {cores} core{'s' * (cores > 1)}. Make the sizes "
            "multiply to that, or set cores."
        )
    if axes[DATA] % hosts and hosts % axes[DATA]:
        raise InputError(
            f"mesh.data is {axes[DATA]}, which {hosts} hosts cannot share evenly. Make one a "
            "multiple of the other."
        )
    return axes


@dataclass(frozen=True)
class Mesh:
    """A grid of all cores with named axes, as one host sees it.

    Where each core is a process of its own, it counts as a host here.
    """

    axes: tuple[tuple[str, int], ...]
    # XLA's ordinals of each host's cores. They fill the grid in this order.
    hosts: tuple[tuple[int, ...], ...]
    host: int = 0

    @classmethod
    def of(cls, wanted: Mapping[str, int], hosts: Sequence[Sequence[int]], host: int = 0) -> "Mesh":
        axes = mesh_axes(wanted, sum(map(len, hosts)), len(hosts))
        return cls(tuple(axes.items()), tuple(map(tuple, hosts)), host)

    @property
    def cores(self) -> int:
        return math.prod(size for _, size in self.axes)

    def size(self, axis: str | None) -> int:
        return 1 if axis is None else dict(self.axes)[axis]

    @property
    def data_share(self) -> tuple[int, int]:
        """Which part of each batch this host's cores need, and how many parts there are."""
        parts = min(len(self.hosts), self.size(DATA))
        return self.host * parts // len(self.hosts), parts

    def tiles(self, spec: PartitionSpec) -> "np.ndarray[Any, Any]":
        """The cores by the shard that they hold. Along the last axis are those with the same."""
        names = [axis for axis, _ in self.axes]
        grid = np.array(self.hosts).reshape([size for _, size in self.axes])
        order = [*filter(None, spec), *(axis for axis in names if axis not in spec)]
        return grid.transpose([names.index(a) for a in order]).reshape(*map(self.size, spec), -1)

    def shard_shape(self, shape: Sequence[int], spec: PartitionSpec) -> tuple[int, ...]:
        """Where a dimension does not divide, XLA pads the last shards."""
        return tuple(-(-n // self.size(axis)) for n, axis in zip(shape, spec, strict=True))

    def corners(self, shape: Sequence[int], spec: PartitionSpec) -> list[tuple[int, ...]]:
        """Where the shard of each of this host's cores starts."""
        tiles, shard = self.tiles(spec), self.shard_shape(shape, spec)
        places = (np.argwhere(tiles == core)[0][:-1] for core in self.hosts[self.host])
        return [tuple((place * shard).tolist()) for place in places]


def specs_by_rule(
    shapes: Shapes, rules: Mapping[str, Sequence[str | None]]
) -> dict[str, PartitionSpec]:
    """The first rule that matches decides. A bias takes as much of it as it has dimensions."""
    specs: dict[str, PartitionSpec] = {}
    for pattern, axes in rules.items():
        names = matching(shapes, [pattern], "sharding")
        if len(axes) > (most := max(len(shapes[name]) for name in names)):
            raise InputError(
                f"sharding: '{pattern}' gives {len(axes)} axes, but its parameters, such as "
                f"{names[0]}, have at most {most} dimension{'s' * (most != 1)}."
            )
        for name in names:
            padded = (*axes, *[None] * len(shapes[name]))
            specs.setdefault(name, padded[: len(shapes[name])])
    return specs


def fully_sharded(shape: Sequence[int], spec: PartitionSpec, mesh: Mesh) -> PartitionSpec:
    """`spec`, with `data` on the free dimension that it pads least, and then the longest.

    Vectors are left whole: they are a thousandth of a model, and each would cost an all-gather.
    """
    parts = mesh.size(DATA)
    free = [i for i, axis in enumerate(spec) if axis is None and shape[i] > 1]
    if DATA in spec or len(shape) < 2 or not free:
        return spec
    best = min(free, key=lambda i: (-shape[i] % parts / shape[i], -shape[i]))
    return (*spec[:best], DATA, *spec[best + 1 :])
