"""`xlatrain eval RUN_DIR`."""

from argparse import Namespace

from xlatrain.commands._arguments import Commands, add_overrides


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("eval", help="score a run's saved model")
    parser.add_argument("run_dir", metavar="RUN_DIR")
    add_overrides(parser)
    parser.set_defaults(run=run)


def run(arguments: Namespace) -> None:
    from xlatrain import jobs
    from xlatrain.runs import strict_json
    from xlatrain.runs.reopening import reopen

    print(strict_json.dumps(jobs.evaluate(*reopen(arguments.run_dir, arguments.overrides))))
