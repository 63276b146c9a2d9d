"""GRPO's reward functions, which run in the caller's process.

There they may hold clients and locks, and use signals, as the usual checkers of maths do. The
watchdog stands still meanwhile, so they may take any time.
"""

import asyncio
import inspect
import math
import pickle
import signal
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from xlatrain.errors import InputError
from xlatrain.launching.supervisor import Interrupted
from xlatrain.recipe.lookup import resolve
from xlatrain.recipe.schema import Grpo
from xlatrain.worker.events import Rewarded, Sampled

Columns = Mapping[str, list[Any]]

_LONGEST_QUOTED = 500


class _Fault(Exception):
    """What a reward did wrong, and for which completion if that is known."""

    def __init__(self, text: str, row: int | None = None) -> None:
        super().__init__(text)
        self.text, self.row = text, row


class Rewards:
    """Calls each function as TRL does, once for all the completions of a step."""

    def __init__(self, section: Grpo | None) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        seen = Counter[str]()
        for function in map(resolve, section.reward_funcs if section else ()):
            if not callable(function) or hasattr(function, "save_pretrained"):
                raise InputError(
                    f"grpo.reward_funcs: a {type(function).__name__} is no reward function. Give "
                    "`fn(prompts, completions, **columns)`, which may call a model of its own."
                )
            seen[name := _name_of(function)] += 1
            self.functions[name if seen[name] == 1 else f"{name}_{seen[name]}"] = function

    def __call__(self, event: Sampled, total_steps: int | None) -> Rewarded:
        """A fault goes back to the cores, which save before they raise it."""
        columns, found = pickle.loads(event.columns), Rewarded({}, defaultdict(list))
        context = {
            "trainer_state": SimpleNamespace(global_step=event.step, max_steps=total_steps),
            "log_metric": lambda name, value: found.metrics[name].append(float(value)),
            "log_extra": lambda column, values: None,
        }
        with _interruptible():
            for name, function in self.functions.items():
                score = partial(self._score, function, context)
                try:
                    found.rewards[name] = score(columns)
                except _Fault as fault:
                    row = _find_row(fault, score, columns, event.group_size)
                    return Rewarded({}, {}, _describe(name, fault, columns, row))
        return found

    def fingerprint(self) -> dict[str, Any]:
        """Of their code, so that a run is not resumed with other rewards unnoticed."""
        if not self.functions:
            return {}
        from xlatrain.runs.code.fingerprint import code_fingerprint  # It imports torch.

        roots = {f"grpo.reward_funcs.{name}": each for name, each in self.functions.items()}
        return code_fingerprint(roots, [])

    def close(self) -> None:
        if "_event_loop" in vars(self):
            self._event_loop.call_soon_threadsafe(self._event_loop.stop)

    def _score(
        self, function: Callable[..., Any], context: dict[str, Any], columns: Columns
    ) -> list[float | None]:
        with _raising_faults():
            given = function(**_accepted(function, {**columns, **context}))
            if inspect.isawaitable(given):
                given = asyncio.run_coroutine_threadsafe(_awaited(given), self._event_loop).result()
            if isinstance(given, Iterator):  # A generator or a `map` has yet to do its work.
                given = list(given)
        return _checked(given, len(columns["prompts"]))

    @cached_property
    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """In a thread, as a notebook's own loop is busy. An async client stays bound to it."""
        loop = asyncio.new_event_loop()

        def run() -> None:
            loop.run_forever()
            loop.close()

        threading.Thread(target=run, name="rewards", daemon=True).start()
        return loop


@contextmanager
def _raising_faults() -> Iterator[None]:
    """A reward that runs the model's code may also meet `exit()`, which is no Exception."""
    try:
        yield
    except (_Fault, Interrupted):
        raise
    except BaseException as error:
        trace = "".join(traceback.format_exception(error, limit=-8)).rstrip()
        raise _Fault(f"raised {type(error).__name__}.\n{trace}") from error


async def _awaited(value: Awaitable[Any]) -> Any:
    with _raising_faults():  # SystemExit would end the event loop, and no result would come.
        return await value


def _name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}


def _checked(given: Any, count: int) -> list[float | None]:
    try:
        values = list(given)
    except TypeError:
        raise _Fault(f"returned {given!r:.80}, and not a list of rewards.") from None
    if len(values) != count:
        raise _Fault(f"returned {len(values)} rewards for {count} completions.")
    for row, value in enumerate(values):
        with suppress(TypeError, ValueError, RuntimeError):
            if value is None or math.isfinite(value):
                continue
        problem = f"returned {value!r:.80}. Return a finite number, or None if it does not apply."
        raise _Fault(problem, row)
    return [None if value is None else float(value) for value in values]


def _find_row(
    fault: _Fault, score: Callable[[Columns], Any], columns: Columns, size: int
) -> int | None:
    """The completion at fault, or else the start of the first group that fails alike by itself."""
    if fault.row is not None:
        return fault.row
    for start in range(0, len(columns["prompts"]), size):
        try:
            score({name: column[start : start + size] for name, column in columns.items()})
        except _Fault as again:
            if type(again.__cause__) is type(fault.__cause__):
                return start
    return None


def _describe(name: str, fault: _Fault, columns: Columns, row: int | None) -> str:
    label = "No group fails by itself. The first prompt" if row is None else "Prompt"
    lines = [
        f"The reward {name} {fault.text}",
        f"{label}: {columns['prompts'][row or 0]!r:.{_LONGEST_QUOTED}}",
    ]
    if fault.row is not None:
        lines.append(f"Completion: {columns['completions'][fault.row]!r:.{_LONGEST_QUOTED}}")
    return "\n".join(lines)


@contextmanager
def _interruptible() -> Iterator[None]:
    """The supervisor only notes a signal. A second Ctrl-C must also end a reward that hangs."""
    noting, count = signal.getsignal(signal.SIGINT), 0
    if threading.current_thread() is not threading.main_thread() or not callable(noting):
        yield
        return

    def handle(number: int, frame: Any) -> None:
        nonlocal count
        if (count := count + 1) > 1:
            raise Interrupted(number)
        noting(number, frame)

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, noting)
