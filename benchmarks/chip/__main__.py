"""Estimate xlatrain's steps on TPUs with the TPU compiler, and print a Markdown table."""

import argparse
import sys

from benchmarks.chip.rows import Result, Row, all_rows, run
from xlatrain.errors import InputError, RunError
from xlatrain.tpu.runtimes import installed_version

_COLUMNS = ("Work", "TPU", "Figure", "Against", "Ratio", "TFLOP a core", "MFU")


def main() -> None:
    rows = all_rows()
    parser = argparse.ArgumentParser("python -m benchmarks.chip", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}")
    parser.add_argument("--no-compile", action="store_true", help="only trace the programs")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in rows]:
        parser.error(f"there is no row '{unknown[0]}'. Choose from {', '.join(rows)}.")
    libtpu = installed_version("libtpu")
    if not (libtpu or options.no_compile):
        parser.error("libtpu is not installed. Install the plan extra, or give --no-compile.")

    lines, failures = [_COLUMNS, ("---",) * len(_COLUMNS)], []
    for name in options.rows or rows:
        print(name, file=sys.stderr)
        try:
            lines.append(_cells(rows[name], run(rows[name], not options.no_compile)))
        except (InputError, RunError) as error:  # The other rows are still worth having.
            failures.append(f"{name}: {error}")
    print(*(f"| {' | '.join(cells)} |" for cells in lines), "", sep="\n")
    if options.no_compile:
        print("The programs were traced, and not compiled.")
    else:
        print(f"Estimated with libtpu {libtpu}, and not run. What does not fit has no figure.")
    sys.exit("\n".join(failures) or None)


def _cells(row: Row, result: Result) -> tuple[str, ...]:
    ratio = result.figure and result.against and result.figure / result.against
    teraflops = result.flops_per_core and result.flops_per_core / 1e12
    numbers = (result.figure, result.against, ratio, teraflops)
    share = "-" if result.mfu is None else f"{result.mfu:.1%}"
    return row.title, row.tpu, *("-" if n is None else f"{n:,.4g}" for n in numbers), share


if __name__ == "__main__":
    main()
