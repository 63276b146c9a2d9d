"""`xlatrain report RUN_DIR ...`."""

from argparse import Namespace
from pathlib import Path

from xlatrain.commands._arguments import Commands
from xlatrain.errors import InputError, RunError


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("report", help="draw one run, or several overlaid, as a web page")
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="default: the run's own report.html, or comparison.html for several",
    )
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from xlatrain.reporting.pages import render_report
    from xlatrain.reporting.reading import read_run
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
