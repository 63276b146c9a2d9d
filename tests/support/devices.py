"""Running a function where it can use XLA's CPU device, which pytest's own process never opens."""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from functools import partial
from pathlib import Path

import cloudpickle

from xlatrain import pickling
from xlatrain.tpu.environment import worker_environment

_failing = threading.Lock()
_CHILD = """
import os, pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
import devices
devices._answer(sys.argv[1])
os._exit(0)
"""


def on_device(function, *arguments, devices=1, environment=None):
    """`function(*arguments)` in a fresh process with so many devices. Return CPU tensors only."""
    with tempfile.NamedTemporaryFile() as file:
        done = subprocess.run(
            [sys.executable, "-u", "-P", "-c", _CHILD, file.name],
            input=pickle.dumps(sys.path) + pickling.dumps(partial(function, *arguments)),
            env=worker_environment("cpu", devices) | (environment or {}),
        )
        assert done.returncode == 0, f"The process ended with status {done.returncode}."
        result, error = pickle.load(file)
    if error:
        raise error
    return result


def on_cores(cores, function, *arguments):
    """The result on each of so many cores, by ordinal. They are threads, as under `xmp.spawn`."""
    return on_device(_on_each_core, partial(function, *arguments), devices=cores)


def _on_each_core(function):
    from torch_xla._internal import pjrt

    # A core that raised would leave the others waiting, so its error is the whole answer.
    guarded = partial(_or_end, function, sys.argv[1])
    results = pjrt._run_thread_per_device(0, 1, guarded, pjrt.initialize_multiprocess)
    return [results[ordinal] for ordinal in sorted(results)]


def _answer(file):
    result = _or_end(lambda: pickle.load(sys.stdin.buffer)(), file)
    Path(file).write_bytes(cloudpickle.dumps((result, None)))


def _or_end(function, file):
    try:
        return function()
    except BaseException as error:
        _failing.acquire()
        text = traceback.format_exc()
        try:
            sent = pickle.loads(cloudpickle.dumps(error))
        except Exception:
            sent = RuntimeError(repr(error))
        sent.add_note(text)
        Path(file).write_bytes(cloudpickle.dumps((None, sent)))
        os._exit(0)
