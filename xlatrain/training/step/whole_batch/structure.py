"""What a loss's autograd graph shows that its values on a few examples may hide.

`kl.mean().clamp(min=1)` adds up over batches for as long as every batch is on one side of 1. A
triplet loss is 0 for examples that are all of other classes. Comparing the graphs of two batches of
different sizes tells which tensors have rows, and so finds these whatever the values are.
"""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

# Functions that are linear in pieces.
_KINKED = re.compile(
    r"(Abs|Clamp|Fm(ax|in)|Hard|Huber|LeakyRelu|MaskedFill|A?[Mm](ax|in)|Relu|SmoothL1|Softplus|Sort"
    r"|Threshold|Topk|Where)"
)
_MOST_PAIRS = 2**28


class Node(NamedTuple):
    """An operation that has a gradient."""

    name: str
    # How many values it gives.
    size: int
    # The places of its inputs, among the nodes before it.
    inputs: list[int]
    # Whether it picks values by a mask, so that their count depends on the data.
    selects: bool


def nodes_of(loss: torch.Tensor) -> list[Node]:
    """Each after its inputs. Call it before the backward pass, which frees what they saved."""
    places: dict[Any, int] = {}
    nodes: list[Node] = []
    stack: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    while stack:
        inputs = [function for function, _ in stack[-1].next_functions if function is not None]
        if waiting := [function for function in inputs if function not in places]:
            stack += waiting
        elif (function := stack.pop()) not in places:
            places[function] = len(nodes)
            size = sum(math.prod(output.shape) for output in function._input_metadata)
            nodes.append(
                Node(function.name(), size, [places[f] for f in inputs], _selects(function))
            )
    return nodes


def _selects(function: Any) -> bool:
    if function.name().startswith("IndexBackward"):
        return any(i is not None and i.dtype == torch.bool for i in function._saved_indices)
    return bool(function.name().startswith("MaskedSelect"))


@dataclass
class Structure:
    """How a loss is made from its examples."""

    # A function that is linear in pieces is applied to a statistic of the batch.
    has_kink: bool = False
    # It picks values by a mask that happened to pick as many of each example.
    selects_evenly: bool = False
    # If it compares examples with each other: of how many the host can hold all the pairs.
    most_compared: int | None = None

    @classmethod
    def of(cls, few: list[list[Node]], many: list[list[Node]], least: int, rows: int) -> Self:
        """From the graphs of a batch of `least` rows, and those of a batch of `rows`."""
        found = cls()
        for small, large in zip(few, many, strict=False):
            # They differ if it loops over the examples.
            if [node.name for node in small] == [node.name for node in large]:
                found._read(small, large, rows / least, rows)
        return found

    def _read(self, few: list[Node], many: list[Node], growth: float, rows: int) -> None:
        is_of_batch: list[bool] = []
        is_statistic: list[bool] = []
        for small, node in zip(few, many, strict=True):
            has_rows = node.size != small.size
            is_of_batch.append(has_rows or any(is_of_batch[i] for i in node.inputs))
            is_statistic.append(is_of_batch[-1] and not has_rows)
            if _KINKED.match(node.name) and any(is_statistic[i] for i in node.inputs):
                self.has_kink = True
            power = math.log(node.size / small.size, growth) if node.size and small.size else 0
            self.selects_evenly |= node.selects and math.isclose(power, 1)
            if power > 1.99:
                most = int(rows * (_MOST_PAIRS / node.size) ** (1 / round(power)))
                self.most_compared = min(most, self.most_compared or most)
