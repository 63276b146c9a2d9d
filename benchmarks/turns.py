"""Interleaved repeats. Each peer lives in a process of its own, and waits there for its turn."""

import importlib
import multiprocessing
import os
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.workloads import Workload
from xlatrain.tpu.environment import NO_XNNPACK
from xlatrain.tpu.runtimes import installed_version

_ENVIRONMENT = {"PJRT_DEVICE": "CPU", "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}

# One reading, or several by name.
Sample = float | dict[str, float]
# Hands in a sample (None after the warm-up), waits, and says whether another is wanted.
Turn = Callable[[Sample | None], bool]


@dataclass(frozen=True)
class Laps:
    """One long run. A sample is the time on `clock` for a step, over a lap of `steps` of them."""

    peer: str
    workload: Workload
    steps: int
    clock: Callable[[], Sample]
    keys: dict[str, Any] = field(default_factory=dict)

    def run(self, peer: ModuleType, turn: Turn) -> None:
        start: Sample | None = None

        def lap() -> bool:
            nonlocal start
            goes_on = turn(None if start is None else self._per_step(start, self.clock()))
            start = self.clock()
            return goes_on

        peer.train(self.workload, self.steps, lap, **self.keys)

    def _per_step(self, start: Any, end: Any) -> Any:
        if isinstance(end, dict):
            return {name: self._per_step(start[name], end[name]) for name in end}
        return (end - start) / self.steps


@dataclass(frozen=True)
class Calls:
    """A call of the peer's `function` with `keys` gives each sample, or a dict of readings."""

    peer: str
    function: str
    keys: dict[str, Any]

    def run(self, peer: ModuleType, turn: Turn) -> None:
        sample = None
        while turn(sample):
            sample = getattr(peer, self.function)(**self.keys)


Entry = Laps | Calls


class PeerError(Exception):
    pass


class Peers:
    """A process lasts while the next row needs it too, which saves importing its library again."""

    def __init__(self) -> None:
        self._processes: dict[tuple[str, int], _Process] = {}

    def __enter__(self) -> "Peers":
        return self

    def __exit__(self, *_: object) -> None:
        self._processes_for([])

    def measure(self, entries: Sequence[Entry], repeats: int) -> list[list[Any]]:
        """All warm up together. After that only one runs at a time, and who goes first rotates."""
        processes = self._processes_for(entries)
        for process, entry in zip(processes, entries, strict=True):
            process.send(entry)
        for process in processes:
            process.receive()
        samples: list[list[Any]] = [[] for _ in entries]
        for repeat in range(repeats):
            for place in range(len(entries)):
                i = (repeat + place) % len(entries)
                processes[i].send(True)
                samples[i].append(processes[i].receive())
        for process in processes:
            process.send(False)
        for process in processes:
            process.receive()
        return samples

    def _processes_for(self, entries: Sequence[Entry]) -> list["_Process"]:
        used: Counter[str] = Counter()
        keys = []
        for entry in entries:
            used[entry.peer] += 1
            keys.append((entry.peer, used[entry.peer]))
        for key in self._processes.keys() - keys:
            self._processes.pop(key).end()
        for key in keys:
            if key not in self._processes:
                self._processes[key] = _Process(key[0])
        return [self._processes[key] for key in keys]


class _Process:
    def __init__(self, peer: str) -> None:
        self._peer, self._folder = peer, tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "output.log")
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(peer, theirs, self._log))
        self._process.start()
        theirs.close()

    def send(self, message: Entry | bool) -> None:
        with suppress(ConnectionError):  # `receive` tells why it died.
            self._connection.send(message)

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            output = self._log.read_text(errors="replace")[-4000:]
            raise PeerError(f"The {self._peer} peer failed. Its output ends:\n{output}") from None

    def end(self) -> None:
        self._connection.close()
        self._process.join(timeout=5)
        self._process.kill()
        self._process.join()
        self._folder.cleanup()


def _serve(name: str, connection: Connection, log: Path) -> None:
    os.environ.update(_ENVIRONMENT)
    if installed_version("torch-xla"):  # xlatrain sets it, and should not win by a CPU's flag.
        os.environ["XLA_FLAGS"] = f"{NO_XNNPACK} {os.getenv('XLA_FLAGS', '')}".strip()
    # Each peer starts with empty caches, but for the models that have been downloaded.
    cache = Path(os.getenv("XDG_CACHE_HOME", Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(log.parent)
    tempfile.tempdir = str(log.parent)  # So that a killed peer leaves nothing behind.
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)

    def turn(sample: Sample | None) -> bool:
        connection.send(sample)
        return connection.recv()

    try:
        peer = importlib.import_module(f"benchmarks.peers.{name}")
        while True:
            connection.recv().run(peer, turn)
            connection.send(None)
    except Exception:  # Or an EOFError, when the benchmark is over.
        traceback.print_exc()
        connection.close()  # Now, as a library's threads may keep the process alive.
