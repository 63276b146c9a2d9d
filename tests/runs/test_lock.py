# ruff: noqa: F811
import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict

import pytest
from objectstore import bucket, folder  # noqa: F401

from xlatrain.errors import InputError, RunError
from xlatrain.runs import lease
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.lock import hold

HOLDER = """
import os, sys
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.lock import hold
folder = RunFolder(sys.argv[1])
with hold(folder), folder.writing("model.safetensors") if folder.is_local else open(os.devnull):
    if not folder.is_local or os.fork() == 0:  # A forked child outlives the holder.
        print("held", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


@contextmanager
def holder(folder):
    command = [sys.executable, "-c", HOLDER, folder.location]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"held\n"
        yield process


def plant_lease(folder, **changes):
    folder.write_json(f"{lease.LEASES}/other.json", asdict(lease.Holder.this_process()) | changes)


def test_a_second_run_is_refused_until_the_first_is_killed(folder):
    with holder(folder) as first:
        named = f"host {socket.gethostname()}, pid {first.pid}"
        with pytest.raises(InputError, match=named), hold(folder):
            pass
        first.send_signal(signal.SIGKILL)
        first.wait()
        with hold(folder):
            assert not [name for name in folder.children("") if "draft" in name]


def test_one_of_several_simultaneous_runs_wins(folder):
    everyone = threading.Barrier(3)

    def run(_):
        everyone.wait()
        try:
            with hold(RunFolder(folder.location)):
                everyone.wait()
                return True
        except InputError:
            everyone.wait()
            return False

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(run, range(3))) == 1


def test_a_runs_own_error_passes_through_and_frees_the_folder(folder):
    for _ in range(2):
        with pytest.raises(RunError, match=r"^mine$"), hold(folder):
            raise RunError("mine")


def test_a_mount_without_flock_is_still_locked(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    drive = RunFolder(str(tmp_path))
    with hold(drive), pytest.raises(InputError, match=f"pid {os.getpid()}"), hold(drive):
        pass
    assert drive.files(lease.LEASES) == []


@pytest.mark.parametrize("elsewhere", [{"host": "tpu-7"}, {"pid_space": "another container"}])
def test_another_hosts_lease_holds_until_it_expires(bucket, elsewhere):
    plant_lease(bucket, **elsewhere)
    with pytest.raises(InputError, match=r"expires in \d+ s"), hold(bucket):
        pass
    plant_lease(bucket, **elsewhere, renewed=time.time() - lease.EXPIRY_SECONDS)
    with hold(bucket):
        assert "other.json" not in bucket.children(lease.LEASES)


def test_a_reused_pid_is_not_the_holder(bucket):
    plant_lease(bucket, started=-1.0)
    with hold(bucket):
        assert "other.json" not in bucket.children(lease.LEASES)


def test_a_lease_is_renewed_and_its_loss_is_noticed(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    with hold(bucket) as check:
        (name,) = bucket.files(lease.LEASES)
        first = bucket.read_json(name)["renewed"]
        while bucket.read_json(name)["renewed"] == first:
            check()
        with pytest.raises(RunError, match="took over"):
            while True:
                bucket.remove(name)
                check()
