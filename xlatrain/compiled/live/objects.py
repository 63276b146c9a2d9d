"""The modules, optimizers and other tensors that a user's own step reaches, and keeps using."""

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import permutations
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from xlatrain.backends.protocols import Compiler, is_on_device
from xlatrain.compiled.capture.generators import GENERATOR_TYPES
from xlatrain.compiled.capture.python_state import MISSING, PythonState, Slot, mark
from xlatrain.origins import is_installed, names_in
from xlatrain.trees import Tensors, shapes

_KIND = operator.attrgetter("requires_grad", "dtype")
_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_SEQUENCES = (list, tuple, deque)
_CHANGE_IN_PLACE = (list, deque, set, np.ndarray, torch.Tensor, *GENERATOR_TYPES)


class Effects(NamedTuple):
    """What one call does to the live objects. Numbers index the lists of `LiveObjects`."""

    changed: "Places"
    values: Tensors
    # The tensors whose `grad` is cleared, and those whose `grad` is set.
    cleared: "Places"
    with_gradient: "Places"
    gradients: Tensors
    # An optimizer's first step makes its state: (optimizer, parameter, key, value).
    created: list[tuple[int, int, str, Any]]

    def without_gradients(self, used: set[int], had_gradient: "Places") -> "Effects":
        """The same effects, but with the gradients at the indices `used` cleared, not set."""
        pairs = zip(self.with_gradient, self.gradients, strict=True)
        kept = {place: gradient for place, gradient in pairs if place not in used}
        cleared = Places(sorted({*self.cleared, *used.intersection(had_gradient)}))
        return self._replace(
            cleared=cleared, with_gradient=Places(kept), gradients=[*kept.values()]
        )


class Places(tuple[int, ...]):
    """Indices of tensors. A pytree takes it for one leaf, as walking hundreds of ints is slow."""


class LiveObjects:
    """All that can be reached from `roots` at this moment.

    Its device tensors are a graph's inputs. All else is frozen into the graph: `key` sums that
    up, and `is_current` tells quickly whether any of it has changed.
    """

    def __init__(self, roots: dict[str, Any], step: Callable[..., Any], backend: Compiler) -> None:
        self._backend, self._hidden = backend, _unused_attributes(step, roots)
        walk = PythonState(roots, {}, self._hidden)
        walk.look()
        hooks = [_HOOKS(tensor) for tensor in walk.objects if isinstance(tensor, torch.Tensor)]
        self._roots = walk.roots = roots | {"hooks": tuple(filter(any, hooks))}
        self.optimizers = [o for o in walk.objects if isinstance(o, Optimizer)]
        for optimizer in self.optimizers:
            self._adopt(optimizer)
        groups = {id(group) for o in self.optimizers for group in o.param_groups}
        entries = list(walk.look().values())
        # Settings are read at each call. A scheduler changes one in place if it is a tensor.
        settings = {
            id(e.value) for e in entries if id(e.slot.holder) in groups and torch.is_tensor(e.value)
        }
        entries = [
            e for e in entries if id(e.slot.holder) not in groups and id(e.value) not in settings
        ]
        reached = [value for value in walk.objects if id(value) not in settings]

        self.tensors = [t for t in reached if self._is_on_device(t)]
        self._place = {id(tensor): i for i, tensor in enumerate(self.tensors)}
        self._kinds = list(map(_KIND, self.tensors))
        self.trained = Places(
            i for i, t in enumerate(self.tensors) if t.requires_grad and t.is_leaf
        )
        self._hooks = self._count_hooks()
        # Where a step may put a new tensor, in place of changing the old one.
        holders: list[dict[str, Any]]
        holders = [module._buffers for module in reached if isinstance(module, nn.Module)]
        holders += [entry for o in self.optimizers for entry in o.state.values()]
        self._holders = [(h, k, v) for h in holders for k, v in h.items() if id(v) in self._place]

        self.summary = {entry.slot.path: self._mark(entry.value) for entry in entries}
        self.key: Hashable = (*self.summary.items(), *self._kinds, *shapes(self.tensors))
        in_dicts = [entry for entry in entries if isinstance(entry.slot.holder, dict)]
        self._dicts, self._keys = [e.slot.holder for e in in_dicts], [e.slot.key for e in in_dicts]
        self._values = [entry.value for entry in in_dicts]
        self._elsewhere = [entry for entry in entries if not isinstance(entry.slot.holder, dict)]
        growing = (v if isinstance(v, dict) else getattr(v, "__dict__", None) for v in reached)
        self._growing: list[Any]
        self._growing = [d for d in growing if isinstance(d, dict) and id(d) not in groups]
        empty = {id(v): v for v in reached if isinstance(v, list | set | deque) and not v}
        self._growing += empty.values()
        self._lengths = list(map(len, self._growing))
        changing = (v for v in reached if isinstance(v, _CHANGE_IN_PLACE) and id(v) not in empty)
        self._marks = [(v, self._quick_mark(v)) for v in changing if id(v) not in self._place]
        self._reached = reached  # A key holds ids, which must not be used again.

    def is_current(self) -> bool:
        now = map(dict.get, self._dicts, self._keys, [MISSING] * len(self._keys))
        return (
            all(map(operator.is_, now, self._values))
            and list(map(len, self._growing)) == self._lengths
            and all(entry.slot.get() is entry.value for entry in self._elsewhere)
            and all(self._quick_mark(value) == old for value, old in self._marks)
            and list(map(_KIND, self.tensors)) == self._kinds
            and self._count_hooks() == self._hooks
        )

    def python_state(self) -> PythonState:
        managed = {key: str(place) for key, place in self._place.items()}
        return PythonState(self._roots, managed, self._hidden)

    def gradients(self) -> tuple[Places, Tensors]:
        """The tensors that have a `grad`, and those."""
        found = {i: grad for i in self.trained if (grad := self.tensors[i].grad) is not None}
        return Places(found), list(found.values())

    def aliases(self) -> list[tuple[int, int]]:
        """Each pair of tensors whose memory overlaps, in both orders."""
        by_storage = defaultdict(list)
        for place, tensor in enumerate(self.tensors):
            if tensor.layout == torch.strided and tensor.numel():
                by_storage[tensor.untyped_storage()].append((place, _span(tensor)))
        pairs = (pair for group in by_storage.values() for pair in permutations(group, 2))
        return [(i, j) for (i, a), (j, b) in pairs if a.start < b.stop and b.start < a.stop]

    @contextmanager
    def bound(self, values: Tensors, places: Places, gradients: Tensors) -> Iterator[None]:
        """Put a trace's inputs into the live tensors, and afterwards what they held before."""
        before = [tensor.detach().clone() for tensor in self.tensors]
        before_gradients = dict(zip(*self.gradients(), strict=True))
        self._backend.assign(self.tensors, [value.clone() for value in values])
        self._set_gradients(
            self.trained, {i: g.clone() for i, g in zip(places, gradients, strict=True)}
        )
        try:
            yield
        finally:
            self._set_gradients(self.trained, before_gradients)
            self._backend.assign(self.tensors, before)

    @contextmanager
    def noting_updates(self, updated: set[int]) -> Iterator[None]:
        """Add to `updated` the parameters of each optimizer that takes a step."""

        def note(optimizer: Optimizer, *_: Any) -> None:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            updated.update(self._place[id(w)] for w in weights if id(w) in self._place)

        with ExitStack() as stack:
            for optimizer in filter(
                lambda o: hasattr(o, "_optimizer_step_post_hooks"), self.optimizers
            ):
                stack.enter_context(optimizer.register_step_post_hook(note))
            yield

    def take_effects(self, values: Tensors, places: Places, gradients: Tensors) -> Effects:
        """At the end of `bound`: what the step did. State that it made is taken out again."""
        now = [tensor.detach().clone() for tensor in self.tensors]
        for holder, key, old in self._holders:
            new: Any = holder.get(key)
            if new is not old and self._is_on_device(new) and shapes([new]) == shapes([old]):
                now[self._place[id(old)]], holder[key] = new.detach().clone(), old
        kept = self._backend.is_unchanged(now, values)
        changed = Places(i for i, is_kept in enumerate(kept) if not is_kept)
        before = dict(zip(places, gradients, strict=True))
        after = {
            i: gradient.detach().clone() for i, gradient in zip(*self.gradients(), strict=True)
        }
        cleared = Places(sorted(before.keys() - after.keys()))
        for i in before.keys() & after.keys():
            if all(self._backend.is_unchanged([after[i]], [before[i]])):
                del after[i]
        taken, created = [now[i] for i in changed], self._take_created()
        return Effects(changed, taken, cleared, Places(after), [*after.values()], created)

    def apply(self, effects: Effects) -> None:
        tensors = self.tensors
        self._backend.assign([tensors[i] for i in effects.changed], effects.values)
        for i in effects.cleared:
            tensors[i].grad = None
        for i, gradient in zip(effects.with_gradient, effects.gradients, strict=True):
            tensors[i].grad = gradient
        for optimizer, parameter, key, value in effects.created:
            self.optimizers[optimizer].state[tensors[parameter]][key] = value

    def _take_created(self) -> list[tuple[int, int, str, Any]]:
        known = {
            (id(d), key) for d, key in zip(self._dicts, self._keys, strict=True) if type(key) is str
        }
        old_entries = set(map(id, self._values))
        created = []
        for number, optimizer in enumerate(self.optimizers):
            for parameter, entry in list(optimizer.state.items()):
                for key, value in list(entry.items()) if id(parameter) in self._place else ():
                    if (id(entry), key) not in known and not self._is_on_host(value):
                        created.append((number, self._place[id(parameter)], key, entry.pop(key)))
                if not entry and id(entry) not in old_entries:
                    del optimizer.state[parameter]
        return created

    def _adopt(self, optimizer: Optimizer) -> None:
        # A scheduler warns unless it sees this, and a replay runs no Python that would set it.
        optimizer._opt_called = True  # type: ignore[attr-defined]
        for group in filter(lambda group: "capturable" in group, optimizer.param_groups):
            for entry in (optimizer.state[p] for p in group["params"] if p in optimizer.state):
                on_host = {k: v for k, v in entry.items() if self._is_on_host(v)}
                entry.update(self._backend.upload(on_host))

    def _count_hooks(self) -> list[int]:
        trained = map(self.tensors.__getitem__, self.trained)
        return [len(hooks) for pair in map(_HOOKS, trained) for hooks in pair if hooks]

    def _set_gradients(self, places: Places, gradients: dict[int, torch.Tensor]) -> None:
        for i in places:
            self.tensors[i].grad = gradients.get(i)

    def _mark(self, value: Any) -> object:
        if id(value) in self._place:
            return "tensor", self._place[id(value)]
        return tuple(map(self._mark, value)) if isinstance(value, _SEQUENCES) else mark(value)

    def _quick_mark(self, value: Any) -> object:
        return list(map(id, value)) if isinstance(value, _SEQUENCES) else mark(value)

    def _is_on_device(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and is_on_device(value, self._backend)

    def _is_on_host(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not is_on_device(value, self._backend)


def _span(tensor: torch.Tensor) -> range:
    """The bytes of its storage, from its first element to its last."""
    first, size = int(tensor.storage_offset()), tensor.element_size()
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(first * size, (last + 1) * size)


def _unused_attributes(step: Callable[..., Any], roots: dict[str, Any]) -> Callable[[Slot], bool]:
    """For a step that is a method: tells the attributes of `self` that none of its code names.

    A trainer class counts steps and keeps a history there, and neither should cost the replay.
    """
    owner = step.__self__ if isinstance(step, MethodType) else None
    if isinstance(owner, nn.Module | type) or not hasattr(owner, "__dict__"):
        return lambda _: False
    walk = PythonState(roots, {})
    walk.look()
    codes = {f.__code__ for f in walk.objects if isinstance(f, FunctionType)}
    members = (member for base in type(owner).__mro__ for member in vars(base).values())
    methods = {m.__code__ for m in members if isinstance(m, FunctionType)} - {step.__code__}
    waiting, names = [c for c in codes - methods if not is_installed(c.co_filename)], set[str]()
    while waiting:
        names |= names_in(waiting.pop())
        called = {m for m in methods if m.co_name in names or m.co_name.startswith("__get")}
        waiting, methods = [*waiting, *called], methods - called
    if names & {"getattr", "hasattr", "vars", "__dict__"}:
        return lambda _: False
    return lambda slot: slot.holder is vars(owner) and slot.key not in names
