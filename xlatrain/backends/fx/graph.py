"""A function traced once by `make_fx`, to be called from larger ones."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Protocol

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx, track_tensor_tree
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.flop_counter import flop_registry

from xlatrain.backends.fx.passes import tidy
from xlatrain.backends.fx.recorder import HostReadGuard, Recorder, Target
from xlatrain.trees import Skeleton, Tensors, Tree, flatten, shapes

Shapes = list[tuple[torch.Size, torch.dtype]]

_this_thread = threading.local()


def _linear_flops(x: torch.Tensor, weight: torch.Tensor, *_: Any, **__: Any) -> int:
    return 2 * x.numel() * len(weight)


def _linear_backward_flops(x: Any, _: Any, weight: Any, wanted: list[bool], **__: Any) -> int:
    return sum(wanted[:2]) * _linear_flops(x, weight)


# TorchTPU keeps these two whole, where PyTorch turns them into matrix products.
_FLOPS: dict[Any, Callable[..., int]] = {
    **flop_registry,
    torch.ops.aten.linear: _linear_flops,
    torch.ops.aten.linear_backward: _linear_backward_flops,
}


class Runner(Target, Protocol):
    """What a graph asks of the back end."""

    @property
    def is_slow_to_convolve_in_a_loop(self) -> bool: ...

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor: ...

    def run(self, graph: "Graph", operands: Tensors, seed: torch.Tensor | None) -> Tensors: ...


@dataclass(frozen=True, eq=False)
class Graph:
    """`module` takes the arguments' tensors and then the constants, and gives a list."""

    backend: Runner
    module: GraphModule
    constants: Tensors
    arguments: Skeleton
    input_shapes: Shapes
    results: Skeleton
    output_shapes: Shapes
    fingerprint: str
    draws: bool
    has_collective: bool
    is_repeatable: bool
    # It gathers shards. That is a collective of xlatrain's own, for which the cores keep in step.
    gathers: bool = False

    def __call__(self, *arguments: Tree, seed: torch.Tensor | None = None) -> Tree:
        seeds = [seed] if self.draws and seed is not None else []
        count = len(seeds)

        def run(*tensors: torch.Tensor) -> Tensors:
            return self.backend.run(self, list(tensors[count:]), tensors[0] if count else None)

        operands = [*seeds, *self.operands(arguments)]
        name, is_collective = f"graph_{self.fingerprint}", self.has_collective or self.gathers
        return self.results.fill(call(run, name, operands, self.output_shapes, is_collective))

    def operands(self, arguments: Tree, known: int = 0) -> Tensors:
        """The first `known` tensors are sure to have the right shapes."""
        skeleton, inputs = flatten(arguments)
        if skeleton != self.arguments or shapes(inputs[known:]) != self.input_shapes[known:]:
            raise RuntimeError("a traced function was given arguments unlike its examples")
        return inputs + self.constants

    @property
    def is_slow_in_a_loop(self) -> bool:
        convolves = any(n.target is torch.ops.aten.convolution.default for n in self._nodes())
        return convolves and self.backend.is_slow_to_convolve_in_a_loop

    @property
    def calls_others(self) -> bool:
        """Whether it has nodes that `call` added."""
        return any(isinstance(node.target, FunctionType) for node in self._nodes())

    def result_placeholders(self) -> Tree:
        return self.results.fill([self.backend.empty(*shape) for shape in self.output_shapes])

    def matches(self, other: Any) -> bool:
        if self.fingerprint != other.fingerprint or not self.is_repeatable & other.is_repeatable:
            return False
        pairs = zip(self.constants, other.constants, strict=True)
        distinct = ((a.cpu(), b.cpu()) for a, b in pairs if not _share_memory(a, b))
        return all(torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for a, b in distinct)

    def count_flops(self) -> int:
        """Count the FLOPs of matrix products and convolutions, which are all that MFU counts."""
        total = 0
        for node in self._nodes():
            if formula := _FLOPS.get(getattr(node.target, "overloadpacket", None)):
                args, kwargs = map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
                total += formula(*args, **kwargs, out_val=node.meta["val"])
        return total

    def _nodes(self) -> Iterator[Node]:
        return (node for node in self.module.graph.nodes if node.op == "call_function")


def recorder() -> Recorder | None:
    """The recorder of the trace that this thread is in, if it is in one."""
    return getattr(_this_thread, "recorder", None)


def tracer() -> Any:
    """The tracer of the `make_fx` call that this thread is in."""
    return get_proxy_mode().tracer  # type: ignore[union-attr]


def trace(backend: Runner, function: Callable[..., Tree], arguments: Tree, is_pure: bool) -> Graph:
    """Record `function`. One that `is_pure` changes none of its arguments in place."""
    skeleton, examples = flatten(arguments)
    results: list[tuple[Skeleton, Shapes]] = []

    def on_tensors(*inputs: torch.Tensor) -> Tensors:
        with recording, HostReadGuard(recording):
            given = list(inputs) if is_pure else [tensor.clone() for tensor in inputs]
            result, outputs = flatten(function(*skeleton.fill(given)))
            results.append((result, shapes(outputs)))
            # A constant is copied, or its receiver could change it.
            pairs = zip(recording.traced(outputs), map(recording.is_traced, outputs), strict=True)
            return [tensor if is_traced else tensor.clone() for tensor, is_traced in pairs]

    with _disable_current_modes(), _recording(backend) as recording:
        fakes = [recording.fake(*shape) for shape in shapes(examples)]
        module = make_fx(on_tensors)(*fakes)
        constants = tidy(module, recording.constants)

    # Each chip is a device of another number.
    code = re.sub(r", index=\d+\)", ")", module.code)
    text = f"{code}{shapes(examples + constants)}{results[0][0].text}"
    return Graph(
        backend=backend,
        module=module,
        constants=constants,
        arguments=skeleton,
        input_shapes=shapes(examples),
        results=results[0][0],
        output_shapes=results[0][1],
        fingerprint=hashlib.sha256(text.encode()).hexdigest()[:32],
        draws=recording.draws > 0,
        has_collective=recording.has_collective,
        is_repeatable=recording.is_repeatable,
    )


def call(
    function: Callable[..., Tensors],
    name: str,
    operands: Tensors,
    results: Shapes,
    is_collective: bool = False,
) -> Tensors:
    """Call `function`, or in a trace add one node that will. Equal names mean equal functions.

    So a graph is not traced again by each larger one that calls it.
    """
    if (recording := recorder()) is None:
        return function(*operands)
    recording.has_collective |= is_collective
    function.__name__ = function.__qualname__ = name
    outputs = [recording.fake(*shape) for shape in results]
    add_node(function, operands, outputs, {}).meta["is_collective"] = is_collective
    return outputs


def add_node(
    function: Callable[..., Tree], operands: Tensors, results: Tree, options: dict[str, Any]
) -> Node:
    """In a trace: record that `function` gives `results`, which are new fake tensors."""
    current, recording = tracer(), recorder()
    assert recording
    inputs = tuple(map(current.unwrap_proxy, recording.traced(operands)))
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        proxy = current.create_proxy("call_function", function, inputs, options)
        track_tensor_tree(results, proxy, constant=None, tracer=current)
    return proxy.node


@contextmanager
def _recording(backend: Runner) -> Iterator[Recorder]:
    outer, _this_thread.recorder = recorder(), Recorder(backend)
    try:
        with _this_thread.recorder.keeping_the_generator():
            yield _this_thread.recorder
    finally:
        _this_thread.recorder = outer


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()
