"""The settings that the cores start with. Imports neither torch nor a runtime."""

import os
from collections.abc import Mapping

from xlatrain.errors import InputError
from xlatrain.tpu.chips import find_chips
from xlatrain.tpu.flags import SPLIT_RANDOM_NUMBERS, tuned_flags, with_defaults
from xlatrain.tpu.runtimes import installed_version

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
# No import reads these: the device does as it opens, or a library as it works. By their start.
_READ_AFTER_IMPORTS = (
    *("CPU_NUM_DEVICES", "XLA_THREAD_POOL_SIZE", "TORCH_TPU_TIER", "TORCH_TPU_INTERNAL_TIER"),
    *("TOKENIZERS_PARALLELISM", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"),
)
AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
# By default a maximum drops NaN on XLA's CPU device, as it does neither in PyTorch nor on a TPU.
KEEP_NAN = "--xla_cpu_enable_fast_min_max=false"
# On PyTorch/XLA's CPU device, a wide layer's backward pass is twice as slow with XNNPACK.
NO_XNNPACK = "--xla_cpu_use_xnnpack=false"


def check_settings(environment: Mapping[str, str] = os.environ) -> None:
    for name in _CHANGE_RESULTS:
        if environment.get(name, "0").lower() not in ("", "0", "false"):
            raise InputError(
                f"{name} is set, which would round the weights and the metrics too. Unset it, and "
                "set precision: bf16."
            )


def count_nodes() -> int:
    """How many hosts torch.distributed's variables name."""
    if not (text := os.getenv("NNODES") or "1").isdecimal() or int(text) < 1:
        raise InputError(f"NNODES must be the number of hosts, not {text!r}.")
    return int(text)


def worker_environment(
    device: str,
    cores: int,
    inherited: Mapping[str, str] = os.environ,
    over_mesh: bool = False,
    is_fsdp: bool = False,
) -> dict[str, str]:
    environment = {k: v for k, v in inherited.items() if k not in _OURS_TO_DECIDE}
    # Naming the device turns torch_xla's quiet fall back to the CPU into an error.
    environment["PJRT_DEVICE"] = device.upper()
    # A set of words must come in one order on every host, and again when a run is resumed.
    environment.setdefault("PYTHONHASHSEED", "0")
    # Or `import torch` would load TorchTPU, in data loaders too, before its device is chosen.
    environment[AUTOLOAD] = "0"
    if device == "cpu":
        environment["CPU_NUM_DEVICES"] = str(cores)
        # Each core's part of an all-reduce blocks one thread of this pool.
        environment["XLA_THREAD_POOL_SIZE"] = str(max(2 * cores, os.cpu_count() or 1))
        flags = f"{KEEP_NAN} {NO_XNNPACK}" if installed_version("torch-xla") else KEEP_NAN
        environment["XLA_FLAGS"] = f"{flags} {environment.get('XLA_FLAGS', '')}".strip()
        return environment
    # Kaggle presets these for one process, and torch_xla would give them to all eight.
    if task := environment.pop("CLOUD_TPU_TASK_ID", None):
        environment.setdefault("TPU_WORKER_ID", task)
    environment.pop("TPU_PROCESS_ADDRESSES", None)
    ours = [SPLIT_RANDOM_NUMBERS] if over_mesh else []
    if chips := find_chips():
        ours += tuned_flags(chips[0].generation, is_fsdp, _libtpu_release(environment))
    if flags := with_defaults(environment.get("LIBTPU_INIT_ARGS", ""), ours):
        environment["LIBTPU_INIT_ARGS"] = flags
    return environment


def settings_to_add(
    started: Mapping[str, str], current: Mapping[str, str], wanted: Mapping[str, str]
) -> dict[str, str] | None:
    """What makes a process that has done its imports like one that started with `wanted`.

    None if nothing can. `current` is `started` and what those imports set, as the caller's own
    imports may have in `wanted`.
    """

    def words(value: str | None) -> list[str] | None:
        return None if value is None else sorted(value.split())

    changed = {name for name in {*started, *wanted} if started.get(name) != wanted.get(name)}
    late = {n: wanted[n] for n in changed if n in wanted and n.startswith(_READ_AFTER_IMPORTS)}
    is_alike = all(words(current.get(n)) == words(wanted.get(n)) for n in changed - late.keys())
    return late if is_alike else None


def _libtpu_release(environment: Mapping[str, str]) -> str | None:
    """None if the user has named a library of their own, whose release is not known."""
    return None if environment.get("TPU_LIBRARY_PATH") else installed_version("libtpu")
