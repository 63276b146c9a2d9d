"""The `Profiler` of PyTorch/XLA: memory, compiles and profiles."""

import math
import re

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.debug.profiler as xp
import torch_xla.runtime as xr

from xlatrain.backends.xla.transfer import XLAC, device
from xlatrain.trees import Tensors


def bytes_on_core(tensors: Tensors) -> int:
    """Add up one shard of each tensor, by the sharding that XLA reports for it."""
    total = 0
    for tensor, text in zip(tensors, XLAC._get_xla_sharding_specs(tensors), strict=True):
        found = re.search(r"devices=\[([\d,]+)", text)
        parts = map(int, found[1].split(",")) if found else [1] * tensor.ndim
        shard = (-(-size // count) for size, count in zip(tensor.shape, parts, strict=False))
        total += math.prod(shard) * tensor.element_size()
    return total


def device_memory() -> dict[str, int]:
    """Empty on a device that keeps no count, as the CPU and SPMD's virtual one do not."""
    if xr.device_type() == "CPU" or xr.is_spmd():
        return {}
    try:
        found = xm.get_memory_info(device())
    except RuntimeError:
        return {}
    return {
        "device_memory_bytes": found["bytes_used"],
        "device_peak_bytes": found["peak_bytes_used"],
        "device_limit_bytes": found["bytes_limit"],
    }


def compiles() -> tuple[int, float]:
    """How many programs this process has compiled, and in how many seconds."""
    count, nanoseconds, _ = met.metric_data("CompileTime") or (0, 0.0, ())
    return count, nanoseconds / 1e9


def start_profile(folder: str) -> None:
    xp.start_trace(folder)


def stop_profile() -> None:
    xp.stop_trace()
