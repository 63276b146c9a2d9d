"""The rows for the time to the first step, and for `scan_layers`."""

import time
from dataclasses import replace
from typing import Any

from benchmarks import hf_workloads
from benchmarks.rows import Bar, Row
from benchmarks.turns import Calls, Entry, Laps

_COMMAND, _LAZY = "xlatrain RECIPE", "lazy loop"
_FORMS = {"scanned": True, "unrolled": False}


def start_rows(quick: bool) -> dict[str, Row]:
    layers, deep = (1, 3) if quick else (8, 32)
    title, deep_title = (hf_workloads.llama(count).title for count in (layers, deep))

    def start(program: str, layers: int = layers, **keys: Any) -> Entry:
        return Calls("starts", "first_step", {"program": program, "layers": layers, **keys})

    peers = {_COMMAND: "command", _LAZY: "lazy_loop"}
    peers |= {"transformers' Trainer": "hf_trainer", "JAX": "twin"}
    scripts = {"script": "script", "script with preload": "preloading_script", _LAZY: "lazy_loop"}
    on_torch_tpu = {
        name: start("command", overrides=("backend=torch_tpu",), restarts=name == "restart")
        for name in ("start", "restart")
    }
    forms = {
        name: start("command", deep, overrides=(f"scan_layers={scans}",))
        for name, scans in _FORMS.items()
    }
    return {
        "start": _times(title, {n: start(p) for n, p in peers.items()}, [_COMMAND], _LAZY, 1.25),
        "restart": _times(
            f"{title}, from a checkpoint",
            {name: start(program, restarts=True) for name, program in peers.items()},
            [_COMMAND],
            _LAZY,
            1.25,
        ),
        "start-script": _times(
            f"{title}, built in a script",
            {name: start(program) for name, program in scripts.items()},
            ["script", "script with preload"],
            _LAZY,
            1.25,
        ),
        "torchtpu-restart": replace(
            _times(f"TorchTPU: {title}", on_torch_tpu, ["restart"], "start", 1), runtime="torch_tpu"
        ),
        "scan-start": _times(deep_title, forms, ["scanned"], "unrolled", 0.5),
        "scan-speed": _scanned_speed(deep, 1 if quick else 3),
        "scan-memory": _scanned_memory(deep),
    }


def _times(title: str, entries: dict[str, Entry], ours: list[str], base: str, limit: float) -> Row:
    bars = [Bar(f"{name}, s", (f"{base}, s",), limit, is_ceiling=True) for name in ours]
    return Row(title, "to the first step", entries, bars)


def _scanned_speed(layers: int, steps: int) -> Row:
    workload = hf_workloads.llama(layers)
    entries: dict[str, Entry] = {
        name: Laps("xlatrain", workload, steps, time.perf_counter, {"scan_layers": scans})
        for name, scans in _FORMS.items()
    }
    bar = Bar("scanned", ("unrolled",), 1, is_ceiling=True)
    return Row(workload.title, "ms/step", entries, [bar], lambda seconds: 1000 * seconds)


def _scanned_memory(layers: int) -> Row:
    """XLA counts the FLOPs and the bytes of a loop's body once, so only memory can be compared."""
    workload = hf_workloads.llama(layers)
    entries: dict[str, Entry] = {
        name: Calls("counts", "temporary_mebibytes", {"workload": workload, "scan_layers": scans})
        for name, scans in _FORMS.items()
    }
    bar = Bar("scanned", ("unrolled",), 1, is_ceiling=True)
    return Row(f"{workload.title}, fp32", "MiB temporary", entries, [bar], is_exact=True)
