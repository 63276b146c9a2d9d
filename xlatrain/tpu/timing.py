"""How long a compiled program would run, from the compiler's estimate for each operation."""

from collections.abc import Sequence
from dataclasses import dataclass

from xlatrain.tpu.kernels import is_kernel, read_splash
from xlatrain.tpu.listing import ENTRY, Body, Instruction, Listing, parse_listing, trip_count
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
# The share of the matrix units' peak at which a kernel is taken to run. It is what published
# timings of the splash kernel on a v6e come to; docs/planning.md has them.
KERNEL_EFFICIENCY = 0.5
_UNKNOWN_LOOP = "The step has a loop of unknown length, which is counted as one round."
_UNKNOWN_KERNEL = "The step has a kernel of unknown cost, which is charged only for its output."


@dataclass(frozen=True)
class Timing:
    """The estimated time of one execution."""

    compute_seconds: float = 0.0
    # Waiting for data from other cores.
    communication_seconds: float = 0.0
    # What could not be read, and so is counted too low.
    caveats: frozenset[str] = frozenset()
    # Transfers that run beside the computing, and cost time only if they outlast it.
    background_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.communication_seconds

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(
            self.compute_seconds + other.compute_seconds,
            self.communication_seconds + other.communication_seconds,
            self.caveats | other.caveats,
            self.background_seconds + other.background_seconds,
        )

    def __mul__(self, times: float) -> "Timing":
        compute, communication = self.compute_seconds * times, self.communication_seconds * times
        return Timing(compute, communication, self.caveats, self.background_seconds * times)


@dataclass(frozen=True)
class Cost:
    """The time of one instruction, over all the rounds of the loops around it."""

    instruction: Instruction
    timing: Timing


def time_program(listing: str, tpu: Slice, loops: Sequence[int]) -> Timing:
    """One execution. `loops` are the lengths of the nested scans around the model, outermost first.

    Those lengths are inputs of the program, so the listing does not show them.
    """
    return sum((cost.timing for cost in costs(parse_listing(listing), tpu, loops)), Timing())


def costs(listing: Listing, tpu: Slice, loops: Sequence[int]) -> list[Cost]:
    """Each instruction's estimated time, which `time_program` adds up."""
    return _Timer(listing, tpu).computation(ENTRY, [length for length in loops if length > 1])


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

    def computation(self, name: str, loops: Sequence[int] = ()) -> list[Cost]:
        body = self.listing[name]
        ours = self._around_the_model(body) if loops else None
        parts: list[Cost] = []
        for instruction in body.values():
            if instruction is ours:
                parts += _times(self.computation(ours.called("body"), loops[1:]), loops[0])
            else:
                parts += self._costs(instruction, body)
        return _settled(parts)

    def _around_the_model(self, body: Body) -> Instruction | None:
        """The loop over steps or accumulation: the costliest whose length is not a constant."""
        whiles = [i for i in body.values() if i.operation == "while"]
        unknown = [i for i in whiles if trip_count(self.listing, body, i) is None] or whiles
        return max(
            unknown, key=lambda i: _seconds(self.computation(i.called("body"))), default=None
        )

    def _costs(self, instruction: Instruction, body: Body) -> list[Cost]:
        if instruction.operation == "while":
            one_round = self.computation(instruction.called("body"))
            if (length := trip_count(self.listing, body, instruction)) is None:
                return [*one_round, Cost(instruction, Timing(caveats=frozenset([_UNKNOWN_LOOP])))]
            return _times(one_round, length)
        if instruction.operation == "call":
            return self.computation(instruction.called("to_apply"))
        if instruction.operation == "conditional":
            return max(map(self.computation, instruction.branches), key=_seconds)
        timing = (self._kernel if is_kernel(instruction) else self._instruction)(instruction, body)
        return [] if timing == Timing() else [Cost(instruction, timing)]

    def _kernel(self, kernel: Instruction, body: Body) -> Timing:
        spec, splash = self.tpu.spec, read_splash(kernel)
        declared = kernel.attribute(r'"cost_estimate":[^}]*"flops": ?"?(\d+)')
        moving = self._instruction(kernel, body)
        if not splash and not declared:
            return moving + Timing(caveats=frozenset([_UNKNOWN_KERNEL]))
        flops = splash.run_flops(spec.tile) if splash else int(declared or 0)
        return Timing(max(flops / (KERNEL_EFFICIENCY * spec.flops_per_core), moving.seconds))

    def _instruction(self, instruction: Instruction, body: Body) -> Timing:
        operation, spec = instruction.operation, self.tpu.spec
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

    def _transfer(self, instruction: Instruction, body: Body) -> Timing | None:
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
        fused = instruction.called("calls")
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


def _seconds(parts: list[Cost]) -> float:
    return sum(part.timing.seconds for part in parts)


def _times(parts: list[Cost], times: float) -> list[Cost]:
    return [Cost(part.instruction, part.timing * times) for part in parts]


def _settled(parts: list[Cost]) -> list[Cost]:
    """At the end of a computation, the transfers that outlast its computing are waited for."""
    background = sum(part.timing.background_seconds for part in parts)
    if not background:
        return parts
    late = max(1 - sum(part.timing.compute_seconds for part in parts) / background, 0)
    return [
        Cost(part.instruction, Timing(0, late * part.timing.background_seconds))
        if part.timing.background_seconds
        else part
        for part in parts
    ]
