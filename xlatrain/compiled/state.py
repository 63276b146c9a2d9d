"""A run's tensors, and how they are packed into few device buffers between steps."""

from collections import defaultdict
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from xlatrain.compiled.transforms.placement import Placement
from xlatrain.errors import InputError
from xlatrain.trees import Named, Tensors, map_tensors

Group = TypeVar("Group")

_MOST_PACKED_ELEMENTS = 2**16


class TrainState(NamedTuple, Generic[Group]):
    """Every tensor that lasts from one step to the next: by name, or packed into buffers.

    A function that takes or changes only some of the groups leaves the others empty.
    """

    weights: Group
    buffers: Group
    # By "parameter/key", as in "head.weight/exp_avg".
    optimizer: Group
    # Parameters that no step changes. Programs only read them, and do not give them back.
    frozen: Group

    def updated(self, changes: "TrainState[Group]") -> "TrainState[Group]":
        return TrainState(*(new or old for new, old in zip(changes, self, strict=True)))

    def only(self, *groups: str) -> "TrainState[Group]":
        named = zip(self._fields, self, strict=True)
        return TrainState(*(group if name in groups else type(group)() for name, group in named))

    def of_model(self) -> "TrainState[Group]":
        return self.only("weights", "buffers", "frozen")

    def changing(self) -> "TrainState[Group]":
        return self.only("weights", "buffers", "optimizer")


NamedState = TrainState[Named]
PackedState = TrainState[Tensors]


class Packing:
    """Converts a `NamedState` to a `PackedState` and back.

    Replaying costs the host a fixed time for each buffer, and two thirds of a typical model's
    tensors are biases, norms and counters. So vectors and scalars of one dtype share a buffer.

    Under `scan_layers` the host has a tensor for each parameter, and the device one for each stack.
    """

    def __init__(self, like: NamedState, placement: Placement) -> None:
        self.placement, self._backend = placement, placement.backend
        self._stacks = stacks = placement.stacks
        if stacks:
            like = TrainState(*map(stacks.stack, map_tensors(lambda t: t.to("meta"), like)))
        self._groups = [_GroupPacking(named, placement) for named in like]

    def upload(self, state: NamedState) -> PackedState:
        pairs = zip(self._groups, state, strict=True)
        return TrainState(*(self._upload(group, named) for group, named in pairs))

    def _upload(self, group: "_GroupPacking", named: Named) -> Tensors:
        if not (self._stacks and named):
            return [*self.placement.upload(group.pack(named)).values()]
        buffers: Tensors = []
        for names in group.bundles:  # One by one, as stacking makes a copy on the host.
            bundle = _joined([self._stacks.gather(named, name) for name in names])
            buffers += self.placement.upload({names[0]: bundle}).values()
        return buffers

    def download(self, state: PackedState, deferred: bool = False) -> TrainState[Any]:
        """Copy to the host, by name. A tensor that is split comes as this host's `Shards`."""
        deferred &= not self._stacks  # Each row that was read would fetch its whole stack.
        pairs, download = zip(self._groups, state, strict=True), self.placement.download
        groups = (g.unpack(download(g.label(b), deferred)) for g, b in pairs)
        return TrainState(*map(self._stacks.unstack, groups))

    def pack(self, state: NamedState) -> PackedState:
        """Join a traced state's small tensors, and pin the sharding of all."""
        pairs = zip(self._groups, state, strict=True)
        return TrainState(*([*self.placement.pin(g.pack(named)).values()] for g, named in pairs))

    def unpack(self, state: PackedState) -> NamedState:
        return TrainState(*(g.unpack(b) for g, b in zip(self._groups, state, strict=True)))

    def separate(self, state: PackedState) -> NamedState:
        """Unpack into a device buffer for each tensor, as a trace's inputs must be."""
        backend, separate = self._backend, self.unpack(state)
        for group, buffers, named in zip(self._groups, state, separate, strict=True):
            for names, buffer in zip(group.bundles, buffers, strict=False):
                if names[1:]:
                    named |= backend.upload(group.split(names, backend.download(buffer)))
        return separate


def _joined(tensors: Tensors) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors]) if tensors[1:] else tensors[0]


class _GroupPacking:
    def __init__(self, like: Named, placement: Placement) -> None:
        self._shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in like.items()}
        alone, shared = [], defaultdict(list)
        for name, tensor in like.items():
            is_small = tensor.ndim <= 1 and 0 < tensor.numel() <= _MOST_PACKED_ELEMENTS
            if is_small and not placement.is_split(name, tensor):
                shared[tensor.dtype].append(name)
            else:
                alone.append([name])
        # The names of the tensors in each buffer. The first also names the buffer.
        self.bundles: list[list[str]] = [*alone, *shared.values()]

    def label(self, buffers: Tensors) -> Named:
        return {names[0]: buffer for names, buffer in zip(self.bundles, buffers, strict=False)}

    def pack(self, named: Named) -> Named:
        if not named:
            return {}
        self._check(named)
        return {names[0]: _joined([named[name] for name in names]) for names in self.bundles}

    def unpack(self, buffers: Tensors) -> Named:
        if not buffers:
            return {}
        named: Named = {}
        for names, buffer in zip(self.bundles, buffers, strict=True):
            named |= self.split(names, buffer) if names[1:] else {names[0]: buffer}
        return {name: named[name] for name in self._shapes}

    def split(self, names: list[str], buffer: torch.Tensor) -> Named:
        shapes = [self._shapes[name][0] for name in names]
        parts = buffer.split([shape.numel() for shape in shapes])
        return {n: part.view(s) for n, s, part in zip(names, shapes, parts, strict=True)}

    def _check(self, named: Named) -> None:
        for name, (shape, dtype) in self._shapes.items():
            if (named[name].shape, named[name].dtype) != (shape, dtype):
                raise InputError(
                    f"{name} changed from {dtype} {list(shape)} to {named[name].dtype} "
                    f"{list(named[name].shape)} during a step. Give it its final shape and dtype "
                    "from the start."
                )
