"""Measure xlatrain against its peers, and print a Markdown table. Use an idle machine."""

import argparse
import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from benchmarks import table
from benchmarks.generating import generation_rows
from benchmarks.growth import growth_rows
from benchmarks.grpo import grpo_rows
from benchmarks.hf_rows import hf_rows
from benchmarks.one_line import one_line_rows
from benchmarks.quantized import quantized_rows
from benchmarks.rows import Row, all_rows
from benchmarks.start_rows import start_rows
from benchmarks.turns import PeerError, Peers
from benchmarks.workloads import FASHION_MNIST_FILES

_DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
# The package that each of these peers needs.
_EXTRA = {name: name for name in ("lightning", "accelerate", "jax")}
_EXTRA |= {"twin": "optax", "counts": "optax", "hf_trainer": "accelerate"}
_EXTRA |= {"one_line": "accelerate"}


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    rows = _rows(options.data.absolute(), options.quick)
    if unknown := [name for name in options.rows if name not in rows]:
        parser.error(f"there is no row '{unknown[0]}'. Choose from {', '.join(rows)}.")
    possible = [name for name, row in rows.items() if find_spec(row.runtime)]
    rows = {name: rows[name] for name in options.rows or possible or rows}
    if problem := _problem(options, list(rows.values())):
        parser.error(problem)

    repeats = options.repeats or (1 if options.quick else 5)
    report = {"machine": table.machine(), "repeats": repeats, "quick": options.quick}
    started, results, failure = time.monotonic(), {}, None
    try:
        with Peers() as peers:
            for name, row in rows.items():
                print(f"[{time.monotonic() - started:3.0f} s] {name}", file=sys.stderr)
                samples = peers.measure(list(row.entries.values()), 1 if row.is_exact else repeats)
                results[name] = table.summarize(row, samples)
    except PeerError as error:
        failure = str(error)  # The rows before it are still worth having.
    report |= {"seconds": time.monotonic() - started, "rows": results}
    print(table.markdown(report))
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    sys.exit(failure)


def _rows(folder: Path, quick: bool) -> dict[str, Row]:
    """Each file of rows has a function that gives them by name."""
    return {
        **hf_rows(quick),
        **one_line_rows(quick),
        **start_rows(quick),
        **all_rows(folder, quick),
        **growth_rows(quick),
        **generation_rows(quick),
        **grpo_rows(quick),
        **quantized_rows(quick),
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, names = parser.add_argument, ", ".join(_rows(_DEBIAN_FOLDER, quick=False))
    add("rows", nargs="*", metavar="ROW", help=f"any of {names} (default: all that can run here)")
    add("--repeats", type=int, metavar="N", help="samples of each entry (default: 5)")
    add("--quick", action="store_true", help="one short repeat, to see that the rows run")
    add("--json", type=Path, metavar="FILE", help="also write the results, with every sample")
    add("--data", type=Path, default=_DEBIAN_FOLDER, metavar="DIR", help="Fashion-MNIST's folder")
    return parser


def _problem(options: argparse.Namespace, rows: list[Row]) -> str | None:
    if options.repeats is not None and options.repeats < 1:
        return "--repeats must be at least 1."
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        return f"cannot write {options.json}. Give --json a file in a folder that exists."
    missing = [name for name in FASHION_MNIST_FILES if not (options.data / name).is_file()]
    if missing and any(row.needs_fashion_mnist for row in rows):
        return (
            f"{options.data} has no {missing[0]}. Install Debian's dataset-fashion-mnist, or "
            "give --data a folder with Fashion-MNIST's files."
        )
    if absent := [row.runtime for row in rows if not find_spec(row.runtime)]:
        return f"{absent[0]} is not installed. `make bench` and `make bench-colab` have one each."
    peers = {entry.peer for row in rows for entry in row.entries.values()}
    if absent := [name for peer, name in _EXTRA.items() if peer in peers and not find_spec(name)]:
        return f"{absent[0]} is not installed. Install the bench extra: pip install -e '.[bench]'"
    return None


if __name__ == "__main__":
    main()
