"""The packages and settings that the cores start with. Imports neither torch nor torch_xla."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

from xlatrain.errors import InputError

# These change every float on the device, weights and running sums too.
_CHANGE_RESULTS = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_FP16", "XLA_DOWNCAST_FP16")
# These would take the tracing or the cores out of xlatrain's hands.
_OURS_TO_DECIDE = (
    "XLA_USE_SPMD",
    "XLA_AUTO_SPMD",
    "XLA_USE_EAGER_DEBUG_MODE",
    "XLA_DISABLE_FUNCTIONALIZATION",
    # torch_xla sets these for each process, but only where they are not set yet.
    "PJRT_LOCAL_PROCESS_RANK",
    "PJRT_LOCAL_PROCESS_COUNT",
    "TPU_PROCESS_PORT",
)
# Or under SPMD every core would draw the random numbers of the whole global batch.
SPLIT_RANDOM_NUMBERS = "--xla_tpu_spmd_rng_bit_generator_unsafe=true"


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def check_installation(device: str) -> None:
    check_packages(device)
    check_settings()


def check_packages(device: str) -> None:
    """A mismatch would otherwise end in an undefined symbol, and no libtpu in a run on the CPU."""
    torch, xla = installed_version("torch"), installed_version("torch-xla")
    if torch is None or xla is None:
        raise InputError("torch and torch_xla must both be installed. Install xlatrain again.")
    series = ".".join(xla.split(".")[:2])
    if torch.split(".")[:2] != series.split("."):
        raise InputError(
            f"torch_xla {xla} needs torch {series}, but torch {torch} is installed. "
            f'Run: pip install "torch=={series}.*" torchvision'
        )
    if device == "tpu":
        _require_libtpu()


def check_settings(environment: Mapping[str, str] = os.environ) -> None:
    for name in _CHANGE_RESULTS:
        if environment.get(name, "0").lower() not in ("", "0", "false"):
            raise InputError(
                f"{name} is set, which would round the weights and the metrics too. Unset it, and "
                "set precision: bf16."
            )


def _require_libtpu() -> None:
    """Looks where torch_xla does, and in the same order."""
    if chosen := os.getenv("TPU_LIBRARY_PATH"):
        if "/" in chosen and not Path(chosen).is_file():
            raise InputError(f"TPU_LIBRARY_PATH names {chosen}, which is not a file. Unset it.")
        return
    bundled = importlib.metadata.distribution("torch-xla").locate_file("torch_xla/lib/libtpu.so")
    if not (Path(str(bundled)).is_file() or importlib.util.find_spec("libtpu")):
        raise InputError(
            "This machine has a TPU, but not libtpu, which drives it. "
            'Run: pip install "xlatrain[tpu]"'
        )


def worker_environment(
    device: str, cores: int, inherited: Mapping[str, str] = os.environ, is_spmd: bool = False
) -> dict[str, str]:
    environment = {k: v for k, v in inherited.items() if k not in _OURS_TO_DECIDE}
    # Naming the device turns torch_xla's quiet fall back to the CPU into an error.
    environment["PJRT_DEVICE"] = device.upper()
    # A set of words must come in one order on every host, and again when a run is resumed.
    environment.setdefault("PYTHONHASHSEED", "0")
    if device == "cpu":
        environment["CPU_NUM_DEVICES"] = str(cores)
        # Each core's part of an all-reduce blocks one thread of this pool.
        environment["XLA_THREAD_POOL_SIZE"] = str(max(2 * cores, os.cpu_count() or 1))
        return environment
    # Kaggle presets these for one process, and torch_xla would give them to all eight.
    if task := environment.pop("CLOUD_TPU_TASK_ID", None):
        environment.setdefault("TPU_WORKER_ID", task)
    environment.pop("TPU_PROCESS_ADDRESSES", None)
    flags = environment.get("LIBTPU_INIT_ARGS", "")
    if is_spmd and SPLIT_RANDOM_NUMBERS.partition("=")[0] not in flags:
        environment["LIBTPU_INIT_ARGS"] = f"{flags} {SPLIT_RANDOM_NUMBERS}".lstrip()
    return environment
