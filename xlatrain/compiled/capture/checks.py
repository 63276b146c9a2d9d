"""Tracing a function, and checking that its graph can stand for every later call."""

import re
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.optim.lr_scheduler import LRScheduler

from xlatrain.backends.fixes.kernels import host_runs
from xlatrain.backends.protocols import Backend, Graph, Untraceable, is_on_device
from xlatrain.compiled.capture.generators import GENERATOR_TYPES
from xlatrain.compiled.capture.large_values import Large
from xlatrain.compiled.capture.locating import first_line_where
from xlatrain.compiled.capture.python_state import Entry, PythonState, Slot, changes
from xlatrain.compiled.capture.snapshot import Snapshot
from xlatrain.errors import InputError
from xlatrain.origins import users_line
from xlatrain.seeding import generator_states, keeping_generators
from xlatrain.trees import Tree, Unusable, flatten, map_tensors

_QUIET_SECONDS, _MOST_QUIET_WAITS, _CONFIRMATIONS = 0.2, 150, 2
_DRAW_ON_DEVICE = (
    "Draw on the device, as in torch.rand((), device=x.device), and choose with torch.where. Set "
    "any seed before the first step."
)
_DO_IT_ALL = "Move into the step whatever resets that between calls, such as `scaler.update()`."
_ONLY_AT_FIRST = "Do what only the first call does before training, as by calling the model once."


@dataclass(frozen=True)
class Unsafe:
    """Why a function cannot be replayed."""

    cause: str
    fix: str
    line: str | None = None
    changes_state: bool = False
    has_collective: bool = False

    def note(self, name: str) -> str:
        return (
            f"{self._why(name)}It is traced at every step, which is right but costs the host ten "
            f"times as much or more. {self.fix}"
        )

    def refusal(self, name: str, way_out: str) -> str:
        return f"{self._why(name)}{self.fix} {way_out}"

    def _why(self, name: str) -> str:
        where = f"\n  at {self.line}\n" if self.line else " "
        return f"{name} cannot be replayed: {self.cause}.{where}"


@dataclass(frozen=True)
class _Suspicion:
    """A reason not to replay, before it is confirmed and its line is found."""

    cause: str
    fix: str
    # Starts watching for the cause, and gives a test of whether it has happened since.
    watch: Callable[[], Callable[[], bool]] | None = None
    # It rests on a count that the whole process shares.
    may_be_another_thread: bool = False


def capture(
    backend: Backend,
    function: Callable[..., Tree],
    arguments: Tree,
    state: PythonState,
    is_alone: bool = True,
) -> Graph | Unsafe:
    """Trace `function`, and give its graph or the reason why that may not be replayed.

    It leaves `state` as it was. `arguments` hold real values, in case `function` reads them.
    `is_alone` promises that no other thread reads a device or draws a random number meanwhile.
    """
    snapshot = Snapshot(state, copies_all=backend.device().type == "cpu")
    function = snapshot.large.watching(function)
    run = partial(backend.trace, function, *arguments)
    try:
        with backend.without_collectives() as collectives:
            verdict, scratch = _try_out(backend, run, arguments, snapshot, state)
            for _ in range(0 if is_alone else _CONFIRMATIONS):
                if isinstance(verdict, _Suspicion) and verdict.may_be_another_thread:
                    snapshot.restore()
                    _wait_for_quiet(backend)
                    verdict, scratch = _try_out(backend, run, arguments, snapshot, state)
            if isinstance(verdict, _Suspicion):
                changed = _changes_since(snapshot, state.look())
                changes_state = bool(changed) or snapshot.large.changed()
                verdict = _scheduled(changed, state) or verdict
                snapshot.restore()
                line = first_line_where(verdict.watch(), run) if verdict.watch else None
                return Unsafe(verdict.cause, verdict.fix, line, changes_state, bool(collectives))
        graph = run() if collectives else verdict
    except Untraceable as stop:
        # The trace stopped short, so only a real call can show what else the function does.
        snapshot.restore()
        line = users_line(reversed(list(traceback.walk_tb(stop.__traceback__))))
        with backend.without_collectives() as collectives, keeping_generators():
            function(*map_tensors(torch.clone, arguments))
            changed = _changes_since(snapshot, state.look())
            changes_state = bool(changed) or snapshot.large.changed()
            if (why := _scheduled(changed, state)) and why.watch:
                snapshot.restore()
                copies = map_tensors(torch.clone, arguments)
                line = first_line_where(why.watch(), partial(function, *copies))
        cause, fix = (why or stop).cause, (why or stop).fix
        return Unsafe(cause, fix, line, changes_state, bool(collectives))
    finally:
        snapshot.restore()
    _make_unusable(scratch)
    state.large = snapshot.large.used
    return graph


def with_advice_for_updates(unsafe: Unsafe, optimizers: Iterable[object]) -> Unsafe:
    """For the reads that decide on an update, which `torch.where` cannot stand in for."""
    if unsafe.cause != Untraceable.host_read().cause:
        return unsafe
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
        return replace(unsafe, fix="LBFGS always does. Only another optimizer can be replayed.")
    if re.search(r"if\b.*is(nan|inf|finite)", unsafe.line or ""):
        fix = (
            "To skip an update that is not finite, use a torch.amp.GradScaler(device.type) in "
            "place of the `if`. To replace a value, use torch.where."
        )
        return replace(unsafe, fix=fix)
    return unsafe


def _try_out(
    backend: Backend,
    run: Callable[[], Graph],
    arguments: Tree,
    snapshot: Snapshot,
    state: PythonState,
) -> tuple[Graph | _Suspicion, list[Slot]]:
    """Trace twice and compare. Also give the slots that each call writes before it reads them."""
    graphs: list[Graph] = []
    looks: list[dict[str, Entry]] = []
    checksums: dict[Large, int | None] = {}
    for trial in range(2):
        backend.set_seed(trial)  # A step that reads or resets the seed then traces unalike.
        reads, fallbacks, generators = _counts(backend)
        try:
            graphs.append(run())
        except Exception:  # It may need what runs between two calls, such as a scaler's `update`.
            if looks and (left := _changes_since(snapshot, looks[0])):
                return _changed(left[0], _DO_IT_ALL), []
            raise
        looks.append(state.look())
        suspicion = _fell_back(backend, fallbacks) or _read_on_host(backend, reads)
        if suspicion := suspicion or _drew(generators):
            return suspicion, []
        for large in snapshot.large.used:
            if checksums.setdefault(large, now := large.checksum()) != now:
                written = _changed(Slot(large.path, large, "value"))
                return replace(written, watch=_watcher(large.checksum)), []

    # What only the first call changes is a cache, as long as both calls trace alike.
    changing = changes(*looks)
    scratch = [slot for slot in changing if _holds_new_tensor(backend, slot, *looks)]
    alike = graphs[0].matches(graphs[1])
    for slot in changing:
        if slot not in scratch or not alike:
            return _changed(slot), []
    first_changes = _changes_since(snapshot, looks[0])
    if not alike:
        return _changed(first_changes[0], _ONLY_AT_FIRST) if first_changes else _DRIFT, []
    for slot in first_changes:
        # The first batch's mean, say, is no cache: a replay would take it from each new batch.
        kept = PythonState({"kept": slot.get()}, state.managed).device_tensors(backend)
        is_scratch = slot.path in {other.path for other in scratch}
        if not is_scratch and backend.depends_on(kept, flatten(arguments)[1]):
            return _changed(slot, _ONLY_AT_FIRST), []
    for slot in scratch:
        if not _runs_without(slot, run):
            return _changed(slot), []
    return graphs[0], scratch


def _counts(backend: Backend) -> tuple[int, dict[str, int], dict[str, object]]:
    return _host_reads(backend), _fallbacks(backend), generator_states()


def _wait_for_quiet(backend: Backend) -> None:
    """Wait until other threads, such as a loader's, stop moving the process-wide counts."""
    for _ in range(_MOST_QUIET_WAITS):
        before = _counts(backend)
        time.sleep(_QUIET_SECONDS)
        if _counts(backend) == before:
            return


def _changes_since(snapshot: Snapshot, look: dict[str, Entry]) -> list[Slot]:
    return [slot for slot in changes(snapshot.entries, look) if slot.key != "training"]


def _fallbacks(backend: Backend) -> dict[str, int]:
    return (backend.lazy.fallbacks() if backend.lazy else {}) | host_runs


def _host_reads(backend: Backend) -> int:
    """Without lazy tensors, a trace raises `Untraceable` at the first read."""
    return backend.lazy.host_reads() if backend.lazy else 0


def _fell_back(backend: Backend, before: dict[str, int]) -> _Suspicion | None:
    names = sorted(name for name, n in _fallbacks(backend).items() if n != before.get(name))
    if not names:
        return None
    why, watch = Untraceable.unsupported(", ".join(names)), _watcher(partial(_fallbacks, backend))
    return _Suspicion(why.cause, why.fix, watch, may_be_another_thread=True)


def _read_on_host(backend: Backend, before: int) -> _Suspicion | None:
    if _host_reads(backend) == before:
        return None
    why, watch = Untraceable.host_read(), _watcher(partial(_host_reads, backend))
    return _Suspicion(why.cause, why.fix, watch, may_be_another_thread=True)


def _drew(before: dict[str, object]) -> _Suspicion | None:
    used = [name for name, state in generator_states().items() if state != before[name]]
    if not used:
        return None
    return _Suspicion(
        f"it draws from {used[0]} random generator",
        _DRAW_ON_DEVICE,
        _watcher(lambda: generator_states()[used[0]]),
        may_be_another_thread=True,
    )


def _changed(slot: Slot, fix: str | None = None) -> _Suspicion:
    cause = f"it changes {slot.path}, which lives in Python"
    return _Suspicion(cause, fix or _how_to_keep(slot.get()), lambda: Entry.of(slot).changed)


def _how_to_keep(value: object) -> str:
    if isinstance(value, list | deque | set):
        return "Return the value, and collect it outside the step. A Trainer logs it as a metric."
    if isinstance(value, GENERATOR_TYPES):
        return _DRAW_ON_DEVICE
    return (
        "Keep it in a registered buffer or an optimizer's state, as a tensor that you change in "
        "place, and choose with torch.where. To run part of a step only at times, decide outside "
        "it, and pass compile_step's function a bool."
    )


def _scheduled(changed: list[Slot], state: PythonState) -> _Suspicion | None:
    """A scheduler reads the rate and counts in Python, but the advice for those would not help."""
    schedulers = {id(vars(value)) for value in state.objects if isinstance(value, LRScheduler)}
    for slot in changed:
        is_rate = slot.key == "lr" and isinstance(slot.holder, dict) and "params" in slot.holder
        if is_rate or id(slot.holder) in schedulers:
            fix = (
                "Step the scheduler, or set the rate, between the calls of the step. In a Trainer, "
                "use `schedule`."
            )
            return replace(_changed(slot, fix), cause="it changes the learning rate")
    return None


_DRIFT = _Suspicion(
    "it does something different each time it is called",
    "Look for a clock, a counter or a random generator. Pass its value in as a tensor, such as an "
    "objective's `step` parameter, or draw with torch.rand.",
)


def _watcher(measure: Callable[[], object]) -> Callable[[], Callable[[], bool]]:
    def watch() -> Callable[[], bool]:
        start = measure()
        return lambda: measure() != start

    return watch


def _holds_new_tensor(
    backend: Backend, slot: Slot, before: dict[str, Entry], after: dict[str, Entry]
) -> bool:
    old, new = (look[slot.path].value if slot.path in look else None for look in (before, after))
    both = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
    is_setting = isinstance(slot.holder, dict) and "params" in slot.holder  # An optimizer's.
    return both and old is not new and not is_setting and is_on_device(slot.get(), backend)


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
            "it a registered buffer, or turn `capture` off."
        )
        slot.set(Unusable(why))
