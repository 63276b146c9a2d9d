"""The runtimes that can run a step, behind the protocols of `protocols.py`."""

import sys
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Literal

from xlatrain.errors import InputError

if TYPE_CHECKING:
    from xlatrain.backends.fixes.kernels import OpFixes
    from xlatrain.backends.protocols import Backend

# What one worker drives: each of the host's cores gets its own, one core runs alone, or one
# worker drives all of the host's cores as part of a mesh.
SpawnMode = Literal["each core", "one core", "mesh"]

# Each runtime's own package, with its folder here.
_FOLDERS = {"torch": "fx", "torch_xla": "xla", "torch_tpu": "torch_tpu"}


@cache
def load_backend(name: str = "torch_xla") -> "Backend":
    """Import the runtime that the recipe's `backend` calls `name`. This opens no device."""
    if name == "torch_xla":
        from xlatrain.backends.xla import backend

        return backend
    if name == "torch_tpu":
        from xlatrain.backends.torch_tpu.backend import TorchTpuBackend

        return TorchTpuBackend()
    if name != "torch":
        raise InputError(f"backend must be auto, torch_xla, torch_tpu or torch, not {name!r}.")
    from xlatrain.backends.fx.backend import TorchBackend, allow_capturable_optimizers

    allow_capturable_optimizers()
    return TorchBackend()


def loaded_runtime() -> str:
    """What `backend="auto"` means in the caller's process: the runtime that it has loaded."""
    if "torch_xla" in sys.modules:
        return "torch_xla"
    return "torch_tpu" if hasattr(sys.modules.get("torch"), "tpu") else "torch"


def loaded_op_fixes() -> dict[str, "OpFixes"]:
    """The fixes of each runtime that this process has imported, by the type of its device."""
    return _op_fixes(*filter(sys.modules.get, _FOLDERS))


@cache
def _op_fixes(*packages: str) -> dict[str, "OpFixes"]:
    found = (import_module(f"{__name__}.{_FOLDERS[name]}.op_fixes").FIXES for name in packages)
    return {fixes.device_type: fixes for fixes in found}
