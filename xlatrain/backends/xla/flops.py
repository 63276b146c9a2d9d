"""How much arithmetic a traced graph does."""

import math
import re

_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%?(?P<name>\S+) = (?:\w+\[(?P<shape>[\d,]*)\]\S*|.*?) "
    r"(?P<operation>[a-z-]+)\((?P<rest>.*)",
    re.MULTILINE,
)
_OPERAND = re.compile(r"%([\w.-]+)")


def count_flops(hlo: str) -> int:
    """Count those of matrix products and convolutions, which is all that a chip's peak counts."""
    entry = hlo.rpartition("\nENTRY ")[2]
    instructions = list(_INSTRUCTION.finditer(entry))
    shapes = {found["name"]: _numbers(found["shape"]) for found in instructions}
    # From the result backwards, as the graph also holds gradients that nothing asked for.
    needed, total = {instructions[-1]["name"]}, 0
    for found in reversed(instructions):
        if found["name"] in needed:
            operands = _OPERAND.findall(found["rest"])
            needed.update(operands)
            if terms := _TERMS.get(found["operation"]):
                each = terms(shapes[operands[1]], found["rest"])
                total += round(2 * math.prod(shapes[found["name"]]) * each)
    return total


def _terms_of_dot(right: list[int], text: str) -> float:
    return math.prod(right[axis] for axis in _numbers(_attribute("rhs_contracting_dims", text)))


def _terms_of_convolution(kernel: list[int], text: str) -> float:
    kernel_axes = _attribute("dim_labels", text).split("_")[1]
    # A strided convolution's gradient spreads its input out, and the gaps are no work.
    spread = math.prod(_numbers(_attribute("lhs_dilate", text)))
    return math.prod(kernel) / max(kernel[kernel_axes.index("o")], 1) / spread


# How many products are summed for one element of the result.
_TERMS = {"dot": _terms_of_dot, "convolution": _terms_of_convolution}


def _attribute(name: str, text: str) -> str:
    found = re.search(rf"{name}=(\{{.*?\}}|\w+)", text)
    return found[1] if found else ""


def _numbers(text: str | None) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text or "")]
