# ruff: noqa: F811
import json
import math
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from objectstore import bucket, folder, free_ports, pointing_at  # noqa: F401

from xlatrain.errors import InputError, RunError
from xlatrain.runs import metrics_log
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.lock import hold
from xlatrain.runs.metrics_log import MetricsLog


def test_another_process_sees_each_write_at_once(folder):
    reader = pickle.loads(pickle.dumps(folder))
    assert not reader.exists("a/b.json") and reader.children("a") == []
    for value in ("naïve", "longer than before"):
        folder.write_json("a/b.json", {"value": value, "loss": math.nan})
        assert reader.read_json("a/b.json") == {"value": value, "loss": None}
        assert reader.children("a") == ["b.json"]
    with pytest.raises(FileNotFoundError):
        reader.read_text("missing")


def test_a_failed_write_replaces_and_publishes_nothing(folder):
    folder.write_text("old", "whole")
    for name in ("old", "new"):
        with pytest.raises(KeyboardInterrupt), folder.writing(name) as draft:
            draft.write_text("half")
            raise KeyboardInterrupt
    assert folder.children("") == ["old"]
    assert folder.read_text("old") == "whole"


def test_trees_are_put_and_removed_by_their_literal_names(folder, tmp_path):
    (tmp_path / "tree/deep").mkdir(parents=True)
    (tmp_path / "tree/deep/é b").write_text("leaf")
    (tmp_path / "tree/empty").touch()
    for name in ("t[1]", "t1", "t1"):
        folder.put(tmp_path / "tree", name)
    assert folder.read_text("t[1]/deep/é b") == "leaf"
    folder.remove("t[1]")
    assert folder.files("t[1]") == []
    assert folder.files("t1") == ["t1/deep/é b", "t1/empty"]


def test_removed_files_are_emptied_for_a_trash_but_links_keep_their_bytes(tmp_path):
    folder = RunFolder(str(tmp_path / "run"))
    for name in ("old/shard", "old/backed-up", "kept"):
        folder.write_text(name, "weights")
    (tmp_path / "backup").hardlink_to(folder.locate("old/backed-up"))
    Path(folder.locate("old/link")).symlink_to(folder.locate("kept"))
    with Path(folder.locate("old/shard")).open() as in_the_trash:
        folder.remove("old")
        assert in_the_trash.read() == ""
    assert folder.children("") == ["kept"]
    assert (tmp_path / "backup").read_text() == folder.read_text("kept") == "weights"


def test_small_files_make_no_folder_and_signs_of_life_no_new_file(tmp_path, monkeypatch):
    folder = RunFolder(str(tmp_path))
    monkeypatch.setattr(os, "mkdir", pytest.fail)
    folder.write_json("summary.json", {})
    folder.renew_json("live.json", {"activity": "compiling"})
    with (tmp_path / "live.json").open() as first:
        folder.renew_json("live.json", {"step": 1})
        assert json.load(first) == {"step": 1}


def test_claim_says_whether_it_was_a_run(folder):
    folder.write_text("notes.txt", "mine")
    assert folder.claim() is False
    folder.write_text("recipe.yaml", "epochs: 1")
    assert folder.claim() is True
    folder.write_json("run.json", {"format": 2})
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        folder.claim()


@pytest.mark.parametrize("name", ["recipe.yaml", "run.json", "checkpoints/epoch/1.pt"])
def test_claim_refuses_foreign_files(folder, name):
    folder.write_text(name, '{"mine": 1}')
    with pytest.raises(InputError, match=f"overwrite {name.split('/')[0]}"):
        folder.claim()
    assert folder.read_text(name) == '{"mine": 1}'
    assert folder.children("") == [name.split("/")[0]]


def test_a_file_is_no_folder(folder):
    folder.write_text("file", "mine")
    with pytest.raises(InputError, match="is a file"):
        RunFolder(folder.locate("file")).claim()


@pytest.mark.parametrize("bucket", ["moto"], indirect=True)  # SeaweedFS makes missing buckets.
def test_an_unwritable_location_is_bad_input(tmp_path, bucket):
    (tmp_path / "file").touch()
    for location in (str(tmp_path / "file/run"), "s3://no-such-bucket/run"):
        with pytest.raises(InputError, match="another output_dir"):
            RunFolder(location).claim()
        with pytest.raises(InputError, match="another output_dir"), hold(RunFolder(location)):
            pass


def test_a_store_out_of_reach_does_not_look_empty(monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with pointing_at(f"http://127.0.0.1:{free_ports(1)[0]}"):
        away = RunFolder("s3://runs/away")
        for read in (away.exists, away.children, away.read_text):
            with pytest.raises(RunError, match="Could not read s3://runs/away/x"):
                read("x")


def test_a_missing_backend_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(InputError, match="pip install gcsfs"):
        RunFolder("gs://bucket/run")
    with pytest.raises(InputError, match="unknown protocol 'sg'"):
        RunFolder("sg://bucket/run")


def test_local_locations_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for spelling in ("out", "./out/", "~/out", f"file://{tmp_path}/out"):
        assert RunFolder(spelling).location == str(tmp_path / "out")


def test_fresh_folders_are_unique(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        made = {Path(each.location) for each in pool.map(RunFolder.fresh, ["../my:Net"] * 32)}
    assert len(made) == 32 and made == set((tmp_path / "runs").iterdir())


def logged(folder):
    lines = folder.read_text("metrics.jsonl").splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def test_metrics_continue_from_a_checkpoints_history(folder):
    folder.write_text("metrics.jsonl", '{"step": 1}\n{"step": 2}\n{"ste')
    log = MetricsLog(folder)
    log.reset([{"step": 1}])
    log.append([{"step": 2, "loss": math.inf}])
    log.append([{"step": 3, "each": [math.nan, 0.1]}])
    log.flush()
    later = MetricsLog(folder)
    later.append([{"step": 4}])
    later.flush()
    assert logged(folder) == [
        {"step": 1},
        {"step": 2, "loss": None},
        {"step": 3, "each": [None, 0.1]},
        {"step": 4},
    ]


def test_metrics_uploads_are_spaced_out(bucket, monkeypatch):
    monkeypatch.setattr(metrics_log, "UPLOAD_SECONDS", 3600)
    log = MetricsLog(bucket)
    for step in range(5):
        log.append([{"step": step}])
    assert logged(bucket) == [{"step": 0}]
    log.flush()
    assert logged(bucket) == [{"step": step} for step in range(5)]


@pytest.mark.cold
def test_the_callers_side_imports_no_torch(tmp_path):
    script = """
import sys
from xlatrain.runs import checkpoints
from xlatrain.runs import folder
from xlatrain.runs import lock
from xlatrain.runs import metrics_log
from xlatrain.runs import resuming
from xlatrain.runs import weights
assert not checkpoints.CheckpointStore(folder.RunFolder("run"), keep=1).has_any()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
