"""A `Decoder` for a model in the caller's own process, which may change between calls."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from xlatrain.backends.protocols import Backend
from xlatrain.compiled.asserts import Asserts
from xlatrain.compiled.capture.python_state import PythonState, Slot
from xlatrain.compiled.context import step_context
from xlatrain.compiled.state import NamedState, TrainState
from xlatrain.compiled.transforms.attention.choosing import Attention
from xlatrain.compiled.transforms.placement import Placement
from xlatrain.errors import InputError
from xlatrain.generation.decoder import Decoder, TracedModel
from xlatrain.hf.experts import use_dense_experts
from xlatrain.models.copying import copy_model
from xlatrain.trees import Named, Tensors, shapes

# So that switching between a few adapters compiles nothing again.
_MOST_DECODERS = 4
# No graph depends on these.
_UNTRACED = ("training", "generation_config")

# For each model, by what a graph freezes of it: a decoder, and the objects whose ids it used.
_decoders: "WeakKeyDictionary[nn.Module, dict[Hashable, tuple[Decoder, list[Any]]]]" = (
    WeakKeyDictionary()
)


def decoder_and_state(model: nn.Module, backend: Backend) -> tuple[Decoder, Tensors]:
    """A decoder for the model as it is now, and its tensors on the device."""
    named: Named = dict(model.named_parameters()) | dict(model.named_buffers())
    if empty := [name for name, tensor in named.items() if tensor.is_meta]:
        raise InputError(f"{empty[0]} has no values. Load the model without a device_map.")
    names = {id(tensor): name for name, tensor in named.items()}
    walk, dtype = PythonState({"model": model}, names, _is_untraced), _autocast_dtype(backend)
    marks = ((path, names.get(id(e.value), e.mark)) for path, e in walk.look().items())
    key: Any = backend, backend.device(), dtype, *marks, *shapes([*named.values()])
    known = _decoders.setdefault(model, {})
    if (found := known.pop(key, None)) is None:
        found = _decoder(model, named, backend, dtype), [o for o in walk.objects if o is not model]
    known[key] = found
    if len(known) > _MOST_DECODERS:
        del known[next(iter(known))]

    # Nothing tells whether a tensor on the host has been changed, so each call uploads it.
    kind = backend.device().type
    moved = backend.upload({n: t.cpu() for n, t in named.items() if t.device.type != kind})
    state = [moved.get(name, tensor) for name, tensor in named.items()]
    if backend.lazy:
        backend.lazy.materialize(state)
    return found[0], state


def _is_untraced(slot: Slot) -> bool:
    """Most of a module's attributes are empty dicts of hooks, which show once they are filled."""
    return slot.key in _UNTRACED or (isinstance(value := slot.get(), dict | set) and not value)


def _autocast_dtype(backend: Backend) -> torch.dtype | None:
    kind = backend.device().type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _decoder(model: nn.Module, named: Named, backend: Backend, dtype: Any) -> Decoder:
    own: Named = {}
    for name, tensor in named.items():
        empty = backend.placeholder(tensor)
        own[name] = nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
    module = copy_model(model, {id(named[name]): empty for name, empty in own.items()}).eval()
    use_dense_experts(module)
    attention = Attention("auto", lambda text: backend.master_print(f"Note: {text}", sys.stdout))

    @contextmanager
    def holding(state: NamedState, _: int) -> Iterator[Asserts]:
        held = [*own.values()]
        backend.bind(held, [state.weights[name] for name in own])
        autocast = torch.autocast(backend.device().type, dtype, dtype is not None, False)
        try:
            with step_context(backend, attention) as step, torch.no_grad(), autocast:
                yield step.asserts
        finally:
            backend.bind(held, list(map(backend.placeholder, held)))

    python_state = PythonState({"model": module}, {id(t): name for name, t in own.items()})
    layout = _Unpacked([*own], Placement(backend, module, None, {}, is_fsdp=False))
    return Decoder(TracedModel(module, backend, holding, python_state, attention, layout))


class _Unpacked:
    """The `Layout` of a list that has each of the model's tensors as it is."""

    def __init__(self, names: list[str], placement: Placement) -> None:
        self._names, self.placement = names, placement

    def unpack(self, state: Tensors) -> NamedState:
        return TrainState(dict(zip(self._names, state, strict=True)), {}, {}, {})

    def separate(self, state: Tensors) -> NamedState:
        """Copies of a lazy tensor share its buffer, as do equal scalars. Those get their own."""
        backend, state = self.placement.backend, [tensor.detach() for tensor in state]
        alike = defaultdict(list)
        for place, shape in enumerate(shapes(state)):
            alike[shape].append(place)
        pairs = [pair for places in alike.values() for pair in combinations(places, 2)]
        are_same = backend.is_unchanged(*([state[pair[i]] for pair in pairs] for i in range(2)))
        shared = {second for (_, second), same in zip(pairs, are_same, strict=True) if same}
        for place in shared | {place for place, tensor in enumerate(state) if tensor.ndim == 0}:
            state[place] = backend.upload(backend.download(state[place]))
        return self.unpack(state)
