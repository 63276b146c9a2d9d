"""How long a compiled program would run, from the compiler's estimate for each operation."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from xlatrain.tpu.listing import ENTRY, Instruction, Listing, parse_listing
from xlatrain.tpu.specs import Slice

# These move no data, or move it in the background.
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
_FREE_ENDINGS = ("-start", "-update", "-done")
_FREE_CALLS = r'custom_call_target="(AllocateBuffer|ConcatBitcast)"'
_HOP_SECONDS = 1e-6
# How many times each collective sends its data around the rings.
_WAYS = {
    "all-reduce": 2,
    "all-reduce-done": 2,
    "all-gather": 1,
    "reduce-scatter": 1,
    "all-to-all": 1,
}
# What the compiler writes for a fusion that it could not estimate.
_NO_ESTIMATE = 2**63 - 1


@dataclass(frozen=True)
class Timing:
    """The estimated time of one execution."""

    compute_seconds: float = 0.0
    # Waiting for data from other cores.
    communication_seconds: float = 0.0
    # False if a loop's length could not be read, and so its body was counted once.
    is_complete: bool = True
    # Transfers that run beside the computing, and cost time only if they outlast it.
    background_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.communication_seconds

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(
            self.compute_seconds + other.compute_seconds,
            self.communication_seconds + other.communication_seconds,
            self.is_complete and other.is_complete,
            self.background_seconds + other.background_seconds,
        )

    def __mul__(self, times: float) -> "Timing":
        compute, communication = self.compute_seconds * times, self.communication_seconds * times
        return Timing(compute, communication, self.is_complete, self.background_seconds * times)

    def settled(self) -> "Timing":
        """At the end of a computation, every transfer has to be done."""
        late = max(self.background_seconds - self.compute_seconds, 0)
        return Timing(self.compute_seconds, self.communication_seconds + late, self.is_complete)


def time_program(listing: str, tpu: Slice, loops: Sequence[int]) -> Timing:
    """One execution. `loops` are the lengths of the nested scans around the model, outermost first.

    Those lengths are inputs of the program, so the listing does not show them.
    """
    nested = [length for length in loops if length > 1]
    return _Timer(parse_listing(listing), tpu).computation(ENTRY, nested)


def all_reduce_seconds(size: int, tpu: Slice, cores: int | None = None) -> float:
    """Around rings of chips, there and back, over one link for each axis of the grid.

    `cores` take part, where not all do. Gathering or scattering is one of the two ways.
    """
    chips = -(-(cores or tpu.cores) // tpu.spec.cores)
    sides = [side for side in Slice(tpu.spec, chips).grid if side > 1]
    if not sides:
        return 0.0
    sent = 2 * size * (chips - 1) / chips
    hops = 2 * sum(side - 1 for side in sides)
    return sent / (len(sides) * tpu.spec.link_bandwidth) + hops * _HOP_SECONDS


@dataclass(frozen=True)
class _Timer:
    """Adds up the time of a listing's instructions, through its loops and calls."""

    listing: Listing
    tpu: Slice

    def computation(self, name: str, loops: Sequence[int] = ()) -> Timing:
        body = self.listing[name]
        whiles = [i for i in body.values() if i.operation == "while"]
        # The compiler makes small loops of its own. The one around the model outweighs them.
        ours = max(whiles, key=lambda i: self._round(i).seconds) if whiles and loops else None
        parts = (
            self._round(i, loops[1:]) * loops[0] if i is ours else self._instruction(i, body)
            for i in body.values()
        )
        return sum(parts, Timing()).settled()

    def _round(self, loop: Instruction, loops: Sequence[int] = ()) -> Timing:
        return self.computation(str(loop.attribute(r"body=%([\w.-]+)")), loops)

    def _instruction(self, instruction: Instruction, body: dict[str, Instruction]) -> Timing:
        operation, spec = instruction.operation, self.tpu.spec
        if operation == "while":
            length = self._length(instruction)
            return self._round(instruction) * (length or 1) + Timing(is_complete=bool(length))
        if operation == "call":
            return self.computation(str(instruction.attribute(r"to_apply=%([\w.-]+)")))
        if (transfer := self._transfer(instruction, body)) is not None:
            return transfer
        cycles = instruction.attribute(r'"estimated_cycles":"(\d+)"')
        if cycles and int(cycles) != _NO_ESTIMATE:
            return Timing(int(cycles) / spec.clock_hertz)
        is_free = operation in _FREE or operation.endswith(_FREE_ENDINGS)
        if is_free or instruction.attribute(_FREE_CALLS):
            return Timing()
        # With no estimate, it is taken to read as much as it writes, at the memory's full speed.
        written = body[instruction.operands[1]] if "update-slice" in operation else instruction
        return Timing(2 * written.result_bytes / (spec.memory_bandwidth / spec.cores))

    def _transfer(self, instruction: Instruction, body: dict[str, Instruction]) -> Timing | None:
        operation, size = instruction.operation, instruction.result_bytes
        if operation == "collective-permute-done":
            # These come in pairs, one each way around a ring of neighbours.
            seconds = size / self.tpu.spec.link_bandwidth + _HOP_SECONDS
            return Timing(background_seconds=seconds / 2)
        if operation == "all-gather-done":
            start = body[instruction.operands[0]]
            return Timing(background_seconds=self._both_ways(start, size) / 2)
        if instruction.name.startswith("async-collective-start"):
            return Timing()
        fused = instruction.attribute(r"calls=%([\w.-]+)") or ""
        is_background = instruction.name.startswith("async-collective-done")
        if is_background or fused.startswith("all-reduce-scatter"):
            inner = (i for i in self.listing[fused].values() if i.operation in _WAYS)
            seconds = sum(self._both_ways(i, i.result_bytes) for i in inner) / 2
            return Timing(background_seconds=seconds) if is_background else Timing(0, seconds)
        if operation == "reduce-scatter":
            size = body[instruction.operands[0]].result_bytes
        if operation in _WAYS:
            return Timing(0, self._both_ways(instruction, size) * _WAYS[operation] / 2)
        return None

    def _both_ways(self, collective: Instruction, size: int) -> float:
        listed = collective.attribute(r"replica_groups=\{\{([\d,]+)\}")
        counted = collective.attribute(r"replica_groups=\[\d+,(\d+)\]")
        cores = listed.count(",") + 1 if listed else int(counted or self.tpu.cores)
        return all_reduce_seconds(size, self.tpu, cores)

    def _length(self, loop: Instruction) -> int | None:
        """Of a loop that counts up to a constant."""
        condition = self.listing[str(loop.attribute(r"condition=%([\w.-]+)"))]
        limits = [i.arguments for i in condition.values() if i.operation == "constant"]
        if len(limits) != 1 or not limits[0].isdigit():
            return None
        places = filter(None, (i.attribute(r"index=(\d+)") for i in condition.values()))
        body = self.listing[str(loop.attribute(r"body=%([\w.-]+)"))]
        return -(-int(limits[0]) // _stride(body, next(places, None)))


def _stride(body: dict[str, Instruction], counter_place: str | None) -> int:
    """The compiler unrolls the loops that overlap a product with its transfers, and counts by 2."""
    total = 0
    with suppress(LookupError, TypeError, ValueError):
        value = body[[*body.values()][-1].operands[int(counter_place)]]  # type: ignore[arg-type]
        while value.operation == "add":
            total += int(body[value.operands[1]].arguments)
            value = body[value.operands[0]]
    return max(total, 1)
