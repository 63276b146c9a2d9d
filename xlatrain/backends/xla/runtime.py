"""Starting the cores, and what torch_xla knows about them."""

import logging
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import torch_xla.backends
import torch_xla.debug.metrics as met
import torch_xla.debug.profiler as xp
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla._internal import pjrt, tpu

from xlatrain.backends.xla.transfer import XLAC
from xlatrain.worker.job import RUNTIME_DID_NOT_START, Hardware

PLANNING = "XLATRAIN_LOWERS_FOR_TPU"

_initialize = pjrt.initialize_multiprocess


@dataclass(frozen=True)
class Place:
    """Among all that run `map_fn`: one for each core, or under SPMD one for each host."""

    ordinal: int
    count: int
    cores: int
    device: str


def spawn(map_fn: Callable[[int], None], hardware: Hardware) -> None:
    """Run `map_fn` on every core of this host, on just one, or under SPMD once for all.

    Forking is safe in a process that has not opened a device, and saves importing torch again.
    """
    if hardware.is_spmd:
        xr.use_spmd()
        map_fn(xr.process_index())
    else:
        pjrt.initialize_multiprocess = _initialize_or_exit
        xmp.spawn(map_fn, nprocs=1 if hardware.one_of_many else None, start_method="fork")


def _initialize_or_exit(local_rank: int, local_world_size: int) -> None:
    """If one chip is busy, `xmp.spawn` keeps the error until the others, who wait for it, end."""
    try:
        _initialize(local_rank, local_world_size)
    except Exception:
        traceback.print_exc()
        os._exit(RUNTIME_DID_NOT_START)


def place() -> Place:
    device = xr.device_type().lower()
    if xr.is_spmd():
        cores = xr.global_runtime_device_count()
        return Place(xr.process_index(), xr.process_count(), cores, device)
    return Place(xr.global_ordinal(), xr.world_size(), xr.world_size(), device)


def lowers_for_cpu() -> bool:
    """Not in a plan, which traces on the CPU for a TPU."""
    return xr.device_type() == "CPU" and not os.getenv(PLANNING)


def cores_of_process() -> list[int]:
    """Their ordinals, in the order in which sharded tensors list their pieces."""
    return [int(name.split(":")[1]) for name in XLAC._xla_get_runtime_devices()]


def host_address() -> str:
    """How a pod's other hosts reach this one. Only on a TPU: it may ask the metadata server."""
    # From the environment, `tpu.worker_id` would by now give this process's number in the pod.
    worker = os.environ["TPU_WORKER_ID"] if os.getenv("TPU_SKIP_MDS_QUERY") else tpu.worker_id()
    return tpu.get_worker_ips()[int(worker)]


def set_matmul_precision(precision: str) -> None:
    if precision != "default":
        logging.getLogger("torch_xla.backends").setLevel(logging.ERROR)  # It warns on every core.
        torch_xla.backends.set_mat_mul_precision(precision)


def compiles() -> tuple[int, float]:
    """How many programs this process has compiled, and in how many seconds."""
    count, nanoseconds, _ = met.metric_data("CompileTime") or (0, 0.0, ())
    return count, nanoseconds / 1e9


def host_reads() -> int:
    """How many times this process has read from a device, CPU fallbacks included."""
    return (met.metric_data("TransferFromDeviceTime") or (0,))[0]


def fallbacks() -> dict[str, int]:
    """How many times each operation that XLA cannot lower has run on the CPU."""
    names = set(met.executed_fallback_ops()) - {"aten::_local_scalar_dense"}
    return {name: met.counter_value(name) for name in names}


def start_profile(folder: str) -> None:
    xp.start_trace(folder)


def stop_profile() -> None:
    xp.stop_trace()
