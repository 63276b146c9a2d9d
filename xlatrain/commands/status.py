"""`xlatrain status RUN_DIR`."""

import sys
import time
from argparse import Namespace

from xlatrain.commands._arguments import Commands

_WATCH_SECONDS = 5.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("status", help="show a live, finished or dead run")
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("--watch", action="store_true", help="keep showing it until it ends")
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from xlatrain.reporting.overview import as_text
    from xlatrain.reporting.reading import read_run

    while True:
        state = read_run(arguments.run_dir, with_history=False)
        clear = _CLEAR_SCREEN if arguments.watch and sys.stdout.isatty() else ""
        print(clear + as_text(state).encode(errors="replace").decode(), flush=True)
        if not arguments.watch or state.summary["status"] != "running":
            return
        time.sleep(_WATCH_SECONDS)
        print()
