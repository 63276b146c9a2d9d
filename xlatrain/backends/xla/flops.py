"""How much arithmetic a traced graph needs."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from statistics import mean

from xlatrain.tpu.kernels import is_kernel, read_splash
from xlatrain.tpu.listing import (
    ENTRY,
    Body,
    Instruction,
    arrays_in,
    parse_listing,
    trip_count,
)

_LABELS = re.compile(r", metadata=\{.*?\}")


@dataclass(frozen=True)
class Attended:
    """A call of attention that was traced as plain products. The HLO does not show its mask."""

    # Of all examples: the queries', and the values', by which grouped heads are multiplied.
    heads: tuple[int, int]
    # Those of its products, forward and backward: one figure for the keys, one for the values.
    flops: tuple[int, ...]
    is_causal: bool


_attended: ContextVar[list[Attended] | None] = ContextVar("attended", default=None)


@contextmanager
def noting_attention() -> Iterator[list[Attended]]:
    """Gives the calls that `note_attention` is told of meanwhile."""
    calls: list[Attended] = []
    token = _attended.set(calls)
    try:
        yield calls
    finally:
        _attended.reset(token)


def note_attention(query: Sequence[int], value: Sequence[int], is_causal: bool) -> None:
    """Tell the current trace's count of FLOPs of a call, by its query's and value's shapes."""
    if (calls := _attended.get()) is not None and min(len(query), len(value)) >= 2:
        scores = math.prod(query[:-1]) * value[-2]
        flops = 2 * scores * query[-1], 2 * scores * value[-1]
        heads = math.prod(query[:-2]), math.prod(value[:-2])
        calls.append(Attended(heads, flops, is_causal))


def count_flops(hlo: str, attended: Sequence[Attended] = ()) -> int:
    """Count the FLOPs of matrix products and convolutions, which are all that MFU counts.

    Work that is repeated, as under `remat`, counts once, and causal attention as half.
    """
    return _Counter(hlo, attended).computation(ENTRY)


@dataclass(frozen=True, eq=False)
class _Value:
    """What an instruction gives. Those that do the same to the same values share one."""

    operation: str
    operands: tuple["_Value", ...] = ()
    flops: int = 0
    # Around a kernel, shapes are those of one shard, and so many cores have one each.
    shards: int = 1


class _Counter:
    """Follows values through calls, tuples and barriers, which hide that two are the same."""

    def __init__(self, hlo: str, attended: Sequence[Attended]) -> None:
        self._listing, self._attended = parse_listing(hlo), attended
        self._values: dict[object, _Value] = {}
        self.computation = cache(self._computation)

    def _computation(self, name: str) -> int:
        # From the result backwards, as the graph also holds gradients that nothing asked for.
        needed = {root := self._result(name, ())}
        waiting = [root]
        while waiting:
            found = set(waiting.pop().operands) - needed
            needed |= found
            waiting += found
        return sum(value.flops for value in needed)

    def _result(self, name: str, arguments: tuple[_Value, ...]) -> _Value:
        body, values = self._listing[name], dict[str, _Value]()
        for instruction in body.values():
            if instruction.operation == "parameter":
                value = arguments[int(instruction.arguments)] if arguments else _Value("parameter")
            else:
                operands = tuple(values[operand] for operand in instruction.operands)
                value = self._value(instruction, operands, body)
            values[instruction.name] = value
        return value

    def _value(self, instruction: Instruction, operands: tuple[_Value, ...], body: Body) -> _Value:
        operation = instruction.operation
        if operation == "opt-barrier":
            return operands[0]
        if operation == "call":
            return self._result(instruction.called("to_apply"), operands)
        if operation == "get-tuple-element" and operands[0].operation == "tuple":
            return operands[0].operands[int(instruction.attribute(r"index=(\d+)") or 0)]
        # Each reduction has its own copy of the computation that it applies.
        attributes = re.sub(r"(%[\w-]+)[.\d]*", r"\1", _LABELS.sub("", instruction.attributes))
        literal = "" if operands else instruction.arguments
        key = operation, instruction.result, literal, attributes, operands
        if key not in self._values:
            shards = _shards(instruction, operands, body)
            flops = shards * self._flops(instruction, body)
            self._values[key] = _Value(operation, operands, flops, shards)
        return self._values[key]

    def _flops(self, instruction: Instruction, body: Body) -> int:
        operation = instruction.operation
        if operation == "while":
            rounds = trip_count(self._listing, body, instruction)
            return self.computation(instruction.called("body")) * (1 if rounds is None else rounds)
        if operation == "conditional":
            return max(map(self.computation, instruction.branches))
        if is_kernel(instruction):
            return splash.needed_flops if (splash := read_splash(instruction)) else 0
        if operation not in _TERMS:
            return 0
        result, right = (
            arrays_in(i.result)[0].shape for i in (instruction, body[instruction.operands[1]])
        )
        flops = round(2 * math.prod(result) * _TERMS[operation](right, instruction.attributes))
        batch = [right[i] for i in _numbers(_attribute("rhs_batch_dims", instruction.attributes))]
        return round(flops * self._unmasked_share(math.prod(batch), flops)) if batch else flops

    def _unmasked_share(self, heads: int, flops: int) -> float:
        """Attention's products are known by their size. Calls of one size share their mean."""
        calls = (call for call in self._attended if heads in call.heads and flops in call.flops)
        return mean([0.5 if call.is_causal else 1.0 for call in calls] or [1.0])


def _shards(instruction: Instruction, operands: tuple[_Value, ...], body: Body) -> int:
    if '"SPMDFullToShardShape"' in instruction.attributes:
        return body[instruction.operands[0]].result_bytes // max(instruction.result_bytes, 1)
    if '"SPMDShardToFullShape"' in instruction.attributes:
        return 1
    return max((operand.shards for operand in operands), default=1)


def _terms_of_dot(right: tuple[int, ...], text: str) -> float:
    return math.prod(right[axis] for axis in _numbers(_attribute("rhs_contracting_dims", text)))


def _terms_of_convolution(kernel: tuple[int, ...], text: str) -> float:
    kernel_axes = _attribute("dim_labels", text).split("_")[1]
    # A strided convolution's gradient spreads its input out, and the gaps are no work.
    spread = math.prod(_numbers(_attribute("lhs_dilate", text)))
    return math.prod(kernel) / max(kernel[kernel_axes.index("o")], 1) / spread


# How many products are summed for one element of the result.
_TERMS = {"dot": _terms_of_dot, "convolution": _terms_of_convolution}


def _attribute(name: str, text: str) -> str:
    found = re.search(rf"{name}=(\{{.*?\}}|\w+)", text)
    return found[1] if found else ""


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]
