"""Running a traced function over many rows in one program."""

from enum import Enum, auto

import torch

from xlatrain.backends.protocols import Body, Compiler
from xlatrain.trees import Tree, flatten, map_tensors


class LoopStyle(Enum):
    # A loop on the device, whose compile time does not grow with its length.
    WHILE = auto()
    # Every row, written out. It ignores the bounds.
    UNROLLED = auto()
    # Only the first row within the bounds.
    SINGLE = auto()


def scan(
    backend: Compiler,
    body: Body,
    carry: Tree,
    rows: Tree,
    bounds: torch.Tensor | None = None,
    style: LoopStyle = LoopStyle.WHILE,
) -> tuple[Tree, Tree]:
    """`for row in rows[start:stop]: carry, result = body(carry, row)`; results come stacked.

    `bounds` is `[start, stop]` on the device, so one program serves every range; results outside
    it mean nothing. `body` may close over device tensors. It draws no random numbers itself, but
    passes seeds from its row to the graphs that it calls.
    """
    length = len(flatten(rows)[1][0])
    if length == 1 or style is LoopStyle.UNROLLED:
        return _unrolled(body, carry, rows, length)
    if bounds is None:
        bounds = torch.arange(2, dtype=torch.int32, device=backend.device()) * length
    if style is LoopStyle.SINGLE:
        carry, result = body(carry, map_tensors(lambda c: c.index_select(0, bounds[:1])[0], rows))
        return carry, map_tensors(lambda value: value.expand(length, *value.shape), result)
    return backend.while_loop(body, carry, rows, bounds)


def _unrolled(body: Body, carry: Tree, rows: Tree, length: int) -> tuple[Tree, Tree]:
    skeleton, columns = flatten(rows)
    results = []
    for index in range(length):
        carry, result = body(carry, skeleton.fill([column[index] for column in columns]))
        result_skeleton, tensors = flatten(result)
        results.append(tensors)
    return carry, result_skeleton.fill([torch.stack(t) for t in zip(*results, strict=True)])
