"""This core's device memory."""

import torch_xla.core.xla_model as xm

from xlatrain.xla.transfer import device


def device_memory() -> dict[str, int]:
    """Empty on a device that keeps no count, as the CPU does not."""
    try:
        found = xm.get_memory_info(device())
    except RuntimeError:
        return {}
    return {
        "device_memory_bytes": found["bytes_used"],
        "device_peak_bytes": found["peak_bytes_used"],
        "device_limit_bytes": found["bytes_limit"],
    }
