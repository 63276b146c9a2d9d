"""What a loss's autograd graph shows that its values on a few examples may hide.

`kl.mean().clamp(min=1)` adds up over batches for as long as every batch is on one side of 1, and an
RMSE does while all errors are alike, as when the targets are near 2000 and the outputs near 0. A
triplet loss is 0 for examples that are all of other classes. Comparing the graphs of two batches of
different sizes tells which tensors have rows, and so finds these whatever the values are.
"""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F

_LINEAR = re.compile(
    r"(Add|Sub|Rsub|Neg|Sum|Mean|Stack|Cat|Unbind|Split\w*|Select|Slice|Index|IndexSelect|Clone"
    r"|Alias|ToCopy|(Unsafe)?View|Reshape\w*|Squeeze|Unsqueeze|Expand|Permute|T|Transpose|NanToNum)"
    r"Backward\d|torch::autograd::Copy\w+"
)
# Linear in one factor at a time.
_PRODUCT = re.compile(r"(Mul|Dot|Mv|Mm|Bmm)Backward\d")
_MOST_PAIRS, _MOST_FACTORS = 2**28, 2**12


class Node(NamedTuple):
    """An operation that has a gradient."""

    name: str
    # How many values it gives.
    size: int
    # The places of its inputs among the nodes before it, or None for one that has no gradient.
    inputs: list[int | None]
    # Whether it picks values by a mask, so that their count depends on the data.
    selects: bool
    # If it scales a few values by as many that have no gradient: the direction of those.
    factor: torch.Tensor | None


def nodes_of(loss: torch.Tensor) -> list[Node]:
    """Each after its inputs. Call it before the backward pass, which frees what they saved."""
    places: dict[Any, int] = {}
    nodes: list[Node] = []
    stack: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    while stack:
        inputs = [function for function, _ in stack[-1].next_functions]
        if waiting := [f for f in inputs if f is not None and f not in places]:
            stack += waiting
        elif (function := stack.pop()) not in places:
            places[function] = len(nodes)
            size = sum(math.prod(output.shape) for output in function._input_metadata)
            earlier = [places.get(f) for f in inputs]
            factor = _factor(function, earlier) if size <= _MOST_FACTORS else None
            nodes.append(Node(function.name(), size, earlier, _selects(function), factor))
    return nodes


def _selects(function: Any) -> bool:
    if function.name().startswith("IndexBackward"):
        return any(i is not None and i.dtype == torch.bool for i in function._saved_indices)
    return bool(function.name().startswith("MaskedSelect"))


def _factor(function: Any, inputs: list[int | None]) -> torch.Tensor | None:
    if function.name() not in ("MulBackward0", "DivBackward0") or None not in inputs:
        return None
    factor = function._saved_self if inputs[0] is None else function._saved_other
    return F.normalize(factor.flatten().double(), dim=0) if factor.numel() > 1 else None


def _are_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, atol=1e-6)


def _is_linear(small: Node, node: Node, varying: list[bool]) -> bool:
    """Whether a node is linear in all that varies with the batch. `small` is it on fewer rows."""
    name, first, second = node.name, small.factor, node.factor
    # The factor is a statistic too, such as each expert's share of the tokens.
    if first is not None and second is not None and not _are_same(first, second):
        return False
    if name.startswith("DivBackward"):
        return not any(varying[1:])
    return bool(_LINEAR.fullmatch(name) or (_PRODUCT.fullmatch(name) and sum(varying) == 1))


@dataclass
class Structure:
    """How a loss is made from its examples."""

    # A function that is not linear is applied to a statistic of the batch.
    is_nonlinear: bool = False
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
        of_batch: set[int] = set()
        statistics: set[int] = set()
        for place, (small, node) in enumerate(zip(few, many, strict=True)):
            varying = [i in of_batch for i in node.inputs]
            if node.size != small.size:
                of_batch.add(place)
            elif any(varying):
                of_batch.add(place)
                statistics.add(place)
            if statistics.intersection(node.inputs) and not _is_linear(small, node, varying):
                self.is_nonlinear = True
            power = math.log(node.size / small.size, growth) if node.size and small.size else 0
            self.selects_evenly |= node.selects and math.isclose(power, 1)
            if power > 1.99:
                most = int(rows * (_MOST_PAIRS / node.size) ** (1 / round(power)))
                self.most_compared = min(most, self.most_compared or most)
