"""Loops that run on the device, and whose compile time does not grow with their length."""

from collections.abc import Callable

import torch
import torch_xla.core.xla_builder as xb

from xlatrain.backends.xla.graph import Graph, call, trace_shapes
from xlatrain.backends.xla.runtime import lowers_for_cpu
from xlatrain.backends.xla.transfer import device, placeholder
from xlatrain.trees import Tree, flatten, map_tensors

Body = Callable[[Tree, Tree], tuple[Tree, Tree]]


def is_slow_in_a_loop(graph: Graph) -> bool:
    """XLA:CPU gives its fast convolutions only to those that are outside any loop."""
    return graph.has_convolution and lowers_for_cpu()


def scan(
    body: Body,
    carry: Tree,
    rows: Tree,
    window: torch.Tensor | None = None,
    unroll: bool = False,
    one_row: bool = False,
) -> tuple[Tree, Tree]:
    """`for row in rows[start:stop]: carry, result = body(carry, row)`; results come stacked.

    `window` is `[start, stop]` on the device, so one program serves every range; results
    outside it mean nothing. `body` may close over device tensors. It draws no random numbers
    itself, but passes seeds from its row to the graphs that it calls.

    With `unroll` every row runs, and with `one_row` only the window's first, both with no loop.
    """
    length = len(flatten(rows)[1][0])
    if length == 1 or unroll:
        return _unrolled(body, carry, rows, length)
    if window is None:
        window = torch.arange(2, dtype=torch.int32, device=device()) * length
    if one_row:
        carry, result = body(carry, map_tensors(lambda c: c.index_select(0, window[:1])[0], rows))
        return carry, map_tensors(lambda value: value.expand(length, *value.shape), result)

    row = map_tensors(lambda column: placeholder(column, column.shape[1:]), rows)
    graph = trace_shapes(body, carry, row)
    carried, columns = flatten(carry)[1], flatten(rows)[1]
    operands = [window, *carried, *columns, *graph.constants]
    builder = xb.create_builder("scan")
    parameters = [xb.mkparam(builder, i, xb.tensor_shape(t)) for i, t in enumerate(operands)]
    outputs = _while(graph, parameters, len(carried), length)
    return graph.results.fill(call(xb.Op.tuple(outputs).build("scan"), operands))


def _unrolled(body: Body, carry: Tree, rows: Tree, length: int) -> tuple[Tree, Tree]:
    skeleton, columns = flatten(rows)
    results = []
    for index in range(length):
        carry, result = body(carry, skeleton.fill([column[index] for column in columns]))
        result_skeleton, tensors = flatten(result)
        results.append(tensors)
    return carry, result_skeleton.fill([torch.stack(t) for t in zip(*results, strict=True)])


def _while(graph: Graph, parameters: list[xb.Op], carried: int, length: int) -> list[xb.Op]:
    """The loop's state is (index, stop, *carry, *results, *columns, *constants)."""
    window, *operands = parameters
    start, stop = (window.slice([i], [i + 1]).reshape([]) for i in range(2))
    empty_results = [
        xb.Op.zero(window.builder(), xb.Op.from_torch_type(dtype)).broadcast([length, *shape])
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
