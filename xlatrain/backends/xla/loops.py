"""Loops that run on the device, and whose compile time does not grow with their length."""

from collections.abc import Callable

import torch
import torch_xla.core.xla_builder as xb

from xlatrain.backends.protocols import Body
from xlatrain.backends.xla.graph import Graph, call, trace_shapes
from xlatrain.backends.xla.transfer import placeholder
from xlatrain.trees import Tree, flatten, map_tensors


def while_loop(body: Body, carry: Tree, rows: Tree, bounds: torch.Tensor) -> tuple[Tree, Tree]:
    """Trace `body` once, as the body of an XLA While over `rows[bounds[0]:bounds[1]]`."""
    row = map_tensors(lambda column: placeholder(column, column.shape[1:]), rows)
    graph = trace_shapes(body, carry, row)
    carried, columns = flatten(carry)[1], flatten(rows)[1]
    operands = [bounds, *carried, *columns, *graph.constants]
    builder = xb.create_builder("scan")
    parameters = [xb.mkparam(builder, i, xb.tensor_shape(t)) for i, t in enumerate(operands)]
    outputs = _while(graph, parameters, len(carried), len(columns[0]))
    return graph.results.fill(call(xb.Op.tuple(outputs).build("scan"), operands))


def repeat_while(body: Callable[[Tree, Tree], Tree], carry: Tree, fixed: Tree) -> Tree:
    """Trace `body` once, as the body of an XLA While whose condition is the first of `carry`."""
    graph, carried = trace_shapes(body, carry, fixed), len(flatten(carry)[1])
    operands = [*flatten((carry, fixed))[1], *graph.constants]

    def once(*state: xb.Op) -> list[xb.Op]:
        called = xb.Op.call(graph.computation, [state[place - 1] for place in graph.places])
        return [*(called.get_tuple_element(i) for i in range(carried)), *state[carried:]]

    builder = xb.create_builder("repeat")
    parameters = [xb.mkparam(builder, i, xb.tensor_shape(t)) for i, t in enumerate(operands)]
    loop = xb.Op.mkwhile(parameters, lambda goes_on, *_: goes_on, once)
    outputs = xb.Op.tuple([loop.get_tuple_element(i) for i in range(carried)])
    return graph.results.fill(call(outputs.build("repeat"), operands))


def _while(graph: Graph, parameters: list[xb.Op], carried: int, length: int) -> list[xb.Op]:
    """The loop's state is (index, stop, *carry, *results, *columns, *constants)."""
    bounds, *operands = parameters
    start, stop = (bounds.slice([i], [i + 1]).reshape([]) for i in range(2))
    empty_results = [
        xb.Op.zero(bounds.builder(), xb.Op.from_torch_type(dtype)).broadcast([length, *shape])
        for shape, dtype in graph.output_shapes[carried:]
    ]
    changing = len(graph.output_shapes)
    column_count = len(graph.input_shapes) - carried

    def condition(index: xb.Op, stop: xb.Op, *_: xb.Op) -> xb.Op:
        return index < stop

    def body(index: xb.Op, stop: xb.Op, *state: xb.Op) -> list[xb.Op]:
        carry, results, fixed = state[:carried], state[carried:changing], state[changing:]
        row = [_read_row(column, index) for column in fixed[:column_count]]
        given = [None, *carry, *row, *fixed[column_count:]]
        called = xb.Op.call(graph.computation, [given[place] for place in graph.places])
        outputs = [called.get_tuple_element(i) for i in range(changing)]
        written = [_write_row(r, o, index) for r, o in zip(results, outputs[carried:], strict=True)]
        return [index + index.scalar_like(1), stop, *outputs[:carried], *written, *fixed]

    state = [start, stop, *operands[:carried], *empty_results, *operands[carried:]]
    loop = xb.Op.mkwhile(state, condition, body)
    return [loop.get_tuple_element(2 + i) for i in range(changing)]


def _corner(index: xb.Op, rank: int) -> list[xb.Op]:
    return [index, *(index.scalar_like(0) for _ in range(rank - 1))]


def _read_row(column: xb.Op, index: xb.Op) -> xb.Op:
    _, *row_shape = column.shape().sizes
    corner = _corner(index, column.shape().rank)
    return column.dynamic_slice(corner, [1, *row_shape]).reshape(row_shape)


def _write_row(column: xb.Op, row: xb.Op, index: xb.Op) -> xb.Op:
    return column.dynamic_update_slice(row.broadcast([1]), _corner(index, column.shape().rank))
