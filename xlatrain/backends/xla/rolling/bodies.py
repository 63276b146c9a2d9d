"""The two forms of a loop: an XLA While, or each operation done for all rows at once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from xlatrain.backends.xla.rolling import hlo
from xlatrain.backends.xla.rolling.hlo import Computation, Node, Shape, integers, make, tuple_of
from xlatrain.backends.xla.rolling.loops import Column, Loop, operands_of

_INDEX = Shape(hlo.S32)
_RESHAPING = ("reshape", "convert", "transpose")


class While:
    """Builds a While. Its state is a counter, then whatever is asked for until `finish`."""

    def __init__(self, loop: Loop) -> None:
        self._rounds = loop.rounds
        self._state = make("parameter", Shape(hlo.TUPLE))
        # Its operands are the state's first values, until `finish` makes them a tuple.
        self.node = make("while", Shape(hlo.TUPLE))
        self._next: list[Node] = []
        self._counter = self._slot(integers(0))
        self._next[0] = make("add", _INDEX, self._counter, integers(1))
        backwards = make("subtract", _INDEX, integers(loop.rounds - 1), self._counter)
        self._row = backwards if loop.is_reversed else self._counter
        self.shared = cache(self._shared)

    def _shared(self, value: Node) -> Node:
        """In the body: a value from outside. A broadcast is done there, to save memory."""
        return (
            value.on(map(self.shared, value.operands))
            if _is_broadcast(value)
            else self._slot(value)
        )

    def row_of(self, array: Node, first: int) -> Node:
        """In the body: this round's row, where round 0 has row `first`."""
        row = make("add", _INDEX, self._row, integers(first)) if first else self._row
        return _read_row(self.shared(array), row)

    def one_of(self, array: Node, rows: Sequence[int]) -> Node:
        """In the body: the row that `rows` names for this round."""
        return _read_row(self.shared(array), _read_row(integers(rows), self._row))

    def compute(self, like: Node, operands: list[Node]) -> Node:
        return like.on(operands)

    def carry(self, start: Node) -> Node:
        return self._slot(start)

    def pass_on(self, carry: Node, value: Node) -> Node:
        """Make `value` the next round's `carry`. Gives its last value, outside the loop."""
        place = carry.fields().tuple_index
        self._next[place] = value
        return make("get-tuple-element", carry.shape, self.node, tuple_index=place)

    def last(self, value: Node) -> Node:
        return self.pass_on(self._slot(_zeros(value.shape)), value)

    def stacked(self, value: Node) -> Node:
        array = self._slot(_zeros(value.shape.stacked(self._rounds)))
        row, corner = as_row(value), _corner(array, self._row)
        return self.pass_on(array, make("dynamic-update-slice", array.shape, array, row, *corner))

    def finish(self) -> None:
        start = tuple_of(self.node.operands)
        self._state.shape = self.node.shape = start.shape
        limit, truth = integers(self._rounds), Shape(hlo.PRED)
        goes_on = make("compare", truth, self._counter, limit, comparison_direction="LT")
        self.node.operands = [start]
        self.node.called = (
            Computation("layer", [self._state], tuple_of(self._next)),
            Computation("more_layers", [self._state], goes_on),
        )

    def _slot(self, start: Node) -> Node:
        held = make("get-tuple-element", start.shape, self._state, tuple_index=len(self._next))
        self.node.operands = [*self.node.operands, start]
        self._next.append(held)
        return held


class Batched:
    """Does what a `While` does with a leading axis on every value, for rounds that are independent.

    An optimizer's update then writes over the old weights, where a While would fill a new stack.
    """

    def __init__(self, loop: Loop) -> None:
        self._rounds = loop.rounds
        self.shared = cache(self._shared)

    @staticmethod
    def can_compute(column: Column) -> bool:
        node = column[0]
        if node.opcode == "reduce":
            return len(node.operands) == 2 and len(set(operands_of(column)[1])) == 1
        if node.opcode in hlo.ELEMENTWISE:
            return all(operand.shape.sizes == node.shape.sizes for operand in node.operands)
        is_pin = node.fields().custom_call_target == "Sharding"
        return is_pin or node.opcode in ("broadcast", "dot", "reshape", "transpose")

    def _shared(self, value: Node) -> Node:
        axes = range(1, 1 + len(value.shape.sizes))
        return make("broadcast", value.shape.stacked(self._rounds), value, dimensions=axes)

    def row_of(self, array: Node, first: int) -> Node:
        return rows_of(array, first, self._rounds)

    def one_of(self, array: Node, rows: Sequence[int]) -> Node:
        return joined([rows_of(array, row, 1) for row in rows])

    def compute(self, like: Node, operands: list[Node]) -> Node:
        fields = like.fields()
        if like.opcode == "reduce":
            _shift(fields.dimensions)
            operands = [operands[0], like.operands[1]]
        elif like.opcode == "dot":
            axes = fields.dot_dimension_numbers
            _shift(axes.lhs_contracting)
            _shift(axes.rhs_contracting)
            _shift(axes.lhs_batch, 0)
            _shift(axes.rhs_batch, 0)
        elif like.opcode in ("broadcast", "transpose"):
            _shift(fields.dimensions, 0)
        if fields.sharding.tile_assignment_dimensions:
            fields.sharding.tile_assignment_dimensions.insert(0, 1)
        shape, attributes = like.shape.stacked(self._rounds), fields.SerializeToString()
        return replace(like, shape=shape, exact_shape=b"", operands=operands, attributes=attributes)

    def stacked(self, value: Node) -> Node:
        return value


def rows_of(array: Node, first: int, count: int) -> Node:
    length, *sizes = array.shape.sizes
    if count == length:
        return array
    bounds = [(first, first + count), *((0, size) for size in sizes)]
    cuts = [{"start": start, "limit": limit, "stride": 1} for start, limit in bounds]
    return make("slice", _row_shape(array).stacked(count), array, slice_dimensions=cuts)


def row_at(array: Node, row: int) -> Node:
    return make("reshape", _row_shape(array), rows_of(array, row, 1))


def as_row(value: Node) -> Node:
    return make("reshape", value.shape.stacked(1), value)


def joined(arrays: list[Node]) -> Node:
    shape = _row_shape(arrays[0]).stacked(sum(array.shape.sizes[0] for array in arrays))
    return make("concatenate", shape, *arrays, dimensions=[0]) if arrays[1:] else arrays[0]


def _row_shape(array: Node) -> Shape:
    return Shape(array.shape.dtype, array.shape.sizes[1:])


def _corner(array: Node, row: Node) -> list[Node]:
    return [row, *[integers(0)] * (len(array.shape.sizes) - 1)]


def _read_row(array: Node, row: Node) -> Node:
    shape = _row_shape(array).stacked(1)
    cut = make("dynamic-slice", shape, array, *_corner(array, row), dynamic_slice_sizes=shape.sizes)
    return make("reshape", _row_shape(array), cut)


def _zeros(shape: Shape) -> Node:
    return make("broadcast", shape, make("convert", Shape(shape.dtype), integers(0)))


def _is_broadcast(node: Node) -> bool:
    if node.opcode in _RESHAPING:
        return _is_broadcast(node.operands[0])
    return node.opcode in ("broadcast", "constant", "iota")


def _shift(axes: list[int], *first: int) -> None:
    axes[:] = [*first, *(axis + 1 for axis in axes)]
