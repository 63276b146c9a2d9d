"""All the checks of this machine, cheapest first."""

import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from xlatrain.doctor.holders import examine_chips
from xlatrain.doctor.packages import examine_packages
from xlatrain.doctor.rig import Rig, try_all_reduce
from xlatrain.doctor.settings import examine_settings
from xlatrain.doctor.verdicts import Check, Verdict
from xlatrain.errors import RunError
from xlatrain.reporting.wording import describe_bytes
from xlatrain.tpu.chips import Chip, count_hosts
from xlatrain.tpu.runtimes import choose_backend

Trial = Callable[[Rig], Verdict]
# TorchTPU takes one CPU device, and each of PyTorch's cores is a process.
_CPU_CORES = {"torch_tpu": 1, "torch": 2}


def examine_host(chips: list[Chip], full: bool) -> Iterator[Check]:
    device, can_run = "tpu" if chips else "cpu", True
    for check in chain(
        [_machine()], examine_chips(chips), examine_settings(os.environ), examine_packages(chips)
    ):
        can_run &= check.status != "error"
        yield check
    if not can_run:
        yield Check("all-reduce", "warning", "Not tried, because of the errors above.")
        return
    # On the CPU, as many as a TPU host has, or the fewest that have an all-reduce.
    cores = sum(chip.cores for chip in chips) or (8 if full else 2)
    if (backend := choose_backend("auto", chips)) != "torch_xla" and not chips:
        cores = _CPU_CORES[backend]
    if chips and (hosts := count_hosts()) > 1:
        text = f"This is one of {hosts} hosts, whose cores start only together. Trying just one."
        yield Check("pod", "warning", text)
        cores = 1
    with TemporaryDirectory(prefix="xlatrain-doctor-") as folder:
        rig = Rig(backend, device, cores, Path(folder))
        yield (first := _attempt("all-reduce", try_all_reduce, rig))
        if full and first.status == "error":
            yield Check("full", "warning", "Not tried, because of the error above.")
        elif full:
            for topic, trial in _longer_trials().items():
                if topic != "fsdp" or cores > 1:
                    yield _attempt(topic, trial, rig)


def _longer_trials() -> dict[str, Trial]:
    # They import torch, which is known to work only by now.
    from xlatrain.doctor.full import try_agreement, try_attention, try_resuming, try_speed

    return {
        "agreement": try_agreement,
        "fsdp": partial(try_agreement, parallel="fsdp"),
        "attention": try_attention,
        "resume": try_resuming,
        "speed": try_speed,
    }


def _attempt(topic: str, trial: Trial, rig: Rig) -> Check:
    try:
        return Check(topic, *trial(rig))
    except RunError as error:
        return Check(topic, "error", str(error))


def _machine() -> Check:
    memory = describe_bytes(psutil.virtual_memory().total)
    return Check("machine", "ok", f"{platform.platform()}, {os.cpu_count()} CPUs, {memory}")
