"""Many kills, and many runs in a row. SOAK_COUNT sets how many; `pytest -s` shows the report."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from harness import COMMAND, RECIPES, records, weights
from running import logged_step, running, saved_steps

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

KILLS = int(os.getenv("SOAK_COUNT", "50"))
RUNS = int(os.getenv("SOAK_COUNT", "20"))
KILLS_PER_RUN = 10
STEPS = 40 * min(KILLS, KILLS_PER_RUN)
# The model has dropout and BatchNorm, and the data is augmented on the host and on the device.
SOAK = [
    "cores=8",
    f"max_steps={STEPS}",
    "data.flip=true",
    "data.crop=0.25",
    "schedule=cosine",
    "log_every=2",
    "eval.every_steps=10",
    "checkpoint.every_steps=3",
    "checkpoint.best=true",
]


def unfinished_saves():
    """Newer than the last whole checkpoint, since one that is being pruned looks the same."""
    folders = Path("run/checkpoints").glob("step-*")
    steps = {int(folder.name.removeprefix("step-")) for folder in folders}
    return {step for step in steps if step > max(saved_steps(), default=0)}


def freeze_in_mid_save(run, dice):
    """A save takes milliseconds. The cores are held in one, and let go if it had just ended."""
    worker = run.worker()
    while True:
        run.wait_for(unfinished_saves, pause=0.001)
        time.sleep(dice.uniform(0, 0.005))
        worker.suspend()
        run.wait_for(lambda: worker.status() == psutil.STATUS_STOPPED)
        if unfinished_saves():
            return
        worker.resume()


def kill_once(victim, moment, dice):
    """Start or resume the run and kill it. Gives whether that cut a save short."""
    before, cut_before = max(saved_steps(), default=0), unfinished_saves()
    with running(*SOAK) as run:
        if moment == "compiling":
            run.wait_for(lambda: "Training" in run.output)  # And about to compile.
            time.sleep(dice.uniform(0, 1))
        else:
            # A new checkpoint shows that this process is training, and has swept old debris.
            run.wait_for(lambda: max(saved_steps(), default=0) > before)
            run.wait_for_step(logged_step() + dice.randrange(10))
            if moment == "saving":
                freeze_in_mid_save(run, dice)
            else:
                time.sleep(dice.uniform(0, 0.05))
        if victim == "group":
            run.signal_all(signal.SIGKILL)
        else:
            (run.caller if victim == "parent" else run.worker()).kill()
        run.ends(1 if victim == "worker" else -signal.SIGKILL)
    return bool(unfinished_saves() - cut_before)


def untimed(run_dir):
    measured = ("step", "epoch", "lr", "train_", "val_")
    return [{k: v for k, v in r.items() if k.startswith(measured)} for r in records(run_dir)]


def test_killed_runs_end_exactly_as_one_that_was_left_alone():
    with running(*SOAK, "output_dir=whole") as run:
        run.ends(0)
    assert [record["step"] for record in records("whole")] == list(range(2, STEPS + 1, 2))
    expected = {name: tensor.numpy().tobytes() for name, tensor in weights("whole").items()}

    dice, tally = random.Random(0), Counter()
    for kill in range(KILLS):
        victim = ("parent", "worker", "group")[kill % 3]
        moment = ("saving", "training", "saving", "compiling", "training")[kill % 5]
        was_saving = kill_once(victim, moment, dice)
        assert was_saving or moment != "saving"
        tally.update([f"of the {victim}", "in mid-save" if was_saving else f"while {moment}"])
        if (kill + 1) % KILLS_PER_RUN == 0 or kill + 1 == KILLS:
            with running(*SOAK) as run:
                assert "Resuming from step" in run.ends(0)
            assert {n: t.numpy().tobytes() for n, t in weights("run").items()} == expected
            assert untimed("run") == untimed("whole")
            Path("run").rename(f"after-{kill + 1}-kills")
    print(f"{KILLS} kills: {', '.join(f'{n} {what}' for what, n in sorted(tally.items()))}")


def test_runs_in_a_row_on_a_busy_machine_never_hang():
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        for number in range(RUNS):
            words = [RECIPES / "digits.yaml", "cores=8", "epochs=2", f"output_dir=run-{number}"]
            with running(command=[*COMMAND, *words, "device=cpu", "timeout=60"]) as run:
                run.ends(0)
            assert untimed(f"run-{number}") == untimed("run-0")
    finally:
        busy.kill()
        busy.wait()
