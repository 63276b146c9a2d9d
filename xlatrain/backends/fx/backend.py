"""`backend: torch`: graphs run by PyTorch itself, on the CPU. TorchTPU's back end builds on it."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TextIO, TypeVar

import torch
import torch.distributed as dist
from torch._ops import OpOverload

from xlatrain.backends import SpawnMode
from xlatrain.backends.fx import collectives, passes, processes
from xlatrain.backends.fx.graph import Graph, call, recorder, trace, tracer
from xlatrain.backends.fx.recorder import has_no_value, is_placeholder, mark_placeholder
from xlatrain.backends.protocols import Body, Place
from xlatrain.seeding import GENERATORS
from xlatrain.trees import Tensors, Tree, flatten, map_tensors, shapes

T = TypeVar("T")
Result = TypeVar("Result")
Executable = Callable[[Tensors], Tensors]

_STOCK_OPTIMIZERS = ("adadelta", "adam", "adamax", "asgd", "nadam", "radam", "rmsprop", "rprop")


@dataclass(frozen=True)
class Program:
    graph: Graph
    executable: Executable
    # How many of the first tensors are the run's state, whose shapes have been checked.
    donated: int

    @property
    def fingerprint(self) -> str:
        return self.graph.fingerprint

    def __call__(self, *arguments: Tree) -> Tree:
        operands = self.graph.operands(arguments, known=self.donated)
        return self.graph.results.fill(self.executable(operands))


class TorchBackend:
    pod = sharding = lazy = threaded_cores = roll = None
    process_group = "gloo"
    is_slow_to_convolve_in_a_loop = False

    def __init__(self) -> None:
        self._compiles, self._compile_seconds = 0, 0.0
        self._profile: torch.profiler.profile | None = None

    # Launcher.

    def spawn(self, map_fn: Callable[[int], None], mode: SpawnMode) -> None:
        if mode == "one core":
            processes.run_alone(map_fn, self.open)
        else:
            processes.run_each(map_fn, self.open, self.prepare_cores(), self.process_group)

    def prepare_cores(self) -> int:
        """Get ready to start a process for each core, and say how many there are."""
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        return int(os.environ["CPU_NUM_DEVICES"])

    def open(self) -> None:
        """Make this process a core."""
        torch.set_flush_denormal(True)  # As XLA does. Momentum decays into them, and they are slow.

    def cpu_threads(self) -> int:
        return max(1, torch.get_num_threads() // collectives.world_size())

    def place(self) -> Place:
        count = collectives.world_size()
        return Place(dist.get_rank() if count > 1 else 0, count, count, "cpu")

    # Device.

    def device(self) -> torch.device:
        return torch.device("cpu")

    def upload(self, tree: T) -> T:
        return map_tensors(lambda tensor: _copy(tensor, self.device()), tree)

    def download(self, tree: T) -> T:
        return map_tensors(lambda tensor: _copy(tensor, torch.device("cpu")), tree)

    def prefetch(self, source: Iterable[tuple[Tensors, T]]) -> Iterator[tuple[Tensors, T]]:
        return processes.read_ahead((self.upload(tensors), note) for tensors, note in source)

    def placeholder(self, like: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
        return self.empty(like.shape if shape is None else torch.Size(shape), like.dtype)

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """Memory that is never touched costs nothing."""
        return mark_placeholder(torch.empty(shape, dtype=dtype, device=self.device()))

    def assign(self, targets: Tensors, values: Tensors) -> None:
        recording = recorder()
        for target, value in zip(targets, values, strict=True):
            if recording:
                recording.bind(target, value)
            elif _has_no_alias(target):
                target.data = value
            else:  # So that its aliases follow, such as those in a state dict.
                target.detach().copy_(value)

    def bind(self, targets: Tensors, values: Tensors) -> None:
        recording = recorder()
        for target, value in zip(targets, values, strict=True):
            if recording:
                recording.bind(target, value)
            else:
                target.data = value if is_placeholder(value) else _copy(value, value.device)

    def generator(self) -> torch.Generator:
        return torch.default_generator

    def get_seed(self) -> int:
        return self.generator().initial_seed()

    def set_seed(self, seed: int) -> None:
        self.generator().manual_seed(seed)

    def wait(self) -> None:
        torch.cpu.synchronize()

    # Compiler.

    def set_matmul_precision(self, precision: str) -> None:
        """The CPU always multiplies in full precision, which satisfies every setting."""

    def trace(self, function: Callable[..., Tree], *arguments: Tree) -> Graph:
        def with_collectives(*given: Tree) -> Tree:
            # A part that the user has compiled is traced like the rest.
            with collectives.Traced(), torch.compiler.set_stance("force_eager"):
                return function(*given)

        return trace(self, with_collectives, arguments, is_pure=False)

    def can_compile(self, operation: OpOverload, args: Any, kwargs: Any) -> bool:
        return True

    def tracing_alone(self) -> AbstractContextManager[Any]:
        """A loader's thread must not seed the generator under a step that draws from it."""
        return GENERATORS

    def depends_on(self, traced: Tensors, inputs: Tensors) -> bool:
        if (recording := recorder()) is None:
            return any(map(has_no_value, traced))
        return passes.depends_on(tracer().graph, recording.traced(traced), inputs)

    def is_unchanged(self, traced: Tensors, inputs: Tensors) -> list[bool]:
        if (recording := recorder()) is None:
            return [False] * len(traced)
        return list(map(recording.are_copies, recording.traced(traced), inputs))

    def barrier(self, tensors: Tensors) -> Tensors:
        return [tensor.detach().clone() for tensor in tensors]

    def compile(
        self, function: Callable[..., Tree], *examples: Tree, donate: bool = False
    ) -> Program:
        start = time.perf_counter()
        graph = trace(self, function, examples, is_pure=True)
        donated = len(flatten(examples[0])[1]) if donate else 0
        program = Program(graph, self.build(graph, donated), donated)
        self._compiles += 1
        self._compile_seconds += time.perf_counter() - start
        return program

    def build(self, graph: Graph, donated: int) -> Executable:
        """Make `graph` ready to run. Results may reuse the memory of `donated` first operands."""

        def execute(operands: Tensors) -> Tensors:
            # The graph holds its own casts and gradients.
            with torch.no_grad(), torch.autocast(self.device().type, enabled=False):
                return self.run(graph, operands, None)

        return execute

    def run(self, graph: Graph, operands: Tensors, seed: torch.Tensor | None) -> Tensors:
        with nullcontext() if seed is None else self.seeded(seed):
            outputs = self.function_of(graph)(*(tensor.contiguous() for tensor in operands))
        return [tensor.contiguous() for tensor in outputs]

    def function_of(self, graph: Graph) -> Callable[..., Tensors]:
        return graph.module.forward

    @contextmanager
    def seeded(self, seed: torch.Tensor) -> Iterator[None]:
        generator = self.generator()
        with GENERATORS:
            state = generator.get_state()
            generator.manual_seed(int(seed))
            try:
                yield
            finally:
                generator.set_state(state)

    def while_loop(
        self, body: Body, carry: Tree, rows: Tree, bounds: torch.Tensor
    ) -> tuple[Tree, Tree]:
        carried, columns = flatten(carry)[1], flatten(rows)[1]
        row = map_tensors(lambda column: self.placeholder(column, column.shape[1:]), rows)
        graph = trace(self, body, (carry, row), is_pure=True)
        count, length = len(carried), len(columns[0])
        stacked = [(torch.Size([length, *s]), dtype) for s, dtype in graph.output_shapes[count:]]
        last_column = count + len(columns)

        def loop(bounds: torch.Tensor, *tensors: torch.Tensor) -> Tensors:
            results = [torch.zeros(s, dtype=dtype, device=self.device()) for s, dtype in stacked]
            parts = tensors[:count], results, tensors[count:last_column], tensors[last_column:]
            return self.run_loop(graph, bounds, *map(list, parts))

        operands = [bounds, *carried, *columns, *graph.constants]
        name, results = f"loop_{graph.fingerprint}", shapes(carried) + stacked
        return graph.results.fill(call(loop, name, operands, results, graph.has_collective))

    def run_loop(
        self,
        body: Graph,
        bounds: torch.Tensor,
        carry: Tensors,
        results: Tensors,
        columns: Tensors,
        constants: Tensors,
    ) -> Tensors:
        """Give the last carry, and `results` with a row written for each row of `columns`."""
        for index in range(*bounds.tolist()):
            outputs = self.run(body, [*carry, *(c[index] for c in columns), *constants], None)
            carry = outputs[: len(carry)]
            for result, value in zip(results, outputs[len(carry) :], strict=True):
                result[index] = value
        return carry + results

    # Collectives.

    def optimizer_step(self, gradients: T, update: Callable[[T], Result]) -> Result:
        skeleton, tensors = flatten(gradients)
        if dist.is_initialized():
            tensors = call(collectives.average, "average", tensors, shapes(tensors), True)
        return update(skeleton.fill(tensors))

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        # Not marked as a collective, which would keep it. All cores drop the same ones.
        return call(collectives.total, "total", [tensor], shapes([tensor]))[0]

    def without_collectives(self) -> AbstractContextManager[list[str]]:
        return collectives.skipped()

    def rendezvous(self, tag: str) -> None:
        self._all_gather(b"")

    def route_rendezvous(self, all_gather: Callable[[bytes], list[bytes]]) -> None:
        self._all_gather = all_gather

    def master_print(self, text: str, stream: TextIO) -> None:
        if self.place().ordinal == 0:
            print(text, file=stream, flush=True)

    # Profiler.

    def compiles(self) -> tuple[int, float]:
        return self._compiles, self._compile_seconds

    def bytes_on_core(self, tensors: Tensors) -> int:
        return sum(tensor.nbytes for tensor in tensors)

    def device_memory(self) -> dict[str, int]:
        return {}

    def start_profile(self, folder: str) -> None:
        write = torch.profiler.tensorboard_trace_handler(folder, use_gzip=True)
        self._profile = torch.profiler.profile(on_trace_ready=write)
        self._profile.start()

    def stop_profile(self) -> None:
        assert self._profile
        self._profile.stop()


def allow_capturable_optimizers() -> None:
    """Let stock optimizers count their steps in a tensor on the CPU, as on any other device."""
    for name in _STOCK_OPTIMIZERS:
        module = sys.modules[f"torch.optim.{name}"]
        devices = [*module._get_capturable_supported_devices(), "cpu"]
        module._get_capturable_supported_devices = lambda *_, d=devices, **__: d  # type: ignore[attr-defined]


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)


def _has_no_alias(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # The tensor, and `storage`.
