"""Loading TorchTPU over XLA's CPU plugin, to simulate it on a machine with no TPU."""

import ctypes
import importlib.metadata
import os
import sys
from functools import cache
from typing import Any

import torch

from xlatrain.tpu.environment import KEEP_NAN

# PJRT's C interface is a table of functions, each of which takes a pointer to a structure.
_Call = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_CREATE_CLIENT, _NUM_OUTPUTS, _OUTPUT_MEMORY_KINDS = 15, 49, 52
_KIND, _OPTION, _INT64 = b"device", b"cpu_device_count", 1
_HEADER = (("struct_size", ctypes.c_size_t), ("extension_start", ctypes.c_void_p))
# The plugin's own functions, by their place in the table.
_originals: dict[int, Any] = {}


class _Option(ctypes.Structure):
    """`PJRT_NamedValue`."""

    _fields_ = (
        *_HEADER,
        ("name", ctypes.c_char_p),
        ("name_size", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("value", ctypes.c_int64),
        ("value_size", ctypes.c_size_t),
    )


class _Creation(ctypes.Structure):
    """The start of `PJRT_Client_Create_Args`."""

    _fields_ = (*_HEADER, ("options", ctypes.POINTER(_Option)), ("count", ctypes.c_size_t))


class _Query(ctypes.Structure):
    """`PJRT_Executable_OutputMemoryKinds_Args`. That of `NumOutputs` is its first four fields."""

    _fields_ = (
        *_HEADER,
        ("executable", ctypes.c_void_p),
        ("num_outputs", ctypes.c_size_t),
        ("memory_kinds", ctypes.POINTER(ctypes.c_char_p)),
        ("memory_kind_sizes", ctypes.POINTER(ctypes.c_size_t)),
    )


def load_torch_tpu() -> None:
    """Call this in place of TorchTPU's own loader, which starts only where it finds a chip."""
    plugin = importlib.metadata.distribution("xla-cpu-pjrt")
    library = str(plugin.locate_file("xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"))
    os.environ.update(TPU_LIBRARY_PATH=library, TPU_SKIP_MDS_QUERY="1")
    os.environ["XLA_FLAGS"] = f"{KEEP_NAN} {os.getenv('XLA_FLAGS', '')}".strip()
    sys.modules["libtpu"] = None  # type: ignore[assignment]  # It would name its own library.

    get_api = ctypes.CDLL(library).GetPjrtApi
    get_api.restype = ctypes.POINTER(ctypes.c_void_p)
    table = get_api()
    _originals.update({place: _Call(table[place]) for place in (_CREATE_CLIENT, _NUM_OUTPUTS)})
    table[_CREATE_CLIENT] = ctypes.cast(_create_client, ctypes.c_void_p)
    table[_OUTPUT_MEMORY_KINDS] = ctypes.cast(_memory_kinds, ctypes.c_void_p)

    from torch_tpu import _loader
    from torch_tpu._internal.utils import hardware

    hardware.get_tpu_device_count = lambda: 1
    _loader.load()
    # TorchTPU's attention kernels run only on a chip.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch._C._set_sdp_use_overrideable(False)


@_Call
def _create_client(address: int) -> int | None:
    """With one device, as TorchTPU's process group requires. The plugin would make four."""
    option = _Option(ctypes.sizeof(_Option), None, _OPTION, len(_OPTION), _INT64, 1, 1)
    creation = _Creation.from_address(address)
    creation.options, creation.count = ctypes.pointer(option), 1
    return _originals[_CREATE_CLIENT](address)


@_Call
def _memory_kinds(address: int) -> None:
    """TorchTPU asks where each program's outputs lie, which the plugin cannot tell."""
    query = _Query.from_address(address)
    counting = _Query(ctypes.sizeof(_Query), None, query.executable)
    _originals[_NUM_OUTPUTS](ctypes.addressof(counting))
    query.num_outputs = counting.num_outputs
    query.memory_kinds, query.memory_kind_sizes = _answer(counting.num_outputs)


@cache
def _answer(count: int) -> tuple[Any, Any]:
    """Cached, as the caller keeps pointers into these."""
    kinds = (ctypes.c_char_p * count)(*[_KIND] * count)
    return kinds, (ctypes.c_size_t * count)(*[len(_KIND)] * count)
