"""Starting the launcher's process: for a job, or ahead of one, so that its imports are done."""

import atexit
import multiprocessing
import os
import pickle
import site
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from xlatrain.errors import InputError
from xlatrain.launching.hardware import choose_hardware
from xlatrain.recipe.schema import Recipe
from xlatrain.tpu.chips import find_chips
from xlatrain.worker.job import Hardware, Launch, Preload

# Appended: were it site-packages and first, it could hide the standard library.
_MAIN = (
    f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
    "from xlatrain.launcher import main; main()"
)
_preloaded: list["_Launcher"] = []


def preload() -> None:
    """Have the next job's process import torch, the runtime and transformers in the background.

    Call it before your own imports, and the two overlap. It opens no device, and changes no result.
    """
    preload_with("transformers.modeling_utils")


def preload_with(module: str) -> None:
    """As `preload`, with this module of transformers."""
    # The cores and the loaders may import the module that calls this.
    is_caller = multiprocessing.current_process().name == "MainProcess"
    if _preloaded or not is_caller or _MAIN in sys.orig_argv:
        return
    with suppress(InputError):  # The job will say what is wrong.
        hardware = choose_hardware(Recipe.model_construct(), find_chips())
        _preloaded.append(launcher := _Launcher(hardware.environment()))
        launcher.send(Preload(hardware.backend, _import_path(), module))


def start_launcher(
    job: bytes, hardware: Hardware, environment: dict[str, str], address: str, key: bytes
) -> subprocess.Popen[bytes]:
    """Hand `job` to the launcher that `preload` started, or else to a new one."""
    if _preloaded and not _preloaded[0].is_as_new():
        _end_preloaded()
    launcher = _preloaded.pop() if _preloaded else _Launcher(environment)
    with launcher.job_file as file:
        file.write(job)
        file.flush()
        launcher.send(Launch(hardware, address, key, _import_path(), file.fileno()), environment)
    with suppress(BrokenPipeError):
        launcher.input.close()
    return launcher.process


class _Launcher:
    """A process that runs `launcher.py`, and waits to be told what to do."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.job_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._inherited = _inheritance()
        terminal = os.dup(2)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _MAIN, str(os.getpid()), str(terminal)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                pass_fds=(self.job_file.fileno(), terminal),
                start_new_session=True,  # Ctrl-C reaches the caller alone, and one kill all.
            )
        finally:
            os.close(terminal)
        assert self.process.stdin
        self.input = self.process.stdin

    def send(self, order: Launch | Preload, environment: dict[str, str] | None = None) -> None:
        with suppress(BrokenPipeError):  # Its exit code will say why.
            pickle.dump((order, environment), self.input)
            self.input.flush()

    def is_as_new(self) -> bool:
        """Whether it lives, and has inherited what a new one would. It checks the rest itself."""
        return self._inherited == _inheritance() and self.process.poll() is None


@atexit.register
def _end_preloaded() -> None:
    while _preloaded:
        launcher = _preloaded.pop()
        with suppress(BrokenPipeError), launcher.job_file, launcher.process as process:
            process.kill()  # In a fork of the caller, `Popen` takes it for ended and does nothing.


def _import_path() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]


def _inheritance() -> list[object]:
    """What a new process would take from this one, and when packages were last installed."""
    status = Path("/proc/self/status").read_text().splitlines()
    limits = Path("/proc/self/limits").read_text().splitlines()
    folders = map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    return [
        Path("/proc/self/cwd").readlink(),  # `Path.cwd` raises if the folder has been removed.
        os.getpriority(os.PRIO_PROCESS, 0),
        *(line for line in status if line.startswith(("Umask", "Pid", "Uid", "Gid", "Cpus"))),
        *(line for line in limits if "open files" not in line),  # The launcher sets that one.
        *(folder.stat().st_mtime_ns for folder in folders if folder.exists()),
    ]
