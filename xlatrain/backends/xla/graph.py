"""A function traced once into an XLA computation, to be called from larger ones."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch_xla.core.xla_builder as xb

from xlatrain.backends.xla.flops import Attended, count_flops, noting_attention
from xlatrain.backends.xla.runtime import lowers_for_cpu
from xlatrain.backends.xla.transfer import XLAC, device, download, placeholder, same_buffer
from xlatrain.trees import Skeleton, Tensors, Tree, flatten, map_tensors, shapes

_COLLECTIVES = (b"all-reduce", b"all-gather", b"all-to-all", b"reduce-scatter")


@dataclass(frozen=True)
class Graph:
    """A traced function. Called with arguments of the traced shapes, it gives lazy results."""

    computation: object
    # For each of the computation's parameters, its place in `[seed, *inputs, *constants]`.
    places: list[int]
    # All else that the function read: Python numbers, and tensors that it closed over.
    constants: Tensors
    arguments: Skeleton
    input_shapes: list[tuple[torch.Size, torch.dtype]]
    results: Skeleton
    output_shapes: list[tuple[torch.Size, torch.dtype]]
    fingerprint: str
    has_collective: bool
    # XLA:CPU gives its fast convolutions only to those that are outside any loop.
    is_slow_in_a_loop: bool
    # The computation as it was traced, before any of it was rolled up into loops.
    traced: bytes
    attended: list[Attended]

    def __call__(self, *arguments: Tree, seed: torch.Tensor | None = None) -> Tree:
        return self.results.fill(call(self.computation, self.operands(arguments, seed)))

    def operands(
        self, arguments: Tree, seed: torch.Tensor | None = None, known: int = 0
    ) -> Tensors:
        """The first `known` tensors are sure to have the right shapes."""
        skeleton, inputs = flatten(arguments)
        # XLA checks only a buffer's size in bytes, and would run a transposed batch.
        if skeleton != self.arguments or shapes(inputs[known:]) != self.input_shapes[known:]:
            raise RuntimeError(
                "a traced function was given arguments unlike those it was traced on"
            )
        given = [seed, *inputs, *self.constants]
        return [given[place] for place in self.places]  # type: ignore[misc]

    def result_placeholders(self) -> Tree:
        return self.results.fill([xb.create_placeholder_tensor(*s) for s in self.output_shapes])

    def matches(self, other: "Graph") -> bool:
        """Whether two traces agree. Python numbers are constants, which no fingerprint covers."""
        if self.fingerprint != other.fingerprint:
            return False
        pairs = zip(self.constants, other.constants, strict=True)
        distinct = download([(a, b) for a, b in pairs if not same_buffer(a, b)])
        return all(torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) for a, b in distinct)

    def count_flops(self) -> int:
        computation = xb.computation_from_module_proto("xlatrain", self.traced)
        return count_flops(xb.get_computation_hlo(computation), self.attended)


def call(computation: object, operands: Tensors) -> Tensors:
    # The device of the results is taken from the first operand, so there must be one.
    return XLAC._xla_user_computation("xla::xlatrain", operands, computation)


def trace(function: Callable[..., Tree], *arguments: Tree) -> Graph:
    """Run `function` lazily. Each tensor given must be a buffer of its own, or a placeholder."""
    skeleton, inputs = flatten(arguments)
    forget_collectives()
    seed = XLAC._get_base_seed_as_tensor(str(device()))
    with noting_attention() as attended:
        # On clones, or an in-place operation would turn an input into a constant.
        results, outputs = flatten(function(*map_tensors(torch.clone, arguments)))
    context = XLAC.lowering.LoweringContext("xlatrain")
    # A computation needs a result, and an operand from which to take its device.
    has_operand = outputs and XLAC._get_tensors_xla_device_data_node(outputs, [])[1]
    context.build(outputs if has_operand else [*outputs, seed + 1])
    forget_collectives()

    given = [seed, *inputs]
    place_of = {context.tensor_parameter_id(tensor): i for i, tensor in enumerate(given)}
    constants: Tensors = []
    places = []
    for parameter, tensor in sorted(context.device_parameter_id_tensor_mapping().items()):
        if parameter not in place_of:
            place_of[parameter] = len(given) + len(constants)
            constants.append(tensor)
        places.append(place_of[parameter])

    hlo = context.hlo()
    return Graph(
        computation=xb.computation_from_module_proto("xlatrain", hlo),
        places=places,
        constants=constants,
        arguments=skeleton,
        input_shapes=shapes(inputs),
        results=results,
        output_shapes=shapes(outputs),
        fingerprint=hashlib.sha256(hlo + f"{places}{results.text}".encode()).hexdigest(),
        has_collective=any(opcode in hlo for opcode in _COLLECTIVES),
        is_slow_in_a_loop=b"convolution" in hlo and lowers_for_cpu(),
        traced=hlo,
        attended=attended,
    )


def roll(graph: Graph, is_stack: list[bool]) -> tuple[Graph, float]:
    from xlatrain.backends.xla.rolling import rewriting  # SciPy is slow to import.

    stacks = {place for place, flag in enumerate(is_stack, 1) if flag}
    parameters = tuple(i for i, place in enumerate(graph.places) if place in stacks)
    hlo, share = rewriting.roll(graph.traced, parameters)
    return replace(graph, computation=xb.computation_from_module_proto("xlatrain", hlo)), share


def trace_shapes(function: Callable[..., Tree], *examples: Tree) -> Graph:
    """Trace a function that never reads a value, from its arguments' shapes alone."""
    return trace(function, *map_tensors(placeholder, examples))


def call_in_order(graph: Graph, operands: Tensors) -> Tensors:
    """Call `graph` so that the compiled program's parameters come in its arguments' order.

    XLA gives donated buffers to outputs of their size in order. In any other, one weight would
    be written over another, and XLA would copy both to keep them apart.
    """
    # torch_xla numbers the parameters from a node's last operand to its first.
    order = sorted(range(len(operands)), key=graph.places.__getitem__, reverse=True)
    builder = xb.create_builder("ordered")
    parameters = {
        i: xb.mkparam(builder, n, xb.tensor_shape(operands[i])) for n, i in enumerate(order)
    }
    called = xb.Op.call(graph.computation, [parameters[i] for i in range(len(operands))])
    return call(called.build("ordered"), [operands[i] for i in order])


def barrier(tensors: Tensors) -> Tensors:
    """The same values. XLA starts no work on one before all are ready, and reuses none done."""
    copies = [tensor.detach().clone() for tensor in tensors]
    XLAC._xla_optimization_barrier_(copies)
    return copies


def depends_on(lazy: Tensors, buffers: Tensors) -> bool:
    _, sources = XLAC._get_tensors_xla_device_data_node(lazy, [])
    return bool(set(XLAC._get_tensors_handle(sources)) & set(XLAC._get_tensors_handle(buffers)))


def is_unchanged(traced: Tensors, inputs: Tensors) -> list[bool]:
    """For each pair, whether the traced tensor still is that input."""
    is_pending = XLAC._check_tensor_need_materialization(traced)
    pairs = zip(is_pending, traced, inputs, strict=True)
    return [not pending and same_buffer(now, before) for pending, now, before in pairs]


def forget_collectives() -> None:
    """Drop the token that chains each collective to the last, which may be in another graph."""
    XLAC._set_all_reduce_token(str(device()), None)
