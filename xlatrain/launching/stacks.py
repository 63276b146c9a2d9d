"""Where each core of a stalled run is. Its processes print their threads' stacks on SIGUSR1."""

import os
import re
import signal
import time
from collections import defaultdict
from contextlib import suppress

import psutil

from xlatrain.launching.processes import Processes
from xlatrain.worker.events import Output

_THREAD = re.compile(r"hread 0x([0-9a-f]+).*\n((?:  .*\n)+)")
# The main thread is printed last, and every process of a run began as `python -c`.
_LAST_FRAME = 'File "<string>", line 1 in <module>'
_ANSWER_SECONDS = 3.0
_THREAD_START = re.compile(
    r'.*/(threading|futures/thread)\.py", line \d+ in (run|_bootstrap.*|_worker)\n'
)
# Other threads and loader processes matter only while they are reading data or saving.
_AT_WORK = re.compile(
    r"xlatrain/(data/loading/(batches\.py|readers\.py.* in _examples\n)"
    r"|runs/checkpoints\.py.* in _save\n)"
)


def collect_stacks(processes: Processes, cores: dict[int, dict[int, int]]) -> str:
    """The stacks of the cores and of busy loaders, with each distinct one shown once.

    `cores` maps each process id and thread id to a core's ordinal.
    """
    owners: dict[str, list[str]] = defaultdict(list)
    for pid, ordinals in (cores or {processes.launcher_pid: {}}).items():
        stacks = _stacks_of(processes, pid)
        for thread, ordinal in sorted(ordinals.items(), key=lambda item: item[1]):
            owners[stacks.pop(thread, "  Its process did not answer.\n")].append(f"core {ordinal}")
        for stack in stacks.values():
            if not cores or _AT_WORK.search(stack):
                owners[stack].append("a background thread")
    for pid in _loaders(processes):
        for stack in filter(_AT_WORK.search, _stacks_of(processes, pid).values()):
            owners[stack].append("a loader process")
    return "".join(
        f"\nStack of {', '.join(dict.fromkeys(names))} (most recent call first):\n{stack}"
        for stack, names in owners.items()
    )


def _stacks_of(processes: Processes, pid: int) -> dict[int, str]:
    """A process's stacks by thread id. Processes share a pipe, so one is asked at a time."""
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGUSR1)
    text, deadline = "", time.monotonic() + _ANSWER_SECONDS
    while _LAST_FRAME not in text and time.monotonic() < deadline:
        events = processes.next_events(0.1)
        text += "".join(event.text for event, _ in events if isinstance(event, Output))
    found = _THREAD.findall(_THREAD_START.sub("", text))
    return {int(thread, 16): stack for thread, stack in found}


def _loaders(processes: Processes) -> list[int]:
    """The children of a fork server, which have its command line."""
    parents = {}
    for process in processes.members():
        with suppress(psutil.Error):
            if "multiprocessing.forkserver" in " ".join(process.cmdline()):
                parents[process.pid] = process.ppid()
    return [pid for pid, parent in parents.items() if parent in parents]
