"""Environment variables that harm a run."""

import re
from collections.abc import Iterator, Mapping

from xlatrain.doctor.verdicts import Check
from xlatrain.errors import InputError
from xlatrain.tpu.environment import check_settings, worker_environment

_ON = r"(?!(0|false)$).+"
_RETIRED = "belongs to the TPU Nodes of old tutorials, which no longer exist"
_DEBUGGING = "is for debugging, and slows tracing or compiling"
# For each name, the values that do harm, and how.
_HARMFUL = {
    "XLA_PYTHON_CLIENT_ALLOCATOR": (
        "platform",
        "makes JAX allocate every buffer anew, which is slow, and saves no memory on a TPU",
    ),
    "COLAB_TPU_ADDR": (".+", _RETIRED),
    "XRT_TPU_CONFIG": (".+", _RETIRED),
    "TPU_NUM_DEVICES": (".+", "does nothing: a host offers all of its cores, or one"),
    "TPU_VISIBLE_CHIPS": (".+", "hides chips that a run on all cores needs"),
    "TPU_PROCESS_BOUNDS": (".+", "overrides how torch_xla shares the chips among processes"),
    "XLA_FLAGS": (".*--xla_dump_to.*", "writes every compiled program to the disk"),
    "XLA_SAVE_TENSORS_FILE": (".+", _DEBUGGING),
    "XLA_IR_DEBUG": (_ON, _DEBUGGING),
    "XLA_HLO_DEBUG": (_ON, _DEBUGGING),
    "PT_XLA_DEBUG": (_ON, _DEBUGGING),
    "PT_XLA_DEBUG_LEVEL": (_ON, _DEBUGGING),
}


def examine_settings(environment: Mapping[str, str]) -> list[Check]:
    return list(_faults(environment)) or [Check("settings", "ok", "No harmful variable is set.")]


def _faults(environment: Mapping[str, str]) -> Iterator[Check]:
    kept = worker_environment("tpu", 1, environment)
    for name, value in sorted(environment.items()):
        try:
            check_settings({name: value})
        except InputError as error:
            yield Check("settings", "error", str(error))
        if name not in kept:
            text = f"{name} is set. xlatrain drops it, but it can break other code's xmp.spawn."
            yield Check("settings", "warning", text)
        elif name in _HARMFUL and re.fullmatch(_HARMFUL[name][0], value, re.IGNORECASE):
            yield Check("settings", "warning", f"{name} {_HARMFUL[name][1]}. Run: unset {name}")
