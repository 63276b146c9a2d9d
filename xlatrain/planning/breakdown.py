"""Where a step's estimated time goes: by kind of operation, and by module."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from xlatrain.tpu.kernels import is_kernel, read_splash
from xlatrain.tpu.listing import Instruction, Listing, parse_listing
from xlatrain.tpu.specs import Slice
from xlatrain.tpu.timing import costs

# A fusion is of the first kind that it holds.
_KINDS = {
    "products and convolutions": {"convolution", "dot"},
    "random numbers": {"rng-bit-generator", "rng"},
    "gathers and scatters": {"gather", "scatter"},
    "sorting": {"sort"},
    "pooling and running sums": {"reduce-window", "select-and-scatter"},
    "reductions": {"reduce"},
}
_MOVES = {
    *("fusion", "parameter", "constant", "tuple", "get-tuple-element", "bitcast", "broadcast"),
    *("copy", "reshape", "transpose", "pad", "concatenate", "slice", "reverse"),
    *("dynamic-slice", "dynamic-update-slice"),
}
_LABEL = re.compile(r"xlatrain\[([^\]]*)\]")
_UNLABELLED = "(no module)"


def label_for(name: str) -> str:
    """What stands for a module in the names that the compiler keeps with its operations."""
    plain = re.sub(r"[^\w.*() -]", "_", name, flags=re.ASCII)
    return f"xlatrain[{plain}]"


def explain(
    text: str, tpu: Slice, loops: Sequence[int], steps: int = 1
) -> dict[str, dict[str, float]]:
    """One step's seconds by "operations" and by "modules", largest first."""
    listing = parse_listing(text)
    kinds, modules = defaultdict[str, float](float), defaultdict[str, float](float)
    for cost in costs(listing, tpu, loops):
        if seconds := cost.timing.seconds / steps:
            parts = list(_fused(listing, cost.instruction))
            kinds["communication" if cost.timing.communication_seconds else _kind(parts)] += seconds
            modules[_module(parts)] += seconds
    return {"operations": _largest_first(kinds), "modules": _largest_first(modules)}


def _fused(listing: Listing, instruction: Instruction) -> Iterator[Instruction]:
    yield instruction
    for inner in listing.get(instruction.called("calls"), {}).values():
        yield from _fused(listing, inner)


def _kind(parts: list[Instruction]) -> str:
    if is_kernel(parts[0]):
        return "attention kernels" if read_splash(parts[0]) else "other kernels"
    held = {part.operation for part in parts}
    kinds = (kind for kind, operations in _KINDS.items() if held & operations)
    return next(kinds, "copies" if held <= _MOVES else "elementwise")


def _module(parts: list[Instruction]) -> str:
    """A fusion of several modules' operations goes to the one whose product it holds."""
    for part in sorted(parts, key=lambda part: part.operation not in ("convolution", "dot")):
        if labels := _LABEL.findall(part.attribute(r'op_name="(.*?)"') or ""):
            return labels[-1]
    return "(attention kernels)" if _kind(parts) == "attention kernels" else _UNLABELLED


def _largest_first(seconds: dict[str, float]) -> dict[str, float]:
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))
