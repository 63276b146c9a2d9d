# ruff: noqa: F811
import errno
import itertools
import math
import os
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from objectstore import folder  # noqa: F401

from xlatrain.errors import InputError, RunError
from xlatrain.runs import stored
from xlatrain.runs.checkpoints import BackgroundSaver, Checkpoint, CheckpointStore
from xlatrain.runs.folder import RunFolder


@pytest.fixture
def disk(tmp_path):
    return RunFolder(str(tmp_path / "run"))


def at(step, size=4):
    return Checkpoint(step, {"model/w": torch.full((size,), float(step))}, {"seen": step})


def saved(folder, *steps, keep=3, best=()):
    store = CheckpointStore(folder, keep)
    for step in steps:
        store.save(at(step), best=step in best)
    return store


def directory(step):
    return f"checkpoints/step-{step:09}"


def steps_in(folder):
    return sorted({int(name.split("/")[1][5:]) for name in folder.files("checkpoints")})


def best_step(folder):
    """The step that the newest checkpoint names as the best, which must be whole."""
    store = CheckpointStore(folder, 1)
    step = stored.read_manifest(folder, directory(store.latest(pytest.fail).step))["best_step"]
    return step and store.require(step).step


def damage(folder, step, kind):
    manifest, shard = folder.files(directory(step))
    name, spoil = {
        "flipped": (shard, lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        "cut": (shard, lambda data: data[:-1]),
        "missing": (shard, None),
        "empty manifest": (manifest, lambda data: b""),
        "edited manifest": (manifest, lambda data: data.replace(b'"seen": ', b'"seen": 1')),
        "newer": (manifest, lambda data: data.replace(b'"format": 3', b'"format": 4')),
    }[kind]
    if spoil is None:
        folder.remove(name)
    else:
        with folder.writing(name) as draft:
            draft.write_bytes(spoil(folder.read_bytes(name)))


def test_awkward_tensors_and_meta_come_back_exactly(folder, monkeypatch):
    monkeypatch.setattr(stored, "FILE_BYTES", 150)
    base = torch.arange(12.0).reshape(3, 4)
    tensors = {
        "model/a": base,
        "model/tied": base,
        "model/row": base[1],
        "model/transposed": base.T,
        "optimizer/step": torch.tensor(7),
        "optimizer/expanded": torch.ones(1).expand(50),
        "core3/mask": base > 3,
        "core3/half": base.bfloat16().requires_grad_(),
        "core3/empty": torch.zeros(0, 3),
    }
    meta = {"best": math.inf, "history": [{"loss": 0.1 + 0.2}], "seed": 2**64 - 1, "é": None}
    assert not CheckpointStore(folder, 1).has_any()
    CheckpointStore(folder, 1).save(Checkpoint(500, tensors, meta))

    store = CheckpointStore(folder, 1)
    loaded = store.latest(pytest.fail)
    assert store.has_any() and best_step(folder) is None
    assert (loaded.step, loaded.meta) == (500, meta)
    torch.testing.assert_close(loaded.tensors, tensors, rtol=0, atol=0)
    assert len(folder.files("checkpoints/step-000000500")) > 2


def with_records(step, count):
    records = [{"step": number, "loss": 1 / (number + 1)} for number in range(count)]
    return replace(at(step), records=records)


def test_a_long_runs_records_come_back_but_are_written_once(folder):
    store = CheckpointStore(folder, 2)
    for step, count in enumerate([1, 256, 257, 1500], 1):
        store.save(with_records(step, count))
        assert store.latest(pytest.fail).records == with_records(step, count).records
    blocks = folder.files("records")
    CheckpointStore(folder, 2).save(with_records(5, 1530))
    assert folder.files("records") == blocks and len(blocks) == 5
    assert len(stored.read_manifest(folder, directory(5))["records"]) == 250


def test_damaged_records_cost_no_checkpoint(disk):
    CheckpointStore(disk, 1).save(with_records(1, 600))
    disk.write_text(disk.files("records")[0], "[]")
    warnings = []
    loaded = CheckpointStore(disk, 1).latest(warnings.append)
    assert loaded.records == with_records(1, 600).records[256:] and "without 256" in warnings[0]
    CheckpointStore(disk, 1).save(replace(loaded, step=2))
    assert CheckpointStore(disk, 1).latest(pytest.fail).records == loaded.records


def test_the_last_few_and_the_best_are_kept_across_processes(folder):
    saved(folder, 1, 2, 3, keep=2, best=[1, 2])
    saved(folder, 4, 5, keep=2)
    assert steps_in(folder) == [2, 4, 5] and best_step(folder) == 2
    saved(folder, 6, keep=2, best=[6])
    saved(folder, 6, keep=2)
    assert steps_in(folder) == [5, 6] and best_step(folder) == 6
    assert len(folder.files(directory(6))) == 2


@pytest.mark.parametrize("kind", ["flipped", "cut", "missing", "empty manifest", "edited manifest"])
def test_damage_falls_back_and_never_pushes_out_a_good_one(folder, kind):
    saved(folder, 1, 2, best=[1, 2])
    damage(folder, 2, kind)
    warnings = []
    assert CheckpointStore(folder, 2).latest(warnings.append).meta == {"seen": 1}
    (warning,) = warnings
    assert "step-000000002 is damaged" in warning and "step 1" in warning
    saved(folder, 3, keep=2)
    assert steps_in(folder) == [1, 3] and best_step(folder) == 1


def test_an_unfinished_one_is_skipped_quietly_and_cleaned_up(folder):
    folder.write_text(f"{directory(9)}/tensors-0-000.safetensors", "half")
    store = CheckpointStore(folder, 3)
    assert not store.has_any() and store.latest(pytest.fail) is None
    store.save(at(1))
    assert steps_in(folder) == [1]


@pytest.mark.parametrize(("kind", "message"), [("cut", "No checkpoint is"), ("newer", "Upgrade")])
def test_unreadable_checkpoints_are_not_restarted_over(folder, kind, message):
    store = saved(folder, 1)
    damage(folder, 1, kind)
    assert store.has_any()
    with pytest.raises(InputError, match=message):
        store.latest(pytest.fail)


def test_a_read_error_is_not_damage(disk, monkeypatch, caplog):
    saved(disk, 1, 2)
    read = disk._fs.cat_file

    def flaky(path):
        if directory(2) in path and path.endswith(".safetensors"):
            raise OSError(errno.EIO, "Input/output error")
        return read(path)

    store = saved(disk, 3)
    monkeypatch.setattr(disk._fs, "cat_file", flaky)
    saved(disk, 4)
    assert steps_in(disk) == [1, 2, 3, 4] and "Input/output error" in caplog.text
    for step in (3, 4):
        disk.remove(directory(step))
    with pytest.raises(RunError, match="Input/output error"):
        store.latest(pytest.fail)


@pytest.mark.parametrize("step", [2, 3])
def test_every_moment_of_a_save_is_safe_to_be_killed_in(disk, tmp_path, monkeypatch, step):
    store = saved(disk, 1, 2, keep=1, best=[1])
    moments = []

    def with_snapshot(change):
        def changing(*args, **kwargs):
            moments.append(shutil.copytree(disk.location, tmp_path / str(len(moments))))
            return change(*args, **kwargs)

        return changing

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, with_snapshot(getattr(os, name)))
        store.save(at(step, size=9), best=True)

    outcomes = []
    for moment in moments:
        killed = RunFolder(str(moment))
        resumed = CheckpointStore(killed, 1)
        latest = resumed.latest(pytest.fail)
        outcomes.append((latest.step, len(latest.tensors["model/w"]), best_step(killed)))
        resumed.save(at(4), best=True)
        assert len(killed.files("checkpoints")) == 2
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [(2, 4, 1), (step, 9, step)]


OVER_THE_LIMIT = """
import resource, sys, torch
from xlatrain.runs.checkpoints import Checkpoint, CheckpointStore
from xlatrain.runs.folder import RunFolder
resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
CheckpointStore(RunFolder(sys.argv[1]), 1).save(Checkpoint(1, {"w": torch.ones(2**16)}, {}))
"""


def test_a_file_size_limit_leaves_the_same_step_whole(disk):
    store = saved(disk, 1, keep=1)
    before = disk.files("checkpoints")
    command = [sys.executable, "-B", "-c", OVER_THE_LIMIT, disk.location]
    stderr = subprocess.run(command, capture_output=True, text=True).stderr
    assert "RunError: The checkpoint of step 1 was not saved" in stderr
    assert "File too large" in stderr.splitlines()[-1]
    assert disk.files("checkpoints") == before
    assert store.latest(pytest.fail).meta == {"seen": 1}


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    yield RunFolder(str(tmp_path))
    subprocess.run(["umount", tmp_path], check=True)


def test_a_full_disk_leaves_the_last_one_whole(small_disk, monkeypatch):
    monkeypatch.setattr(stored, "FILE_BYTES", 1)
    store = saved(small_disk, 1, keep=1)
    with pytest.raises(RunError, match=r"earlier ones are untouched.*No space left"):
        store.save(Checkpoint(2, {name: torch.ones(100_000) for name in "abc"}, {}))
    assert steps_in(small_disk) == [1] and store.latest(pytest.fail).step == 1
    store.save(at(2))
    assert steps_in(small_disk) == [2]


def test_the_saver_returns_at_once_and_saves_one_at_a_time(folder):
    store = CheckpointStore(folder, 3)
    writing, go_on = threading.Event(), threading.Event()
    saver = BackgroundSaver(store, progress=lambda: (writing.set(), go_on.wait()))
    saver.submit(at(1), best=True)
    writing.wait()
    assert not store.has_any()
    go_on.set()
    saver.submit(at(2), best=False)
    assert folder.exists(f"{directory(1)}/manifest.json")
    saver.wait()
    assert (best_step(folder), store.latest(pytest.fail).step) == (1, 2)


def test_the_saver_raises_a_failure_once(disk):
    disk.write_text("checkpoints", "in the way")
    saver = BackgroundSaver(CheckpointStore(disk, 3))
    saver.submit(at(1), best=False)
    with pytest.raises(RunError, match="step 1 was not saved"):
        saver.submit(at(2), best=False)
    Path(disk.locate("checkpoints")).unlink()
    saver.submit(at(3), best=False)
    saver.wait()
    assert steps_in(disk) == [3]
