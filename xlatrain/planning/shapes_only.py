"""What lets a run's own code make its programs, and run nothing."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol, cast

from xlatrain.backends.protocols import Backend, Graph
from xlatrain.compiled.capture.checks import Unsafe
from xlatrain.compiled.function import CompiledFunction
from xlatrain.compiled.state import PackedState
from xlatrain.tpu.compiler import Compiled, HloProgram
from xlatrain.trees import Tree
from xlatrain.worker.all_gather import HostAllGather
from xlatrain.worker.events import Event, Notice
from xlatrain.worker.identity import Rank, Worker
from xlatrain.worker.job import Hardware
from xlatrain.worker.link import Link
from xlatrain.worker.sharing import Once, SharedValues

HOST_BOUND = "A run would trace it at every step, and so be slower than this estimate."


@dataclass(frozen=True)
class Exported:
    """What `ShapesOnly.compile` gives in place of a program: its HLO, or on TorchTPU its size."""

    source: HloProgram | Compiled


class ShapesOnly(Backend, Protocol):
    """A back end whose uploads are placeholders, and whose `compile` gives an `Exported`."""

    def trace_shapes(self, function: Callable[..., Tree], *examples: Tree) -> Graph:
        """Trace a function that never reads a value, with no checks."""

    def labelled(self, name: str, function: Callable[..., Tree], examples: Tree) -> Graph | None:
        """For `--explain`, a trace whose operations name their modules. Otherwise None."""


class PlannedFunction(CompiledFunction):
    """Gives a graph even of a function that a run would retrace, with a note."""

    @property
    def is_retraced(self) -> bool:
        return False

    def graph(
        self, signature: Hashable, state: PackedState, arguments: Callable[[], Tree]
    ) -> Graph:
        examples = self._packing.separate(state), *arguments()
        backend, verdict = cast(ShapesOnly, self._backend), self._capture(examples)
        if isinstance(verdict, Unsafe):
            self.give_up(verdict)
            verdict = backend.trace_shapes(self._function, *examples)
        # Labels are numbered, so the traces that the checks compare cannot have them.
        if labelled := backend.labelled(f"({self.name.lower()})", self._function, examples):
            verdict = self._rolled(labelled, examples)
        self.graphs[signature] = verdict
        return verdict

    def give_up(self, unsafe: Unsafe) -> None:
        if self.allows_collectives and self._mode is True:  # A run would refuse it too.
            super().give_up(unsafe)
        self._monitor.notice(f"{self.name} cannot be replayed: {unsafe.cause}. {HOST_BOUND}")


class _Notes(Link):
    """A `Link` with no caller, which collects the notices in a list."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes

    def send(self, event: Event) -> None:
        if isinstance(event, Notice) and event.text not in self._notes:
            self._notes.append(event.text)

    def beat(self) -> None:
        """No watchdog listens."""


def planning_worker(hardware: Hardware, backend: ShapesOnly, notes: list[str]) -> Worker:
    """The first of the run's workers, with no other to meet."""
    alone, once = HostAllGather("", b"", 0, 1), Once(SharedValues())
    return Worker(Rank(0, 0, 1), hardware, _Notes(notes), alone, backend, once)
