"""Putting loops in the place of the instructions that they stand for."""

import threading
from collections.abc import Iterator
from functools import lru_cache

import networkx as nx

from xlatrain.backends.xla.rolling import hlo
from xlatrain.backends.xla.rolling.bodies import Batched, While, as_row, joined, row_at, rows_of
from xlatrain.backends.xla.rolling.hlo import Node
from xlatrain.backends.xla.rolling.loops import Column, Loop, find_loops, operands_of
from xlatrain.backends.xla.rolling.matching import Rows, find_roles

# Values up to this size are always kept. Working a seed out again would go back to the first layer.
_SMALL_BYTES = 64
# CPU cores are threads with the same graph. The first does the work.
_ROLLING = threading.Lock()


def roll(module: bytes, stacks: tuple[int, ...]) -> tuple[bytes, float]:
    """The same function, with loops; and the share of its instructions that those have taken over.

    `stacks` are the parameters that hold a row for each layer.
    """
    with _ROLLING:
        return _roll(module, stacks)


@lru_cache(maxsize=1)
def _roll(module: bytes, stacks: tuple[int, ...]) -> tuple[bytes, float]:
    entry = hlo.read(module)
    nodes = hlo.in_order([entry.root])
    inputs = _rows_read(nodes, [entry.parameters[number] for number in stacks])
    lengths = {stack.shape.sizes[0] for stack in inputs}
    stacked = ((node, _rows_stacked(node)) for node in entry.root.operands)
    results = {node: rows for node, rows in stacked if len(rows) in lengths}
    counted = [(stack.shape.sizes[0], rows) for stack, rows in inputs.items()]
    loops = find_loops(nodes, find_roles(nodes, counted, results.values()))

    rewriter = _Rewriter(loops, inputs)
    entry.root.operands = [
        rewriter.stack(results[node]) if node in results else node for node in entry.root.operands
    ]
    rewriter.finish(entry.root)
    return hlo.write(entry), sum(len(loop.columns) * loop.rounds for loop in loops) / len(nodes)


def _rows_read(nodes: list[Node], stacks: list[Node]) -> dict[Node, Rows]:
    """For each stack, the nodes that are `stack[row]`."""
    found: dict[Node, Rows] = {stack: {} for stack in stacks}
    for node in nodes:
        if node.opcode == "reshape" and (cut := node.operands[0]).opcode == "slice":
            stack, sizes = cut.operands[0], node.shape.sizes
            if stack in found and stack.shape.sizes[1:] == sizes and cut.shape.sizes == (1, *sizes):
                found[stack][cut.fields().slice_dimensions[0].start] = node
    return found


def _rows_stacked(node: Node) -> Column:
    """The rows of a node that is `stack(rows)`; of any other, none."""
    if node.opcode != "concatenate" or node.fields().dimensions != [0]:
        return ()
    rows = tuple(part.operands[0] for part in node.operands if part.opcode == "reshape")
    is_stack = len(rows) == len(node.operands)
    return rows if is_stack and all(r.shape.stacked(len(rows)) == node.shape for r in rows) else ()


class _Rewriter:
    """Builds each loop's body, and gives what lies outside it the values that it computed."""

    def __init__(self, loops: list[Loop], inputs: dict[Node, Rows]) -> None:
        self._homes = {n: (loop, c) for loop in loops for c in loop.columns for n in c}
        self._carried = {n for loop in loops for column in loop.carries.values() for n in column}
        # For each value that is a row of some array: the array, and the row.
        self._stored = {n: (stack, row) for stack in inputs for row, n in inputs[stack].items()}
        self._input_rows = set(self._stored)
        self._arrays: dict[Column, Node] = {}
        self._outside: dict[Node, Node] = {}
        self._bodies: dict[Loop, While | Batched] = {}
        self._values: dict[Loop, dict[Column, Node]] = {}
        for loop in loops:
            self._build(loop)

    def stack(self, column: Column) -> Node:
        """An array with these rows. It is no copy, if they already are an array's."""
        return joined([rows_of(*segment) for segment in self._segments(column)])

    def finish(self, root: Node) -> None:
        def redirect(node: Node) -> None:
            node.operands = list(map(self._from_outside, node.operands))

        hlo.in_order([root], redirect)
        for body in self._bodies.values():
            if isinstance(body, While):
                body.finish()

    def _build(self, loop: Loop) -> None:
        if loop in self._bodies:
            return
        computed = sorted([*loop.columns, *self._to_recompute(loop)], key=lambda c: c[0].order)
        is_batched = not loop.carries and all(map(Batched.can_compute, computed))
        body = self._bodies[loop] = Batched(loop) if is_batched else While(loop)
        values = self._values[loop] = {}
        if isinstance(body, While):
            values |= {carry: body.carry(loop.start_of(carry)) for carry in loop.carries}
        for column in computed:
            operands = operands_of(column)
            for operand in operands:
                if operand not in values:
                    values[operand] = self._read(body, operand)
            values[column] = body.compute(column[0], [values[operand] for operand in operands])
        if isinstance(body, While):
            for carry, column in loop.carries.items():
                self._outside[loop.end_of(column)] = body.pass_on(values[carry], values[column])

    def _read(self, body: While | Batched, column: Column) -> Node:
        distinct = tuple(dict.fromkeys(column))
        if len(distinct) == 1:
            return body.shared(column[0])
        if distinct != column:  # Such as the two masks of a model with sliding windows.
            return body.one_of(self.stack(distinct), list(map(distinct.index, column)))
        (array, first, _), *more = self._segments(column)
        return body.row_of(self.stack(column), 0) if more else body.row_of(array, first)

    def _to_recompute(self, loop: Loop) -> list[Column]:
        """Cheap work from before the loop that it does again, so that the least is kept for it."""
        inside = {*loop.columns, *loop.carries}
        wanted = [o for column in loop.columns for o in operands_of(column) if o not in inside]
        # Column i is an edge from 2i to 2i + 1. Cutting it is keeping it.
        flow, source, sink = nx.DiGraph(), -1, -2
        flow.add_nodes_from([source, sink])
        number: dict[Column, int] = {}
        pending = [(column, sink) for column in wanted]
        while pending:
            column, user = pending.pop()
            if len(set(column)) == 1 or self._input_rows.issuperset(column):
                continue
            if column not in number:
                start = number[column] = 2 * len(number)
                flow.add_edge(start, start + 1, capacity=column[0].shape.bytes + 1)
                if self._can_recompute(column):
                    pending += [(operand, start) for operand in operands_of(column)]
                else:
                    flow.add_edge(source, start)
            flow.add_edge(number[column] + 1, user)
        # Reversed, so that of equal cuts it finds the earliest, and keeps no transposed copies.
        _, (after_the_cut, _) = nx.minimum_cut(flow.reverse(), sink, source)
        chosen: dict[Column, None] = {}
        while wanted:
            if number.get(column := wanted.pop()) in after_the_cut and column not in chosen:
                chosen[column] = None
                wanted += operands_of(column)
        return list(chosen)

    def _can_recompute(self, column: Column) -> bool:
        is_alike = len(set(column)) == len(column) and len({node.kind for node in column}) == 1
        return is_alike and all(map(self._is_cheap, column))

    def _is_cheap(self, node: Node) -> bool:
        is_large = node.shape.bytes > _SMALL_BYTES
        is_kept = node in self._carried or node in self._input_rows
        return node.opcode in hlo.CHEAP and is_large and not is_kept

    def _segments(self, column: Column) -> Iterator[tuple[Node, int, int]]:
        """Where the column's values are kept: an array, a first row and a count, for each part."""
        while column:
            segment = self._kept_by_a_loop(column) or self._kept_as_input(column)
            yield segment or (as_row(column[0]), 0, 1)
            column = column[segment[2] if segment else 1 :]

    def _kept_by_a_loop(self, column: Column) -> tuple[Node, int, int] | None:
        if len(column) < 2 or column[1] not in self._homes:
            return None
        loop, own = self._homes[column[1]]
        best, first, count = own, 0, 0
        for kept in own, *(carry for carry, source in loop.carries.items() if source == own):
            if column[0] in kept:
                start = kept.index(column[0])
                if (length := _common_length(kept[start:], column)) > count:
                    best, first, count = kept, start, length
        return (self._keep(loop, best), first, count) if count > 1 else None

    def _kept_as_input(self, column: Column) -> tuple[Node, int, int] | None:
        if column[0] not in self._input_rows:
            return None
        stack, first = self._stored[column[0]]
        rows = tuple((stack, first + i) for i in range(len(column)))
        return stack, first, _common_length(rows, tuple(map(self._stored.get, column)))

    def _keep(self, loop: Loop, column: Column) -> Node:
        if column not in self._arrays:
            self._build(loop)
            array = self._arrays[column] = self._bodies[loop].stacked(self._values[loop][column])
            self._stored |= {n: (array, row) for row, n in enumerate(column) if n in self._homes}
        return self._arrays[column]

    def _from_outside(self, node: Node) -> Node:
        """What stands for `node` outside the loops."""
        if node not in self._homes:
            return node
        if node not in self._outside:
            loop, column = self._homes[node]
            body, is_last = self._bodies[loop], node is loop.end_of(column)
            if node in self._stored:
                value = row_at(*self._stored[node])
            elif is_last and isinstance(body, While) and not self._is_at_hand(node):
                value = body.last(self._values[loop][column])
            elif self._is_cheap(node):
                value = node.on(node.operands)
            else:
                value = row_at(self._keep(loop, column), column.index(node))
            self._outside[node] = value
        return self._outside[node]

    def _is_at_hand(self, node: Node) -> bool:
        """Whether cheap work gives `node` from what the loops already let out."""
        pending, seen = [node], set()
        while pending:
            node = pending.pop()
            is_out = node not in self._homes or node in self._stored or node in self._outside
            if not (is_out or node in seen):
                if not self._is_cheap(node):
                    return False
                seen.add(node)
                pending += node.operands
        return True


def _common_length(first: tuple[object, ...], second: tuple[object, ...]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
