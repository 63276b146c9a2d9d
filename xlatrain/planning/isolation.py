"""Calling a function in a fresh process.

torch_xla and JAX each bring their own XLA, and either may end the process that it is in.
"""

import faulthandler
import os
import pickle
import pkgutil
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from xlatrain.errors import RunError
from xlatrain.worker.explanations import describe_exception


class Crash(RunError):
    """The death of an isolated process.

    `stack` has each frame's file, line and function, innermost first.
    """

    def __init__(self, code: int, folder: Path) -> None:
        if code == -signal.SIGKILL:
            super().__init__("Planning was killed, most likely as the host ran out of memory.")
        else:
            last_lines = (folder / "output").read_text(errors="replace").splitlines()[-20:]
            super().__init__("\n".join([*last_lines, f"Planning ended with status {code}."]))
        # XLA may fail on a thread of its own. The main thread is listed last.
        main_thread = (folder / "stack").read_text().rpartition("(most recent call first)")[2]
        frames = re.findall(r'File "(.*)", line (\d+) in (.*)', main_thread)
        self.stack = [(file, int(line), function) for file, line, function in frames]


def call_isolated(
    function: str,
    arguments: tuple[Any, ...],
    environment: Mapping[str, str],
    tick: Callable[[], Any],
) -> Any:
    """`function` is "module:name", which this process never imports. `tick` runs each second."""
    with TemporaryDirectory(prefix="xlatrain-plan-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((function, sys.path, pickle.dumps(arguments))))
        (folder / "stack").touch()
        code = _run(folder, environment, tick)
        if not (folder / "answer").exists() or code:
            raise Crash(code, folder)
        answer, failure = pickle.loads((folder / "answer").read_bytes())
    if failure:
        raise failure.as_error()
    return answer


def _run(folder: Path, environment: Mapping[str, str], tick: Callable[[], Any]) -> int:
    # -P keeps a file such as random.py in the working folder from hiding Python's own.
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    with (
        (folder / "output").open("wb") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment
        ) as process,
    ):
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(timeout=1)
                tick()
        finally:
            process.kill()


def _serve(folder: Path) -> None:
    threading.Thread(target=_end_with_the_caller, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable((folder / "stack").open("w"))
    answer = failure = None
    try:
        function, import_path, arguments = pickle.loads((folder / "call").read_bytes())
        sys.path += import_path  # The arguments may be of the caller's own classes.
        answer = pkgutil.resolve_name(function)(*pickle.loads(arguments))
    except Exception as error:
        failure = describe_exception(error)
    (folder / "answer").write_bytes(pickle.dumps((answer, failure)))
    os._exit(0)  # XLA takes seconds to shut down.


def _end_with_the_caller() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
