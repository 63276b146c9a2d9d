"""`xlatrain status` and `xlatrain report`, which show runs from their folders."""

import sys
import time
from argparse import Namespace
from pathlib import Path

from xlatrain.commands._arguments import Commands
from xlatrain.errors import InputError, RunError

_WATCH_SECONDS = 5.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def add_to(commands: Commands) -> None:
    _add_status(commands)
    _add_report(commands)


def _add_status(commands: Commands) -> None:
    parser = commands.add_parser("status", help="show a live, finished or dead run")
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("--watch", action="store_true", help="keep showing it until it ends")
    parser.set_defaults(run=_status)


def _status(arguments: Namespace) -> None:
    from xlatrain.reporting.from_folder import read_run
    from xlatrain.reporting.overview import as_text

    while True:
        state = read_run(arguments.run_dir, with_history=False)
        clear = _CLEAR_SCREEN if arguments.watch and sys.stdout.isatty() else ""
        print(clear + as_text(state).encode(errors="replace").decode(), flush=True)
        if not arguments.watch or state.summary["status"] != "running":
            return
        time.sleep(_WATCH_SECONDS)
        print()


def _add_report(commands: Commands) -> None:
    parser = commands.add_parser("report", help="draw one run, or several overlaid, as a web page")
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="default: the run's own report.html, or comparison.html for several",
    )
    parser.set_defaults(run=_report)


def _report(arguments: Namespace) -> None:
    from xlatrain.reporting.from_folder import read_run
    from xlatrain.reporting.pages import render_report
    from xlatrain.runs.folder import REPORT, RunFolder

    runs = [read_run(location) for location in arguments.run_dirs]
    default = f"{runs[0].location}/{REPORT}" if len(runs) == 1 else "comparison.html"
    output = arguments.output or default
    if Path(output).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output is {output}, but it must name a file that ends in .html.")
    parent, slash, name = output.rpartition("/")
    folder = RunFolder(parent + slash or ".")
    try:
        folder.write_text(name, render_report(runs))
    except RunError as error:
        raise InputError(f"{error} Choose another place with --output.") from None
    print(folder.locate(name))
