"""Running a job from the caller's process: relaying its events, and never waiting for ever."""

import re
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from xlatrain import pickling
from xlatrain.errors import RUNTIME_DID_NOT_START, InputError, RunError
from xlatrain.launching.processes import Processes
from xlatrain.launching.stacks import collect_stacks
from xlatrain.tpu.environment import check_settings
from xlatrain.worker.events import (
    Connected,
    Died,
    Done,
    Event,
    Failed,
    Line,
    Output,
    Phase,
    Started,
    Stepped,
)
from xlatrain.worker.explanations import describe_death, describe_failed_start, describe_stall
from xlatrain.worker.job import Hardware, Job
from xlatrain.worker.link import STOP_SIGNALS

# Starting, loading data and compiling get this many times the recipe's `timeout`.
_PATIENCE_FACTOR = 6
_LEAST_PATIENCE_SECONDS = 300
# Lines of the runtimes' own output that are kept off the console.
_NOISE = re.compile(
    r"resource_tracker|WARNING: All log messages before absl::InitializeLog"
    r"|GSPMD sharding propagation is going to be deprecated|Involuntary full rematerialization"
    # TorchTPU's notes on its progress, and its CPU plugin's on each fusion.
    r"|^I0000 |library_matcher\.h|Node-local store disabled|^\[Gloo\] Rank"
)
# One of TorchTPU's notes goes on with the plugin's own account of its version.
_VERSION_START, _VERSION_END, _MOST_VERSION_LINES = "  based on TorchTPU binary", "C API version", 8
# What it returns is the answer, for a worker that has asked.
Handler = Callable[[Event], Any]


@dataclass(frozen=True)
class Finished:
    """A job that ran to its end, or to the stop that a signal asked for."""

    outcome: dict[str, Any]
    signal_number: int | None


class Interrupted(BaseException):
    """A signal ended the job. None stands for one that reached only the cores' processes."""

    def __init__(self, signal_number: int | None) -> None:
        self.signal_number = signal_number or signal.SIGTERM


def supervise(
    job: Job,
    hardware: Hardware,
    on_event: Handler,
    environment: dict[str, str] | None = None,
    signals: list[int] | None = None,
) -> Finished:
    """Run `job` to its end. No process of it outlives this call.

    Only the main thread gets signals. Any other is told of them through the list `signals`.
    """
    check_settings()
    payload = _serialize(job)
    signals = [] if signals is None else signals
    with _collecting(signals):
        processes = Processes(payload, hardware, hardware.environment() | (environment or {}))
        del payload
        watchdog = _Watchdog(processes, job.recipe.timeout, on_event, signals)
        try:
            return watchdog.until_done()
        finally:
            processes.end()
            watchdog.relay_last_output()


class _Watchdog:
    """Relays a job's events, and ends it on a failure, a death, a stall or a signal."""

    def __init__(
        self,
        processes: Processes,
        timeout: float | None,
        on_event: Handler,
        signals: list[int],
    ) -> None:
        self._processes, self._timeout = processes, timeout
        self._on_event, self._signals = on_event, signals
        self._silence, self._checked_at = 0.0, time.monotonic()
        self._long_phases: dict[int, str] = {0: "starting"}
        self._cores: dict[int, dict[int, int]] = {}  # By process, and then by thread.
        self._output: deque[str] = deque(maxlen=200)
        self._noise = _NoiseFilter()
        self._started = self._stepped = self._stopping = False

    def until_done(self) -> Finished:
        while True:
            self._heed_signals()
            for event, reply in self._processes.next_events(wait=0.1):
                if isinstance(event, Done):
                    return Finished(event.outcome, self._signals[0] if self._signals else None)
                answer = self._handle(event)
                if reply:
                    reply(answer)
            if (code := self._processes.exit_code()) is not None:
                raise self._death(code)
            self._check_progress()

    def relay_last_output(self) -> None:
        for event, _ in self._processes.next_events(wait=0):
            if isinstance(event, Output):
                self._handle(event)

    def _handle(self, event: Event) -> Any:
        match event:
            case Output(text):  # Printing is no sign of progress: a stuck loop can do it.
                self._output.append(text)
                return None if self._noise.is_noise(text) else self._on_event(event)
            case Failed():
                raise event.as_error()
            case Died(code) if code or self._cores:  # A pool that cannot start exits with 0.
                raise self._death(code)
            case Connected(core, pid, thread):
                self._cores.setdefault(pid, {})[thread] = core
            case Phase(core, str(name)):
                self._long_phases[core] = name
            case Phase(core):
                self._long_phases.pop(core, None)
            case Started():
                self._started = True
            case Stepped():
                self._stepped = True
        answer = self._on_event(event)
        self._silence, self._checked_at = 0.0, time.monotonic()
        return answer

    def _heed_signals(self) -> None:
        if not self._signals:
            return
        # Schedulers and `timeout` may send SIGTERM twice; only a person's second Ctrl-C is haste.
        if signal.SIGINT in self._signals[1:]:
            raise Interrupted(self._signals[0])
        if self._stopping:
            return
        # Steps are reported late, so cores that are past compiling may have some to save.
        if not (self._stepped or (self._started and not self._long_phases)):
            raise Interrupted(self._signals[0])
        self._stopping = True
        self._processes.ask_to_stop()
        text = "Stopping after this step, to save. Press Ctrl-C again to stop at once."
        self._on_event(Line(text))

    def _check_progress(self) -> None:
        if self._timeout is None:
            return
        # A longer gap means that this process was suspended, and could not have heard anything.
        now = time.monotonic()
        self._silence += min(now - self._checked_at, 0.5)
        self._checked_at = now
        phase = next(iter(self._long_phases.values()), None)
        patient = max(self._timeout * _PATIENCE_FACTOR, _LEAST_PATIENCE_SECONDS)
        allowed = patient if phase else self._timeout
        if self._silence > allowed:
            stacks = collect_stacks(self._processes, self._cores)
            raise RunError(describe_stall(allowed, phase or "training", stacks))

    def _death(self, code: int) -> BaseException:
        self._processes.end()
        self.relay_last_output()
        if -code in STOP_SIGNALS:  # It came before the process could handle it.
            return Interrupted(-code)
        if code == RUNTIME_DID_NOT_START:
            return InputError(describe_failed_start("its error is above."))
        return RunError(describe_death(code, "".join(self._output)))


def _serialize(job: Job) -> bytes:
    try:
        return pickling.dumps(job)
    except Exception as error:
        hint = "Build such a model, and open files, inside a function, and pass that instead."
        if "torch_xla" in sys.modules:
            hint += " Keep the model and the data on the CPU."
        raise InputError(f"Cannot send the job to the cores: {error}. {hint}") from error


@contextmanager
def _collecting(signals: list[int]) -> Iterator[None]:
    """Append stop signals to `signals` in place of raising, so that no write is cut short."""
    numbers = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
        numbers.remove(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {n: signal.signal(n, lambda number, _: signals.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


class _NoiseFilter:
    """Tells the runtimes' own log lines from users' output. It must see every line, in order."""

    def __init__(self) -> None:
        self._version_lines_left = 0

    def is_noise(self, line: str) -> bool:
        if line.startswith(_VERSION_START):
            self._version_lines_left = _MOST_VERSION_LINES
        if not self._version_lines_left:
            return bool(_NOISE.search(line))
        self._version_lines_left -= 1
        if line.startswith(_VERSION_END):
            self._version_lines_left = 0
        return True
