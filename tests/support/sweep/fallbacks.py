"""The fall-backs to the CPU that are known, in a file for each runtime. Any other is a fault."""

import textwrap
import tomllib
from pathlib import Path

from sweep.comparing import ORDERS
from sweep.running import FALLS_BACK

_HEADER = """\
# For each type of input: the operations and modules of which some sample leaves the device, by the
# first order in which one does. `python -m sweep RESULTS --accept-fallbacks` adds to this file.
"""


def known_fallbacks(runtime):
    """`{(name, dtype): order}`, with the first order that falls back."""
    tables = tomllib.loads(_path(runtime).read_text())
    return {
        (name, dtype): ORDERS.index(order)
        for dtype, table in tables.items()
        for order, names in table.items()
        for name in names.split()
    }


def new_fallbacks(name, outcomes, known):
    """Yields each case that falls back and is not `known`, with its dtype and order."""
    for case, (outcome, _) in outcomes.items():
        dtype, order = case.partition("/")[0], ORDERS.index(case.rpartition(": ")[2])
        if outcome == FALLS_BACK and order < known.get((name, dtype), len(ORDERS)):
            yield case, dtype, order


def accept_fallbacks(runtime, results):
    known = known_fallbacks(runtime)
    for name, outcomes in results.items():
        for _, dtype, order in new_fallbacks(name, outcomes, known):
            known[name, dtype] = order
    lines = [_HEADER.rstrip()]
    for dtype in sorted({dtype for _, dtype in known}):
        lines.append(f"\n[{dtype}]")
        for order, title in enumerate(ORDERS):
            if names := sorted(n for (n, d), o in known.items() if (d, o) == (dtype, order)):
                lines += [f'"{title}" = """', *textwrap.wrap(" ".join(names), 100), '"""']
    _path(runtime).write_text("\n".join(lines) + "\n")


def _path(runtime):
    return Path(__file__).with_name(f"fallbacks_{runtime}.toml")
