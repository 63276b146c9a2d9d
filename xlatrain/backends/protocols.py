"""What xlatrain needs of a runtime: to start cores, move tensors, trace, compile, loop, reduce."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TextIO, TypeVar

import torch

from xlatrain.backends import SpawnMode
from xlatrain.sharding.mesh import Mesh, PartitionSpec
from xlatrain.sharding.shards import Shards
from xlatrain.trees import Tensors, Tree

T = TypeVar("T")
Result = TypeVar("Result")

# A loop's body: (carry, row) -> (carry, result).
Body = Callable[[Tree, Tree], tuple[Tree, Tree]]


@dataclass(frozen=True)
class Place:
    """A worker's place among all workers, as the runtime sees it."""

    ordinal: int
    count: int
    cores: int
    device: str


class Untraceable(BaseException):
    """Raised by a trace that has no values to go on with. Users' `except Exception` misses it."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}. {fix}")
        self.cause, self.fix = cause, fix

    @classmethod
    def host_read(cls) -> "Untraceable":
        return cls(
            "it reads a tensor's value on the host",
            "Avoid .item(), .cpu(), print and `if` on tensors: choose with torch.where, and return "
            "what you want to see as a metric.",
        )

    @classmethod
    def unsupported(cls, names: str) -> "Untraceable":
        return cls(
            f"XLA has no {names}, so it runs on the CPU",
            "Write it with operations of fixed output shape, such as torch.where for a boolean "
            "index.",
        )


class Graph(Protocol):
    """A function that has been traced once. Calling it inside another trace inlines it."""

    @property
    def fingerprint(self) -> str:
        """Equal, in any process, for graphs that compile to the same program."""

    @property
    def has_collective(self) -> bool: ...

    @property
    def is_slow_in_a_loop(self) -> bool: ...

    def __call__(self, *arguments: Tree, seed: torch.Tensor | None = None) -> Tree:
        """`seed`, an int64 scalar, decides every random number that the graph draws."""

    def result_placeholders(self) -> Tree: ...

    def matches(self, other: Any) -> bool:
        """Whether another trace gave the same operations on the same constants."""

    def count_flops(self) -> int: ...


class Program(Protocol):
    """A compiled function, for arguments shaped like those that it was compiled for."""

    @property
    def fingerprint(self) -> str: ...

    def __call__(self, *arguments: Tree) -> Tree: ...


class Sharding(Protocol):
    """Tensors split over a mesh, for a back end that can run one program over many cores."""

    def cores_of_process(self) -> list[int]: ...

    def upload_sharded(
        self,
        part: torch.Tensor,
        mesh: Mesh,
        spec: PartitionSpec,
        shape: Sequence[int] | None = None,
        start: Sequence[int] | None = None,
    ) -> torch.Tensor: ...

    def download_shards(self, tensor: torch.Tensor, mesh: Mesh, spec: PartitionSpec) -> Shards: ...

    def pin(self, tensor: torch.Tensor, mesh: Mesh, spec: PartitionSpec) -> torch.Tensor: ...


class Backend(Protocol):
    """A runtime, as seen from one core's thread."""

    # Starting the cores.

    def spawn(self, map_fn: Callable[[int], None], mode: SpawnMode) -> None:
        """Run `map_fn` on every core of this host, on just one, or once for a whole mesh."""

    def place(self) -> Place: ...

    def cpu_threads(self) -> int:
        """How many threads PyTorch's own operations should use in a worker's process."""

    def host_address(self) -> str:
        """How a pod's other hosts reach this one."""

    def broadcast(self, payload: bytes) -> bytes:
        """Give every worker the one payload that is not empty, through the devices."""

    def set_matmul_precision(self, precision: str) -> None: ...

    def sharding(self) -> Sharding: ...

    # Transfer.

    def device(self) -> torch.device: ...

    def upload(self, tree: T) -> T:
        """Copy each tensor to a device buffer of its own."""

    def download(self, tree: T) -> T: ...

    def prefetch(self, source: Iterable[tuple[Tensors, T]]) -> Iterator[tuple[Tensors, T]]:
        """Read `source` and upload its tensors in the background, a few items ahead."""

    def placeholder(self, like: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
        """A device tensor that may have no memory. It can be traced, never computed with."""

    def assign(self, targets: Tensors, values: Tensors) -> None:
        """Make each target hold its value, in a trace or outside one. Autograd sees nothing."""

    def bind(self, shells: Tensors, values: Tensors) -> None:
        """Make each of a model's shells hold a copy of its value. A placeholder empties it."""

    # Tracing.

    def trace(self, function: Callable[..., Tree], *arguments: Tree) -> Graph:
        """Record what `function` does. Each tensor given is a buffer of its own.

        What it cannot record either raises `Untraceable`, or shows in the two counts below.
        """

    def tracing_alone(self) -> AbstractContextManager[Any]:
        """Hold other threads' downloads back, so that `host_reads` counts only this one's."""

    def host_reads(self) -> int:
        """A count that grows whenever a tensor's value is read on the host."""

    def fallbacks(self) -> dict[str, int]:
        """How many times each operation that the device lacks has run on the CPU."""

    def depends_on(self, traced: Tensors, inputs: Tensors) -> bool: ...

    def is_unchanged(self, traced: Tensors, inputs: Tensors) -> list[bool]:
        """In a trace: for each pair, whether the first tensor still holds that input's value."""

    def barrier(self, tensors: Tensors) -> Tensors:
        """The same values, which the compiler may not take from earlier work."""

    def roll(self, graph: Any, is_stack: list[bool]) -> tuple[Graph, float]:
        """The same function, with loops for what it repeats for each row of its stacked inputs.

        Also gives the share of its operations that those loops hold.
        """

    # Running.

    def compile(
        self, function: Callable[..., Tree], *examples: Tree, donate: bool = False
    ) -> Program:
        """Compile a function of graphs. Its first argument is the state.

        A call need not check the state's shapes, and with `donate` it uses the state up.
        """

    def while_loop(
        self, body: Body, carry: Tree, rows: Tree, bounds: torch.Tensor
    ) -> tuple[Tree, Tree]:
        """In a trace: run `body` over `rows[bounds[0]:bounds[1]]`, and stack the results."""

    def get_seed(self) -> int: ...

    def set_seed(self, seed: int) -> None:
        """Make operations outside a graph draw what a graph would draw from `seed`."""

    def materialize(self, tensors: Tensors) -> None:
        """Run any work that is still pending behind `tensors`."""

    def wait(self) -> None:
        """Wait until this core's device is idle."""

    # Collectives.

    def optimizer_step(self, gradients: T, update: Callable[[T], Result]) -> Result:
        """In a trace: average `gradients` over the cores in one all-reduce, then update."""

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """In a trace: the sum of the cores' tensors. It is dropped if nothing uses it."""

    def without_collectives(self) -> AbstractContextManager[list[str]]:
        """For a trial: this thread's all-reduces change nothing, and are listed."""

    def agree_on(self, program: Program) -> bool:
        """In a user's own loop, before a step with collectives: whether to run `program`."""

    def uncompiled_collectives(self) -> AbstractContextManager[None]:
        """In a user's own loop, around a step with collectives that is not compiled."""

    def rendezvous(self, tag: str) -> None: ...

    def route_rendezvous(self, all_gather: Callable[[bytes], list[bytes]]) -> None:
        """Make the runtime's rendezvous, in users' code too, go through `all_gather`."""

    def master_print(self, text: str, stream: TextIO) -> None: ...

    # Measuring.

    def compiles(self) -> tuple[int, float]:
        """How many programs this process has compiled, and in how many seconds."""

    def bytes_on_core(self, tensors: Tensors) -> int: ...

    def device_memory(self) -> dict[str, int]: ...

    def start_profile(self, folder: str) -> None: ...

    def stop_profile(self) -> None: ...


def is_on_device(tensor: torch.Tensor, backend: Backend) -> bool:
    """Where the device is the CPU itself, every tensor is."""
    return not tensor.is_cpu or backend.device().type == "cpu"
