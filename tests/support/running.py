"""A run in the background, whose every process is found by a marker in its environment."""

import json
import os
import secrets
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from harness import COMMAND, ROOT, SUPPORT

from xlatrain.runs.checkpoints import CheckpointStore
from xlatrain.runs.folder import RunFolder

MARKER = "XLATRAIN_TEST_RUN"
# It never ends by itself, so no test races against it.
RECIPE = """
model: faulty:net
data: faulty:data
optimizer: {name: adamw, lr: 1e-2}
max_steps: 1_000_000
global_batch_size: 32
cores: 2
device: cpu
num_workers: 0
log_every: 1
checkpoint: {every_steps: 4, best: false}
output_dir: run
"""


class Running:
    def __init__(self, command, environment):
        self._mark = secrets.token_hex(8)
        self._log = Path(f"output-{self._mark}.txt")
        environment = environment or os.environ | {"PYTHONPATH": f"{SUPPORT}:{ROOT}"}
        with self._log.open("w") as log:
            self.caller = subprocess.Popen(
                command,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment | {MARKER: self._mark},
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARKER) == self._mark:
                    found.append(process)
        return found

    def launcher(self):
        (launcher,) = _running("launcher", psutil.Process(self.caller.pid).children())
        return launcher

    def workers(self):
        return _running("launcher", self.launcher().children())

    def worker(self):
        """On the CPU device, one process holds all the cores."""
        (worker,) = self.workers()
        return worker

    def loaders(self):
        (server,) = _running("forkserver", self.worker().children())
        return server.children()

    def ctrl_c(self):
        os.killpg(self.caller.pid, signal.SIGINT)

    def signal_all(self, number):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def wait_for(self, condition, pause=0.02):
        while True:
            has_ended = self.caller.poll() is not None
            if condition():
                return
            assert not has_ended, "The run ended too soon."
            time.sleep(pause)

    def wait_for_step(self, step):
        self.wait_for(lambda: "Training" in self.output and logged_step() >= step)

    def wait_for_checkpoint(self, count=1):
        self.wait_for(lambda: len(saved_steps()) >= count)

    def strike(self, fault):
        ask_for(fault)
        self.wait_for(Path("struck").exists)

    def ends(self, status):
        """Require this exit status and that no process is left, and give the output."""
        assert self.caller.wait() == status, f"Its status is {self.caller.returncode}."
        if status == -signal.SIGKILL:  # The others have to notice first.
            deadline = time.monotonic() + 60
            while self.processes() and time.monotonic() < deadline:
                time.sleep(0.05)
        assert not (left := self.processes()), f"Left running: {left}"
        return self.output


@contextmanager
def running(*overrides, command=None, environment=None):
    Path("recipe.yaml").write_text(RECIPE)
    run = Running(command or [*COMMAND, "recipe.yaml", *overrides], environment)
    try:
        yield run
    except BaseException:
        print(run.output)
        raise
    finally:
        run.signal_all(signal.SIGKILL)
        run.caller.wait()


def ask_for(fault):
    Path("struck").unlink(missing_ok=True)
    Path("fault").write_text(fault)


def logged_step():
    with suppress(FileNotFoundError, IndexError):
        whole_lines = Path("run/metrics.jsonl").read_text().split("\n")[:-1]
        return json.loads(whole_lines[-1])["step"]
    return 0


def saved_steps():
    manifests = Path("run/checkpoints").glob("step-*/manifest.json")
    with suppress(FileNotFoundError):  # One was pruned while they were being listed.
        return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests)
    return saved_steps()


def newest_checkpoint(folder="run"):
    damage = []
    checkpoint = CheckpointStore(RunFolder(folder), keep=1).latest(damage.append)
    assert damage == []
    return checkpoint


def _running(name, processes):
    return [process for process in processes if name in " ".join(process.cmdline())]
