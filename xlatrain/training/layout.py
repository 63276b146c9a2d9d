"""The run's state as the few device buffers that programs pass from step to step."""

from collections import defaultdict
from typing import Any

import torch

from xlatrain.backends.xla.transfer import download, upload
from xlatrain.compiled.placement import Placement
from xlatrain.errors import InputError
from xlatrain.trees import Named, Tensors

# Tensors by name, in groups: "weights", "buffers" and the optimizer's "slots".
Groups = dict[str, Named]
State = dict[str, Tensors]

_MOST_PACKED_ELEMENTS = 2**16


class Layout:
    """Vectors and scalars of one dtype share a buffer, which goes by the name of the first.

    Replaying costs the host a fixed time for each buffer, and two thirds of a typical model's
    tensors are biases, norms and counters.
    """

    def __init__(self, groups: Groups, placement: Placement) -> None:
        self.placement = placement
        self._forms = {
            group: {name: (t.shape, t.dtype) for name, t in named.items()}
            for group, named in groups.items()
        }
        self._bundles = {group: _bundles(named, placement) for group, named in groups.items()}

    def upload(self, groups: Groups) -> State:
        return {g: [*self.placement.upload(self._pack(g, groups[g])).values()] for g in groups}

    def download(self, state: State) -> dict[str, dict[str, Any]]:
        """As `unpack` on the host. A tensor that is split comes as this host's `Pieces`."""
        if self.placement.mesh is None:
            return self.unpack(download(state))
        named = self.by_name(state)
        return self.unpack(
            {g: [self.placement.download(*item) for item in named[g].items()] for g in named}  # type: ignore[misc]
        )

    def pack(self, groups: Groups) -> State:
        """In a trace."""
        return {g: [*self.placement.pin(self._pack(g, groups[g])).values()] for g in groups}

    def unpack(self, state: State) -> Groups:
        return {group: self._unpack(group, buffers) for group, buffers in state.items()}

    def by_name(self, state: State) -> Groups:
        return {
            group: {names[0]: b for names, b in zip(self._bundles[group], buffers, strict=True)}
            for group, buffers in state.items()
        }

    def spread(self, state: State) -> Groups:
        """As `unpack`, but every tensor is a buffer of its own, as tracing needs."""
        groups = self.unpack(state)
        for group, buffers in state.items():
            for names, buffer in zip(self._bundles[group], buffers, strict=True):
                if names[1:]:
                    groups[group].update(upload(self._split(group, names, download(buffer))))
        return groups

    def _pack(self, group: str, named: Named) -> Named:
        self._check(group, named)
        return {
            first: torch.cat([named[n].reshape(-1) for n in (first, *rest)])
            if rest
            else named[first]
            for first, *rest in self._bundles[group]
        }

    def _unpack(self, group: str, buffers: Tensors) -> Named:
        named: Named = {}
        for names, buffer in zip(self._bundles[group], buffers, strict=True):
            named |= self._split(group, names, buffer) if names[1:] else {names[0]: buffer}
        return {name: named[name] for name in self._forms[group]}

    def _split(self, group: str, names: list[str], buffer: torch.Tensor) -> Named:
        shapes = [self._forms[group][name][0] for name in names]
        pieces = buffer.split([shape.numel() for shape in shapes])
        return {n: piece.view(s) for n, s, piece in zip(names, shapes, pieces, strict=True)}

    def _check(self, group: str, named: Named) -> None:
        for name, (shape, dtype) in self._forms[group].items():
            if (named[name].shape, named[name].dtype) != (shape, dtype):
                raise InputError(
                    f"{name} changed from {dtype} {list(shape)} to {named[name].dtype} "
                    f"{list(named[name].shape)} during a step. Give it its final shape and dtype "
                    "from the start."
                )


def _bundles(named: Named, placement: Placement) -> list[list[str]]:
    """The names that each buffer holds."""
    alone, shared = [], defaultdict(list)
    for name, tensor in named.items():
        is_small = tensor.ndim <= 1 and 0 < tensor.numel() <= _MOST_PACKED_ELEMENTS
        if is_small and not placement.is_split(name, tensor):
            shared[tensor.dtype].append(name)
        else:
            alone.append([name])
    return [*alone, *shared.values()]
