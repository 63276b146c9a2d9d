"""What xlatrain needs of a runtime, as one small protocol for each job.

Every back end is a `Launcher`, a `Device`, a `Compiler`, `Collectives` and a `Profiler`. What only
some runtimes can do is an attribute of `Backend` that is None on the others.
"""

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
# (graph, which inputs are stacks of layers' tensors) -> (an equal graph that loops over the layers,
# the fraction of its operations that are inside those loops).
Roll = Callable[[Any, list[bool]], tuple["Graph", float]]

_OF_VARYING_SHAPE = ("nonzero", "masked_select", "unique", "bincount", "repeat_interleave")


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
            "In place of .item(), .cpu() or print, return the tensor, or in a Trainer a metric. In "
            "place of `if` on a tensor, choose with torch.where.",
        )

    @classmethod
    def unsupported(cls, names: str) -> "Untraceable":
        fix = "Write it with other operations, or compute it before the step, with the batch."
        if names == "aten::index" or any(word in names for word in _OF_VARYING_SHAPE):
            fix = (
                "Its result's shape depends on the values. Keep all the elements, and leave some "
                "out with torch.where, a mask or ignore_index. To count values, use "
                "(x[:, None] == torch.arange(n)).sum(0)."
            )
        return cls(f"XLA has no {names}, so it runs on the CPU", fix)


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


class Launcher(Protocol):
    """Starts the workers of a host, and tells each which one it is."""

    def spawn(self, map_fn: Callable[[int], None], mode: SpawnMode) -> None:
        """Run `map_fn` on every core of this host, on just one, or once for a whole mesh."""

    def place(self) -> Place: ...

    def cpu_threads(self) -> int:
        """How many threads PyTorch's own operations should use in a worker's process."""


class Uploader(Protocol):
    """The part of a `Device` that is enough to make constants on it."""

    def device(self) -> torch.device: ...

    def upload(self, tree: T) -> T:
        """Copy each tensor to a device buffer of its own."""


class Device(Uploader, Protocol):
    """The calling thread's core: its memory and its random generator."""

    def download(self, tree: T) -> T: ...

    def prefetch(self, source: Iterable[tuple[Tensors, T]]) -> Iterator[tuple[Tensors, T]]:
        """Read `source` and upload its tensors in the background, a few items ahead."""

    def placeholder(self, like: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
        """A device tensor that may have no memory. It can be traced, never computed with."""

    def assign(self, targets: Tensors, values: Tensors) -> None:
        """Make each target hold its value, in a trace or outside one. Autograd sees nothing."""

    def bind(self, targets: Tensors, values: Tensors) -> None:
        """Give each tensor of a meta model a copy of its value. A placeholder empties it again."""

    def get_seed(self) -> int: ...

    def set_seed(self, seed: int) -> None:
        """Make operations outside a graph draw what a graph would draw from `seed`."""

    def wait(self) -> None:
        """Wait until the device is idle."""


class Compiler(Device, Protocol):
    """Traces functions of a device's tensors into graphs, and compiles those into programs."""

    def set_matmul_precision(self, precision: str) -> None:
        """Multiply fp32 values at least as precisely as the recipe's `matmul_precision` says."""

    def trace(self, function: Callable[..., Tree], *arguments: Tree) -> Graph:
        """Record what `function` does. Each tensor given is a buffer of its own.

        What it cannot record either raises `Untraceable`, or shows in `LazyTensors`' counts.
        """

    def tracing_alone(self) -> AbstractContextManager[Any]:
        """Keep other threads from the process-wide state that a trace's checks look at."""

    def depends_on(self, traced: Tensors, inputs: Tensors) -> bool:
        """Whether any of `traced` is computed from any of `inputs`."""

    def is_unchanged(self, traced: Tensors, inputs: Tensors) -> list[bool]:
        """In a trace: for each pair, whether the first tensor still holds that input's value."""

    def barrier(self, tensors: Tensors) -> Tensors:
        """In a trace: the same values, behind an optimization barrier."""

    def while_loop(
        self, body: Body, carry: Tree, rows: Tree, bounds: torch.Tensor
    ) -> tuple[Tree, Tree]:
        """In a trace: run `body` over `rows[bounds[0]:bounds[1]]`, and stack the results."""

    def repeat_while(self, body: Callable[[T, Any], T], carry: T, fixed: Tree) -> T:
        """In a trace: `carry = body(carry, fixed)`, while its first tensor, a bool, is true.

        If `body` gathers weights, it runs while that is true on any core.
        """

    def compile(
        self, function: Callable[..., Tree], *examples: Tree, donate: bool = False
    ) -> Program:
        """Compile a function of graphs. Its first argument is the state.

        A call need not check the state's shapes. With `donate`, results reuse the state's buffers.
        """


class Collectives(Protocol):
    """Work that all workers do together."""

    def optimizer_step(self, gradients: T, update: Callable[[T], Result]) -> Result:
        """In a trace: average `gradients` over the cores in one all-reduce, then update."""

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """In a trace: the sum of the cores' tensors. It is dropped if nothing uses it."""

    def without_collectives(self) -> AbstractContextManager[list[str]]:
        """For a trial: this thread's all-reduces change nothing, and are listed."""

    def rendezvous(self, tag: str) -> None:
        """Wait until every worker has called this."""

    def route_rendezvous(self, all_gather: Callable[[bytes], list[bytes]]) -> None:
        """Make the runtime's rendezvous, in users' code too, go through `all_gather`."""

    def master_print(self, text: str, stream: TextIO) -> None: ...


class Profiler(Protocol):
    """Measures compiling, memory and time."""

    def compiles(self) -> tuple[int, float]:
        """How many programs this process has compiled, and in how many seconds."""

    def bytes_on_core(self, tensors: Tensors) -> int:
        """How much of one core's memory they take. Of a sharded tensor, one shard counts."""

    def device_memory(self) -> dict[str, int]:
        """The bytes in use, their peak and their limit. Empty if the device keeps no count."""

    def start_profile(self, folder: str) -> None: ...

    def stop_profile(self) -> None: ...


class Pod(Protocol):
    """How the hosts of a pod first find each other."""

    def host_address(self) -> str:
        """On the master: how the other hosts reach this one."""

    def broadcast(self, payload: bytes) -> bytes:
        """Give every worker the one payload that is not empty, through the devices."""


class Sharding(Protocol):
    """Tensors that are split over a mesh. Under `Gathering`, a `LocalShard` stands for each."""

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


class Gathering(Protocol):
    """For a runtime with no GSPMD: each core has its own batch, and gathers the weights for it.

    A function that calls `pin` must compute the same values on every core.
    """

    def gather(self, tree: T) -> T:
        """The whole tensor in place of each `LocalShard`. All cores must call this together."""

    def scatter(self, gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """If `weight` is a `LocalShard`, that shard of the mean of the cores' gradients."""


class LazyTensors(Protocol):
    """Operations are deferred. A trace runs what it cannot record, which shows in two counts."""

    def materialize(self, tensors: Tensors) -> None:
        """Run any work that is still pending behind `tensors`."""

    def materialize_all(self) -> None:
        """Run all the work that is still pending on this core."""

    def host_reads(self) -> int:
        """A count that grows whenever a tensor's value is read on the host."""

    def fallbacks(self) -> dict[str, int]:
        """How many times each operation that the device lacks has run on the CPU."""


class ThreadedCores(Protocol):
    """For a user's own loop on CPU cores that are threads, and so must share each executable."""

    def agree_on(self, program: Program) -> bool:
        """Before a step with collectives: whether all cores can run `program` together."""

    def uncompiled_collectives(self) -> AbstractContextManager[None]:
        """Around a step that is not compiled: run its all-reduces on the host."""


class Backend(Launcher, Compiler, Collectives, Profiler, Protocol):
    """A whole runtime, with the capabilities that it may lack."""

    @property
    def pod(self) -> Pod: ...

    @property
    def sharding(self) -> Sharding: ...

    @property
    def gathering(self) -> Gathering | None: ...

    @property
    def lazy(self) -> LazyTensors | None: ...

    @property
    def threaded_cores(self) -> ThreadedCores | None: ...

    @property
    def roll(self) -> Roll | None: ...


def is_on_device(tensor: torch.Tensor, backend: Uploader) -> bool:
    """Whether `tensor` is on the back end's device. Where that is the CPU, every tensor is."""
    return not tensor.is_cpu or backend.device().type == "cpu"
