"""The command line."""

import argparse
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from xlatrain import commands
from xlatrain.errors import InputError, RunError
from xlatrain.tpu.environment import AUTOLOAD


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0].lower().endswith((".yaml", ".yml")):
        words.insert(0, "train")
    arguments = _parse(words)
    os.environ[AUTOLOAD] = "0"  # This process opens no device, and TorchTPU prints as it loads.
    from xlatrain.launching.supervisor import Interrupted  # Too slow to import for --help.

    try:
        return arguments.run(arguments) or 0
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as interrupted:
        return 128 + interrupted.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The output went to `head`, say.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _parse(words: list[str]) -> argparse.Namespace:
    """Parse the words, and collect overrides after an option too, where argparse would not."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(words)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        hint = " (a recipe's keys are set as in epochs=3)" if "overrides" in arguments else ""
        parser.error(f"unrecognized arguments: {' '.join(rest)}{hint}")
    if rest:
        arguments.overrides = [*arguments.overrides, *rest]
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xlatrain",
        description="Train PyTorch models on every core of a TPU.",
        epilog="`xlatrain RECIPE.yaml [key=value ...]` is short for `xlatrain train ...`.",
    )
    parser.add_argument("--version", action="version", version=f"xlatrain {version('xlatrain')}")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(commands.__path__):
        if not module.name.startswith("_"):
            import_module(f"{commands.__name__}.{module.name}").add_to(choices)
    return parser
