"""Which back end runs a job, going by what is installed. Imports neither torch nor a runtime."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from xlatrain.errors import InputError
from xlatrain.tpu.chips import Chip

BackendName = Literal["torch_xla", "torch_tpu", "torch"]

TITLES: dict[BackendName, str] = {
    "torch_xla": "PyTorch/XLA",
    "torch_tpu": "TorchTPU",
    "torch": "PyTorch",
}
INTERNALS_MOVED = "TorchTPU's internals are not those that xlatrain knows"
# What TorchTPU 0.2.0 asks for. An installed release is asked for its own range.
_TORCH_FOR_TORCH_TPU = Requirement("torch>=2.11,<=2.15")
_BEFORE_TORCH_TPU = "v2 or v3"


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def unmet_requirement(package: str, needed: str) -> str | None:
    """Says so, if the installed `needed` is not one that `package`'s own metadata asks for."""
    own, present = installed_version(package), installed_version(needed)
    for text in (own and present and importlib.metadata.requires(package)) or ():
        wanted = Requirement(text)
        if wanted.name == needed and not wanted.specifier.contains(str(present), prereleases=True):
            releases = str(wanted.specifier).removeprefix("==")
            return f"{package} {own} needs {needed} {releases}, but {present} is installed."
    return None


def choose_backend(wanted: str, chips: Sequence[Chip], cores: int = 1) -> BackendName:
    """`wanted` is the recipe's `backend`, and `chips` is empty for a run on the CPU."""
    _check_torch()
    runtimes = [name for name in _CHECKS if name != "torch" and installed_version(name)]
    faults = []
    for name in runtimes if wanted == "auto" else [name for name in _CHECKS if name == wanted]:
        try:
            _CHECKS[name](chips, cores)
            return name
        except InputError as fault:
            faults.append(fault)
    # Where PyTorch/XLA is installed and broken, a run on something else would come as a surprise.
    if wanted == "auto" and not chips and "torch_xla" not in runtimes:
        return "torch"
    raise faults[0] if faults else _no_runtime(chips)


def how_to_get_torch_xla(extra: str) -> str:
    command = f'pip install "xlatrain[{extra}]"'
    # The two need different releases of torch.
    return f"pip uninstall -y torch-tpu && {command}" if installed_version("torch-tpu") else command


def _check_torch() -> None:
    if installed_version("torch") is None:
        raise InputError("torch is not installed. Install xlatrain again.")
    if clash := unmet_requirement("torch-tpu", "torch"):
        keep = "" if installed_version("torch-xla") else "pip install torch-tpu torchvision, or: "
        raise InputError(f"{clash} `import torch` fails. Run: {keep}pip uninstall -y torch-tpu")


def _check_torch_xla(chips: Sequence[Chip], cores: int) -> None:
    """A mismatch would otherwise end in an undefined symbol, and no libtpu in a run on the CPU."""
    torch, xla = str(installed_version("torch")), installed_version("torch-xla")
    if xla is None:
        command = how_to_get_torch_xla("tpu" if chips else "xla")
        raise InputError(f"torch_xla is not installed. Run: {command}")
    series = ".".join(xla.split(".")[:2])
    if torch.split(".")[:2] != series.split("."):
        first = "pip uninstall -y torch-tpu && " if installed_version("torch-tpu") else ""
        raise InputError(
            f"torch_xla {xla} needs torch {series}, but torch {torch} is installed. "
            f'Run: {first}pip install "torch=={series}.*" torchvision'
        )
    bundled = importlib.metadata.distribution("torch-xla").locate_file("torch_xla/lib/libtpu.so")
    if chips:
        _require_libtpu('pip install "xlatrain[tpu]"', is_bundled=Path(str(bundled)).is_file())


def _check_torch_tpu(chips: Sequence[Chip], cores: int) -> None:
    if chips and chips[0].generation == _BEFORE_TORCH_TPU:
        raise InputError(
            f"TorchTPU cannot drive a TPU {_BEFORE_TORCH_TPU}, which needs PyTorch/XLA. "
            f"Run: {how_to_get_torch_xla('tpu')}"
        )
    if installed_version("torch-tpu") is None:
        command = "pip install --upgrade torch-tpu torchvision"
        if installed_version("torch-xla"):
            command = f"pip uninstall -y torch-xla && {command}"
        raise InputError(f"torch_tpu is not installed. Run: {command}")
    if chips:
        _require_libtpu("pip install torch-tpu")
        if not os.getenv("TPU_LIBRARY_PATH") and (old := unmet_requirement("torch-tpu", "libtpu")):
            raise InputError(f"{old} Run: pip install torch-tpu")
    elif installed_version("xla-cpu-pjrt") is None:
        raise InputError(
            "Without a TPU, TorchTPU needs XLA's CPU plugin. Run: pip install xla-cpu-pjrt==0.0.1"
        )
    elif cores > 1:
        raise InputError(
            "On the CPU, TorchTPU has one core. Set cores: 1, or backend: torch to simulate "
            f"{cores} cores."
        )


def _check_plain_torch(chips: Sequence[Chip], cores: int) -> None:
    if chips:
        raise InputError(
            "backend: torch runs on the CPU, and would leave this machine's TPU idle. Set "
            "device: cpu if you mean that, or else backend: auto."
        )


# In the order in which `auto` tries them.
_CHECKS: dict[BackendName, Callable[[Sequence[Chip], int], None]] = {
    "torch_xla": _check_torch_xla,
    "torch_tpu": _check_torch_tpu,
    "torch": _check_plain_torch,
}


def _require_libtpu(command: str, is_bundled: bool = False) -> None:
    """Looks where the runtimes do, and in the same order."""
    if chosen := os.getenv("TPU_LIBRARY_PATH"):
        if "/" in chosen and not Path(chosen).is_file():
            raise InputError(f"TPU_LIBRARY_PATH names {chosen}, which is not a file. Unset it.")
    elif not (is_bundled or importlib.util.find_spec("libtpu")):
        raise InputError(f"This machine has a TPU, but not libtpu, which drives it. Run: {command}")


def _no_runtime(chips: Sequence[Chip]) -> InputError:
    """Advises the runtime that leaves the installed torch in place."""
    suits = _TORCH_FOR_TORCH_TPU.specifier.contains(str(installed_version("torch")), True)
    if suits and chips[0].generation != _BEFORE_TORCH_TPU:
        command = "pip install torch-tpu"
    else:
        command = how_to_get_torch_xla("tpu")
    return InputError(
        "This machine has a TPU, but neither torch_xla nor torch_tpu, one of which must drive it. "
        f"To use the CPU, set device: cpu. To use the TPU, run: {command}"
    )
