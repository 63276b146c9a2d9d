"""Makes a Python process see the TPU that `chips.PlayedTPU` describes.

xlatrain and torch_xla's Python take their TPU paths, so `xmp.spawn` forks a process for each chip.
Only below them is it a pretence: the C++ runtime opens the CPU, and collectives are a custom call,
inside the real programs, that adds over sockets.
"""

import ctypes
import os
import socket
import struct
import sys
import time
from pathlib import Path

from xlatrain.tpu import chips

BUILD = Path(os.environ["FAKE_TPU_BUILD"])
DEVICES = Path(os.environ["FAKE_TPU_DEVICES"])
TARGET = "fake_sum"


def fake_in_the_launcher():
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr
    from torch_xla._internal import tpu

    os.putenv("PJRT_DEVICE", "CPU")  # For C++ alone: Python reads os.environ.
    os.putenv("CPU_NUM_DEVICES", "1")
    library = ctypes.CDLL(str(BUILD / "sum.so"))
    register(library.sum_over_processes)
    on_host, host = len(chips.find_chips()), int(os.environ["TPU_WORKER_ID"])
    hosts = len(os.environ["TPU_WORKER_HOSTNAMES"].split(","))

    def join_the_other_chips():
        # As with real wiring, a host's ordinals are not in a row, and 0 is not its first chip.
        chip = int(os.environ["PJRT_LOCAL_PROCESS_RANK"])
        xr._WORLD_SIZE, xr._ORDINAL = hosts * on_host, (on_host - 1 - chip) * hosts + host
        lines = connect(xr._ORDINAL, xr._WORLD_SIZE)
        (ctypes.c_int * 64).in_dll(library, "lines")[: len(lines)] = lines
        ctypes.c_int.in_dll(library, "line_count").value = len(lines)
        ctypes.c_int.in_dll(library, "is_hub").value = xr._ORDINAL == 0

    tpu.num_available_chips = lambda: on_host
    xr._init_world_size_ordinal = join_the_other_chips
    xm.all_reduce, xm.all_gather = all_reduce, all_gather


def register(function):
    """torch_xla's Python offers this for GPUs only, so XLA's own functions are called."""
    mapped = (
        line for line in Path("/proc/self/maps").read_text().splitlines() if "/_XLAC." in line
    )
    base = int(next(mapped).partition("-")[0], 16)
    find, add = (base + int(offset, 16) for offset in (BUILD / "offsets").read_text().split())
    registry = ctypes.CFUNCTYPE(ctypes.c_void_p)(find)()
    name, platform = cpp_string(TARGET), cpp_string("Host")
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(add)(registry, name, function, platform)


def cpp_string(text):
    """A short std::string holds a pointer to its own buffer, a length, and that buffer."""
    string = ctypes.create_string_buffer(32)
    struct.pack_into("PN16s", string, 0, ctypes.addressof(string) + 16, len(text), text.encode())
    return string


def connect(ordinal, count):
    """Descriptors: for ordinal 0 one to each other, in their order; for those, one to it."""
    address = "\0" + os.environ["FAKE_TPU_ADDRESS"]
    with socket.socket(socket.AF_UNIX) as line:
        if ordinal:
            while line.connect_ex(address):
                time.sleep(0.01)
            line.send(bytes([ordinal]))
            return [line.detach()]
        line.bind(address)
        line.listen(count)
        others = [line.accept()[0] for _ in range(count - 1)]
        return [other.detach() for other in sorted(others, key=lambda other: other.recv(1))]


def total_of(values):
    import _XLAC
    import torch

    count = torch.full((), len(values), dtype=torch.int32, device=values.device)
    shapes, dtypes = [list(values.shape)], [torch.float32]
    return _XLAC._xla_custom_call([count, values], TARGET, shapes, dtypes, False, "", 2, {})[0]


def all_reduce(reduce_type, inputs, scale=1.0, groups=None, pin_layout=True):
    """As `xm.all_reduce`: a list changes in place, and a lone tensor does not."""
    import torch

    assert (reduce_type, groups or None) == ("sum", None), "Only a sum over all chips is faked."
    if isinstance(inputs, torch.Tensor):
        return all_reduce(reduce_type, [inputs.clone()], scale)[0]
    total = total_of(torch.cat([tensor.flatten().float() for tensor in inputs])) * scale
    for tensor, part in zip(inputs, total.split([t.numel() for t in inputs]), strict=True):
        tensor.copy_(part.view_as(tensor))
    return inputs


def all_gather(value):
    import torch
    import torch_xla.runtime as xr

    parts = [value * (ordinal == xr.global_ordinal()) for ordinal in range(xr.world_size())]
    return all_reduce("sum", torch.cat(parts))


chips.find_chips.__defaults__ = (DEVICES,)
if os.getenv("PJRT_DEVICE") == "TPU" and "xlatrain.launcher" in " ".join(sys.orig_argv):
    fake_in_the_launcher()
