"""Tracing a function, and checking that its graph can stand for every later call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from xlatrain.backends.xla import runtime
from xlatrain.backends.xla.graph import Graph, depends_on, trace
from xlatrain.backends.xla.program import seed_lazy_operations
from xlatrain.backends.xla.transfer import READING, download, same_buffer
from xlatrain.compiled.safety.locating import first_line_where
from xlatrain.compiled.safety.python_state import Entry, PythonState, Slot, changes
from xlatrain.compiled.safety.snapshot import Snapshot
from xlatrain.errors import InputError
from xlatrain.seeding import generator_states, seeded
from xlatrain.trees import Tree, flatten
from xlatrain.unusable import Unusable


@dataclass(frozen=True)
class Unsafe:
    """Why a function cannot be replayed."""

    cause: str
    fix: str
    line: str | None = None
    changes_state: bool = False


@dataclass(frozen=True)
class _Suspicion:
    cause: str
    fix: str
    # Starts watching for the cause, and gives a test of whether it has happened since.
    watch: Callable[[], Callable[[], bool]] | None = None


def capture(function: Callable[..., Tree], arguments: Tree, state: PythonState) -> Graph | Unsafe:
    """Leaves `state` as it was. `arguments` hold real values, in case `function` reads them."""
    with READING, seeded(0):
        snapshot = Snapshot(state)
        try:
            verdict, scratch = _try_out(function, arguments, snapshot, state)
            changed = _changes_since(snapshot, state.look())
        finally:
            snapshot.restore()
        if isinstance(verdict, Graph):
            _make_unusable(scratch)
            return verdict
        line = None
        if verdict.watch:
            line = first_line_where(verdict.watch(), lambda: trace(function, *arguments))
            snapshot.restore()
        return Unsafe(verdict.cause, verdict.fix, line, changes_state=bool(changed))


def _try_out(
    function: Callable[..., Tree], arguments: Tree, snapshot: Snapshot, state: PythonState
) -> tuple[Graph | _Suspicion, list[Slot]]:
    """Also gives the slots where each call leaves a tensor for its own use."""
    graphs: list[Graph] = []
    looks: list[dict[str, Entry]] = []
    run = partial(trace, function, *arguments)
    for trial in range(2):
        seed_lazy_operations(trial)  # A step that reads or resets the seed then traces unalike.
        reads, fallbacks, generators = runtime.host_reads(), runtime.fallbacks(), generator_states()
        graphs.append(run())
        looks.append(state.look())
        if suspicion := _fell_back(fallbacks) or _read_on_host(reads) or _drew(generators):
            return suspicion, []

    # What only the first call changes is a cache, as long as both calls trace alike.
    changing = changes(*looks)
    scratch = [slot for slot in changing if _holds_new_tensor(slot, *looks)]
    alike = _alike(*graphs)
    for slot in changing:
        if slot not in scratch or not alike:
            return _changed(slot), []
    if not alike:
        first_changes = _changes_since(snapshot, looks[0])
        return _changed(first_changes[0]) if first_changes else _DRIFT, []
    for slot in _changes_since(snapshot, looks[0]):
        if slot.path not in {s.path for s in scratch} and _keeps_an_input(slot, arguments, state):
            return _changed(slot), []
    for slot in scratch:
        if not _runs_without(slot, run):
            return _changed(slot), []
    return graphs[0], scratch


def _changes_since(snapshot: Snapshot, look: dict[str, Entry]) -> list[Slot]:
    return [slot for slot in changes(snapshot.entries, look) if slot.key != "training"]


def _keeps_an_input(slot: Slot, arguments: Tree, state: PythonState) -> bool:
    """The first batch's mean, say, is no cache: a replay would take it from each new batch."""
    kept = PythonState({"kept": slot.get()}, state.managed).device_tensors()
    return depends_on(kept, flatten(arguments)[1])


def _fell_back(before: dict[str, int]) -> _Suspicion | None:
    names = sorted(name for name, n in runtime.fallbacks().items() if n != before.get(name))
    if not names:
        return None
    return _Suspicion(
        f"XLA has no {', '.join(names)}, so it runs on the CPU",
        "Write it with operations of fixed output shape, such as torch.where for a boolean index.",
        _watcher(runtime.fallbacks),
    )


def _read_on_host(before: int) -> _Suspicion | None:
    if runtime.host_reads() == before:
        return None
    return _Suspicion(
        "it reads a tensor's value on the host",
        "Avoid .item(), .cpu(), print and `if` on tensors: choose with torch.where, and return "
        "what you want to see as a metric.",
        _watcher(runtime.host_reads),
    )


def _drew(before: dict[str, object]) -> _Suspicion | None:
    used = [name for name, state in generator_states().items() if state != before[name]]
    if not used:
        return None
    return _Suspicion(
        f"it draws from {used[0]} random generator",
        "Draw on the device, as in torch.rand((), device=x.device), and choose with torch.where.",
        _watcher(generator_states),
    )


def _changed(slot: Slot) -> _Suspicion:
    return _Suspicion(
        f"it changes {slot.path}, which lives in Python",
        "Keep changing values in a tensor (a registered buffer, or the optimizer's state), or use "
        "the objective's `step` parameter.",
        lambda: Entry.of(slot).changed,
    )


_DRIFT = _Suspicion(
    "it does something different each time it is called",
    "Look for a clock, a counter or a random generator, and use the objective's `step` parameter "
    "or torch.rand on the device in its place.",
)


def _watcher(measure: Callable[[], object]) -> Callable[[], Callable[[], bool]]:
    def watch() -> Callable[[], bool]:
        start = measure()
        return lambda: measure() != start

    return watch


def _alike(first: Graph, second: Graph) -> bool:
    """A Python number is an input of the graph, so drift in one leaves the fingerprint alone."""
    if first.fingerprint != second.fingerprint:
        return False
    pairs = zip(first.constants, second.constants, strict=True)
    distinct = download([(a, b) for a, b in pairs if not same_buffer(a, b)])
    return all(torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for a, b in distinct)


def _holds_new_tensor(slot: Slot, before: dict[str, Entry], after: dict[str, Entry]) -> bool:
    old, new = (look[slot.path].value if slot.path in look else None for look in (before, after))
    both = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
    return both and old is not new and slot.get().device.type == "xla"


def _runs_without(slot: Slot, run: Callable[[], Graph]) -> bool:
    """Whether a call writes the slot before it reads it."""
    _make_unusable([slot])
    try:
        run()
    except InputError:
        return False
    return True


def _make_unusable(scratch: list[Slot]) -> None:
    """A replay will not update these, so other code must not take them for current."""
    for slot in scratch:
        why = (
            f"{slot.path} is set inside a compiled step, and is gone after it. To keep it, make "
            "it a registered buffer, or set capture: false."
        )
        slot.set(Unusable(why))
