"""Runs that meet an exception, a NaN, a bad disk or a bad server."""

import re
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
from datafiles import serve, write_cifar
from harness import COMMAND, records, summary
from running import ask_for, newest_checkpoint, running, saved_steps

CIFAR = "cifar-10-python.tar.gz"


def test_an_exception_on_one_core_ends_the_run_with_its_traceback():
    with running("loss=faulty:loss_that_fails_on_core_one", "timeout=null") as run:
        output = run.ends(1)
    assert 'raise ZeroDivisionError("only here")' in output
    assert output.count("Traceback") == 1


@pytest.mark.parametrize("workers", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_an_exception_in_the_data_ends_the_run_with_its_traceback(workers):
    ask_for("raise in data")
    with running(f"num_workers={workers}", "timeout=null") as run:
        output = run.ends(1)
    assert 'raise KeyError("this example is broken")' in output
    assert ("in DataLoader worker process" in output) == bool(workers)


def test_a_nan_spares_good_checkpoints_and_a_damaged_one_is_passed_over():
    with running("checkpoint.every_steps=1", "checkpoint.keep=1000") as run:
        run.wait_for_checkpoint(count=2)
        good = {path: path.read_bytes() for path in Path("run").glob("*/step-000000001/*.*")}
        ask_for("nan")
        output = run.ends(1)
    bad_step = int(re.search(r"The loss became nan at step (\d+)", output)[1])
    assert saved_steps() == list(range(1, bad_step))
    assert good
    assert all(path.read_bytes() == saved for path, saved in good.items())
    assert all(tensor.isfinite().all() for tensor in newest_checkpoint().tensors.values())
    assert not Path("run/model.safetensors").exists()
    losses = [record["train_loss"] for record in records("run")]

    (shard,) = Path(f"run/checkpoints/step-{bad_step - 1:09}").glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-100])
    ask_for("nothing")
    with running() as run:
        run.wait_for_step(bad_step + 1)
        run.caller.terminate()
        assert re.search(rf"is damaged.* Falling back to step {bad_step - 2}\.", run.ends(143))
    assert summary("run")["resumed_from_step"] == bad_step - 2
    assert [record["train_loss"] for record in records("run")][: len(losses)] == losses


def test_a_checkpoint_that_cannot_be_written_leaves_the_last_one_whole():
    with running("checkpoint.keep=1") as run:
        run.wait_for_checkpoint()
        run.worker().rlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        output = run.ends(1)
    step = int(re.search(r"The checkpoint of step (\d+) was not saved", output)[1])
    assert newest_checkpoint().step == step - 4
    assert "Traceback" not in output


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole():
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=4m none disk"
    Path("disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*private, mount]).returncode:
        pytest.skip("This machine does not let a test mount a small disk of its own.")
    script = f'{mount}; "$@"; status=$?; cp -r disk/run run; exit $status'
    with running(
        command=[*private, script, "-", *COMMAND, "recipe.yaml", "output_dir=disk/run"]
    ) as run:
        inside = Path(f"/proc/{run.caller.pid}/cwd")
        run.wait_for(lambda: inside.joinpath("disk/run/checkpoints/step-000000008").exists())
        ask_for("fill the disk")
        output = run.ends(1)
    assert "No space left on device" in output
    assert "Traceback" not in output
    assert newest_checkpoint().step >= 4


def downloading(server, *overrides):
    cifar = ["model=mlp", "data.name=cifar10", f"data.url={server.url}", "cores=8", "max_steps=1"]
    return running(*cifar, *overrides)


@pytest.mark.parametrize(
    ("faults", "reason"),
    [([404], "answered 404"), pytest.param(["cut"] * 4, "cut off", marks=pytest.mark.slow)],
)
def test_a_failed_download_ends_all_cores_and_leaves_no_file(faults, reason):
    write_cifar("site")
    with serve("site", faults) as server, downloading(server) as run:
        output = run.ends(2)
    assert re.search(f"Could not download {server.url}/{CIFAR}: .*{reason}", output)
    assert "Traceback" not in output
    assert server.requests == {CIFAR: len(faults)}
    assert [path for path in Path("data").rglob("*.*") if path.suffix != ".lock"] == []


@pytest.mark.slow
def test_all_cores_wait_for_a_download_that_outlasts_the_timeout():
    write_cifar("site")
    with serve("site", seconds=30) as server, downloading(server, "timeout=10") as run:
        run.ends(0)
    assert server.requests == {CIFAR: 1}
    assert (summary("run")["cores"], summary("run")["train_examples"]) == (8, 50)
