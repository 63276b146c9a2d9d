"""Turning traced graphs into programs, which PyTorch runs one operation at a time."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

from xlatrain.backends.fx import collectives, passes
from xlatrain.backends.fx.device import TorchDevice
from xlatrain.backends.fx.graph import Graph, call, recorder, trace, tracer
from xlatrain.backends.fx.partitioning import Barrier, partitioned
from xlatrain.backends.fx.recorder import has_no_value
from xlatrain.backends.protocols import Body
from xlatrain.seeding import GENERATORS
from xlatrain.trees import Tensors, Tree, flatten, map_tensors, shapes

Executable = Callable[[Tensors], Tensors]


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


class TorchCompiler(TorchDevice):
    """TorchTPU overrides `build`, `function_of`, `seeded` and the loops to compile with XLA."""

    is_slow_to_convolve_in_a_loop = False

    def __init__(self) -> None:
        self._compiles, self._compile_seconds = 0, 0.0

    def set_matmul_precision(self, precision: str) -> None:
        """The CPU always multiplies in full precision, which satisfies every setting."""

    def trace(self, function: Callable[..., Tree], *arguments: Tree) -> Graph:
        def with_collectives(*given: Tree) -> Tree:
            # A part that the user has compiled is traced like the rest.
            with collectives.Traced(), torch.compiler.set_stance("force_eager"):
                return function(*given)

        graph = trace(self, with_collectives, arguments, is_pure=False)
        return partitioned(graph, self.compilers_barrier())

    def compilers_barrier(self) -> Barrier | None:
        """What a graph calls to keep the compiler from reordering it. PyTorch needs nothing."""
        return None

    def can_compile(self, operation: OpOverload, args: Any, kwargs: Any) -> bool:
        return True

    def tracing_alone(self) -> AbstractContextManager[Any]:
        """Lock the generators, which a loader's thread would seed while a step draws from them."""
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

    def repeat_while(self, body: Callable[[Tree, Tree], Tree], carry: Tree, fixed: Tree) -> Tree:
        graph = alone = trace(self, body, (carry, fixed), is_pure=True)
        if alone.has_collective:
            carry = _true_on_any_core(carry)
            graph = trace(
                self, lambda *given: _true_on_any_core(alone(*given)), (carry, fixed), True
            )
        count = len(carried := flatten(carry)[1])

        def loop(*tensors: torch.Tensor) -> Tensors:
            return self.run_while(graph, list(tensors[:count]), list(tensors[count:]))

        operands, name = graph.operands((carry, fixed)), f"repeat_{graph.fingerprint}"
        return graph.results.fill(call(loop, name, operands, shapes(carried), graph.has_collective))

    def run_while(self, body: Graph, carry: Tensors, fixed: Tensors) -> Tensors:
        while carry[0]:
            carry = self.run(body, carry + fixed, None)
        return carry

    def compiles(self) -> tuple[int, float]:
        return self._compiles, self._compile_seconds


def _true_on_any_core(carry: Tree) -> Tree:
    """A loop's carry, in which the first tensor tells whether any core's is true."""
    skeleton, (first, *others) = flatten(carry)
    counted = [first.int()]
    (count,) = call(collectives.total, "total", counted, shapes(counted), is_collective=True)
    return skeleton.fill([count > 0, *others])
