"""The rows of transformers models: their speed, and XLA's counts of their steps' work."""

import time
from dataclasses import replace
from functools import partial

from benchmarks import hf_workloads
from benchmarks.hf_workloads import HfWorkload
from benchmarks.rows import Bar, Row
from benchmarks.turns import Calls, Entry, Laps

_TWIN, _TRAINER, _COMPILED = "JAX", "transformers' Trainer", "torch.compile"
COUNTS = "GFLOP", "MiB accessed", "MiB temporary"


def hf_rows(quick: bool) -> dict[str, Row]:
    depth = {"layers": 1} if quick else {}
    workloads = {
        "llama": (hf_workloads.llama(**depth), 8),
        "lora": (hf_workloads.lora(**depth), 2),
        "t5": (hf_workloads.t5(**depth), 8),
        "vit": (hf_workloads.vit(**depth), 16),
    }
    rows = {}
    for name, (workload, steps) in workloads.items():
        rows[name] = _speed(workload, 1 if quick else steps)
        rows[f"{name}-counts"] = _counts(workload, "bf16")
        rows[f"{name}-counts-fp32"] = _counts(workload, "fp32")
        rows[f"torchtpu-{name}"] = _speed_on_torch_tpu(workload, 1 if quick else steps)
    return rows


def _speed(workload: HfWorkload, steps: int) -> Row:
    peers = {"xlatrain": "xlatrain", _TWIN: "twin", _TRAINER: "hf_trainer"}
    peers["plain PyTorch"] = "hf_loop"
    return Row(
        workload.title,
        f"{workload.unit}/s",
        {name: Laps(peer, workload, steps, time.perf_counter) for name, peer in peers.items()},
        [Bar(_TWIN, ("xlatrain",), 1, is_ceiling=True), Bar("xlatrain", (_TRAINER,), 1.3)],
        lambda seconds: workload.batch_size * workload.units_in_example / seconds,
    )


def _speed_on_torch_tpu(workload: HfWorkload, steps: int) -> Row:
    laps = partial(Laps, workload=workload, steps=steps, clock=time.perf_counter)
    return replace(
        _speed(workload, steps),
        title=f"TorchTPU: {workload.title}",
        entries={
            "xlatrain": laps("xlatrain", keys={"backend": "torch_tpu"}),
            _COMPILED: laps("hf_loop", keys={"on_torch_tpu": True}),
        },
        bars=[Bar("xlatrain", (_COMPILED,), 1.3)],
        runtime="torch_tpu",
    )


def _counts(workload: HfWorkload, precision: str) -> Row:
    keys = {"workload": workload, "precision": precision}
    entries: dict[str, Entry] = {
        name: Calls("counts", "count", keys | {"is_twin": name == _TWIN})
        for name in ("xlatrain", _TWIN)
    }
    bars = [Bar(f"xlatrain, {n}", (f"{_TWIN}, {n}",), 1.1, is_ceiling=True) for n in COUNTS]
    return Row(f"{workload.title}, {precision}", "a step", entries, bars, is_exact=True)
