"""Reading HLO as XLA prints it, before or after compiling."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass

# A kernel's attributes may hold line breaks, so only a brace on a line of its own ends one.
_COMPUTATION = re.compile(
    r"^(ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}(?:, execution_thread=\S+)?$", re.MULTILINE | re.DOTALL
)
# torch_xla prints each operand's shape too, and a tuple's is in parentheses.
_ARGUMENTS = r"(?:[^()]++|\((?:[^()]++|\((?:[^()]++|\([^()]*+\))*+\))*+\))*+"
_INSTRUCTION = re.compile(rf"%(\S+) = (.*?) ([a-z][a-z0-9-]*)\(({_ARGUMENTS})\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
ENTRY = "ENTRY"


@dataclass(frozen=True)
class Array:
    """An array's type and shape."""

    dtype: str
    bits: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Instruction:
    """One operation of a listing."""

    name: str
    operation: str
    result: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    @property
    def result_bytes(self) -> int:
        return sum(math.prod(a.shape) * a.bits // 8 for a in arrays_in(self.result))

    def attribute(self, pattern: str) -> str | None:
        """What the one group in `pattern` matches."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else None

    def called(self, role: str) -> str:
        """The computation that it names as its `body`, `to_apply` or the like; or else ""."""
        return self.attribute(rf"\b{role}=%([\w.-]+)") or ""

    @property
    def branches(self) -> list[str]:
        """A conditional's computations."""
        listed = re.findall(r"_computations?=(\{.*?\}|\S+)", self.attributes)
        return re.findall(r"%([\w.-]+)", " ".join(listed))


# A computation's instructions, by name and in order.
Body = dict[str, Instruction]
Listing = dict[str, Body]


def parse_listing(text: str) -> Listing:
    return {
        ENTRY if is_entry else name: _instructions(body)
        for is_entry, name, body in _COMPUTATION.findall(text)
    }


def arrays_in(text: str) -> list[Array]:
    return [
        Array(dtype, int(bits or 8), tuple(int(side) for side in sides.split(",") if side))
        for dtype, bits, sides in _ARRAY.findall(text)
    ]


def root_of(body: Body) -> Instruction:
    return next(reversed(body.values()))


def trip_count(listing: Listing, caller: Body, loop: Instruction) -> int | None:
    """The rounds of a loop in `caller` that counts up to a constant."""
    if known := loop.attribute(r'"known_trip_count":\{"n":"(\d+)"'):
        return int(known)
    condition, body = listing[loop.called("condition")], listing[loop.called("body")]
    places = [int(p) for i in condition.values() if (p := i.attribute(r"\bindex=(\d+)"))]
    limits = [_constant(condition, i.name) for i in condition.values() if i.operation == "constant"]
    if not limits and len(places) == 2:  # The limit may be carried beside the counter.
        places.sort(key=lambda place: not _stride(body, place))
        limits = [_initial(caller, loop, places[1])]
    if len(limits) != 1 or limits[0] is None:
        return None
    start = (_initial(caller, loop, places[0]) or 0) if places else 0
    stride = (_stride(body, places[0]) or 1) if places else 1
    return max(-((start - limits[0]) // stride), 0)


def _instructions(body: str) -> Body:
    return {
        name: Instruction(name, operation, result, arguments, attributes)
        for name, result, operation, arguments, attributes in _INSTRUCTION.findall(
            re.sub(r"\n(?!  )", "", body)
        )
    }


def _constant(body: Body, name: str) -> int | None:
    value = body.get(name)
    while value and value.operation in ("copy", "convert", "reshape", "broadcast"):
        value = body.get(value.operands[0])
    if value and value.operation == "constant" and value.arguments.isdigit():
        return int(value.arguments)
    return None


def _initial(caller: Body, loop: Instruction, place: int) -> int | None:
    """The constant that this part of a loop's state starts as."""
    state = caller.get(loop.operands[0])
    if state is None or state.operation != "tuple":
        return None
    return _constant(caller, state.operands[place])


def _stride(body: Body, place: int) -> int:
    """What each round adds to the counter at `place`: 2 in a loop that XLA has unrolled."""
    total = 0
    with suppress(LookupError):
        value = body[root_of(body).operands[place]]
        while value.operation == "add" and (step := _constant(body, value.operands[1])):
            total += step
            value = body[value.operands[0]]
    return total
