"""A back end and a worker on which a run's own code makes its programs, and runs nothing."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from xlatrain.backends.protocols import Backend, Graph
from xlatrain.backends.xla import backend as xla
from xlatrain.backends.xla.export import export
from xlatrain.backends.xla.graph import trace_shapes
from xlatrain.backends.xla.sharding import pin, sharding_text
from xlatrain.compiled.capture.checks import Unsafe
from xlatrain.compiled.function import CompiledFunction
from xlatrain.compiled.state import PackedState
from xlatrain.planning.labels import labelling
from xlatrain.seeding import seeded
from xlatrain.sharding.mesh import Mesh, PartitionSpec
from xlatrain.tpu.compiler import HloProgram
from xlatrain.trees import Tree, flatten, map_tensors
from xlatrain.worker.all_gather import HostAllGather
from xlatrain.worker.events import Event, Notice
from xlatrain.worker.identity import Rank, Worker
from xlatrain.worker.job import Hardware
from xlatrain.worker.link import Link
from xlatrain.worker.sharing import Once, SharedValues

HOST_BOUND = "A run would trace it at every step, and so be slower than this estimate."


@dataclass(frozen=True)
class Exported:
    """What `ShapesOnly.compile` gives in place of a program."""

    source: HloProgram


class ShapesOnly:
    """PyTorch/XLA, except that an upload gives a placeholder and compiling gives the HLO."""

    pin = staticmethod(pin)

    def __init__(self, is_labelled: bool = False) -> None:
        self.is_labelled = is_labelled
        # Each tensor that is split, by its `id`. It is held, so that no other takes that id.
        self._split: dict[int, tuple[torch.Tensor, Mesh, PartitionSpec]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(xla, name)

    def rendezvous(self, tag: str) -> None:
        """A plan has one worker."""

    @property
    def sharding(self) -> "ShapesOnly":
        return self

    def upload(self, tree: Tree) -> Tree:
        return map_tensors(xla.placeholder, tree)

    def download(self, tree: Tree) -> Tree:
        return map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), tree)

    def upload_sharded(
        self,
        part: torch.Tensor,
        mesh: Mesh,
        spec: PartitionSpec,
        shape: Sequence[int] | None = None,
        *_: Any,
    ) -> torch.Tensor:
        whole = xla.placeholder(part, shape)
        self._split[id(whole)] = whole, mesh, spec
        return whole

    def compile(
        self, function: Callable[..., Tree], *examples: Tree, donate: bool = False
    ) -> Exported:
        splits = {key: sharding_text(mesh, spec) for key, (_, mesh, spec) in self._split.items()}
        source = export(function, *examples, donate=donate, splits=splits or None)
        return Exported(replace(source, is_labelled=self.is_labelled))

    def bytes_on_core(self, tree: Tree) -> int:
        total = 0
        for tensor in flatten(tree)[1]:
            _, mesh, spec = self._split.get(id(tensor), (tensor, None, ()))
            shape = mesh.shard_shape(tensor.shape, spec) if mesh else tensor.shape
            total += torch.Size(shape).numel() * tensor.element_size()
        return total


class PlannedFunction(CompiledFunction):
    """Gives a graph even of a function that a run would retrace, with a note."""

    @property
    def is_retraced(self) -> bool:
        return False

    def graph(
        self, signature: Hashable, state: PackedState, arguments: Callable[[], Tree]
    ) -> Graph:
        examples = self._packing.separate(state), *arguments()
        verdict = self._capture(examples)
        if isinstance(verdict, Unsafe):
            self.give_up(verdict)
            verdict = trace_shapes(self._function, *examples)
        if cast(ShapesOnly, self._backend).is_labelled:
            # Labels are numbered, so the traces that the checks compare cannot have them.
            with xla.tracing_alone(), seeded(0), labelling(f"({self.name.lower()})"):
                labelled = trace_shapes(self._function, *examples)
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
    return Worker(Rank(0, 0, 1), hardware, _Notes(notes), alone, cast(Backend, backend), once)
