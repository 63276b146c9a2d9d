"""Reading the optimized HLO that the TPU compiler prints."""

import math
import re
from dataclasses import dataclass

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][a-z-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
ENTRY = "ENTRY"


@dataclass(frozen=True)
class Instruction:
    """One operation of a listing."""

    name: str
    operation: str
    result_bytes: int
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    def attribute(self, pattern: str) -> str | None:
        """What the one group in `pattern` matches."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else None


# Each computation's instructions, by name and in order.
Listing = dict[str, dict[str, Instruction]]


def parse_listing(text: str) -> Listing:
    return {
        ENTRY if is_entry else name: _instructions(body)
        for is_entry, name, body in _COMPUTATION.findall(text)
    }


def _instructions(body: str) -> dict[str, Instruction]:
    return {
        name: Instruction(name, operation, _size(shape), arguments, attributes)
        for name, shape, operation, arguments, attributes in _INSTRUCTION.findall(body)
    }


def _size(shape: str) -> int:
    return sum(
        math.prod(int(side) for side in sides.split(",") if side) * int(bits or 8) // 8
        for bits, sides in _ARRAY.findall(shape)
    )
