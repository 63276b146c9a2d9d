"""Starting the cores, and what torch_xla knows about them."""

import logging
import os
import traceback
from collections.abc import Callable

import torch
import torch_xla.backends
import torch_xla.debug.profiler as xp
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from xlatrain.backends import SpawnMode
from xlatrain.backends.protocols import Place
from xlatrain.errors import RUNTIME_DID_NOT_START

PLANNING = "XLATRAIN_LOWERS_FOR_TPU"

_initialize = pjrt.initialize_multiprocess


def spawn(map_fn: Callable[[int], None], mode: SpawnMode) -> None:
    """Run `map_fn` on every core of this host, on just one, or under SPMD once for all.

    Forking is safe in a process that has not opened a device, and saves importing torch again.
    """
    prepare_process()
    if mode == "mesh":
        xr.use_spmd()
        map_fn(xr.process_index())
    else:
        pjrt.initialize_multiprocess = _initialize_or_exit
        xmp.spawn(map_fn, nprocs=1 if mode == "one core" else None, start_method="fork")


def prepare_process() -> None:
    """Restore PyTorch's GRU and keep JAX from loading, in a process that is xlatrain's own."""
    # It swaps in a GRU of its own, which cannot be replayed or run on the CPU.
    torch.nn.GRU = torch.nn.modules.rnn.GRU  # type: ignore[misc]
    # ParallelLoader would spend seconds importing JAX, just to name its threads' work.
    xp.maybe_get_jax = lambda **_: None


def _initialize_or_exit(local_rank: int, local_world_size: int) -> None:
    """Open this process's chip or exit. `xmp.spawn` would hold the error while the rest wait."""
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


def cpu_threads() -> int:
    """One: the host does little in a step, and OpenMP's idle threads would spin on XLA's CPUs."""
    return 1


def multiplies_in_bf16() -> bool:
    """Whether products of fp32 values are only that precise, as by default on a TPU."""
    return not lowers_for_cpu() and torch_xla.backends.get_mat_mul_precision() == "default"


def lowers_for_cpu() -> bool:
    """Whether graphs are compiled for the CPU. A plan traces on the CPU, but for a TPU."""
    return xr.device_type() == "CPU" and not is_planning()


def is_planning() -> bool:
    return bool(os.getenv(PLANNING))


def is_sharded() -> bool:
    """Whether one program runs over many cores. A plan uses SPMD even where a run would not."""
    return xr.is_spmd() and not is_planning() and xr.global_runtime_device_count() > 1


def set_matmul_precision(precision: str) -> None:
    if precision != "default":
        logging.getLogger("torch_xla.backends").setLevel(logging.ERROR)  # It warns on every core.
        torch_xla.backends.set_mat_mul_precision(precision)
