"""The rows for costs that must not grow faster than the job."""

from typing import Any

from benchmarks.rows import Bar, Row
from benchmarks.turns import Calls, Entry

_UNITS = {"seconds": "CPU s", "mebibytes": "MiB"}


def growth_rows(quick: bool) -> dict[str, Row]:
    scale = 100 if quick else 1
    rows = {f"{n:,} rows": {"rows": n} for n in (10**5 // scale, 10**7 // scale)}
    optimizers = {
        name: {"parameters": 10**8 // scale, "is_own": name != "built-in"}
        for name in ("built-in", "a user's")
    }
    corpora = {f"{n:,} lines": {"lines": n} for n in (35_000 // scale, 350_000 // scale)}
    steps = {f"at step {n:,}": {"step": n} for n in (400 // scale, 4000 // scale)}
    starts = {
        "rows": ("To step 1 on 8 cores", "rows_to_first_step", rows, 2, 1.8),
        "optimizer": ("To step 1 with AdamW", "optimizer_to_first_step", optimizers, 1.2, 1.2),
        "corpus": ("Starting again on text", "corpus_to_first_step", corpora, 1.2, 1.2),
    }
    table = {}
    for name, (title, job, sizes, *limits) in starts.items():
        for suffix, reading, limit in zip(("time", "memory"), _UNITS, limits, strict=True):
            table[f"{name}-{suffix}"] = _cost(title, job, reading, sizes, limit)
    pictures = 2048 if quick else 4096
    saves = {f"{n:,} records": {"records": n} for n in (500, 50_000)}
    return table | {
        "saving": _ceiling("Saving a checkpoint", "CPU ms", "save_milliseconds", saves, 1.5),
        "resuming": _cost("Resuming a stream with a state", "resuming_at", "seconds", steps, 1.2),
        "decodes": Row(
            "Pictures from shards, 8 cores",
            "decodes each",
            {"xlatrain": Calls("growth", "decodes_a_picture", {"pictures": pictures // 4})},
            [],
        ),
        "shards": _shard_rate(pictures, of_cpu=False),
        "shards-cpu": _shard_rate(pictures, of_cpu=True),
        "lora-checkpoint": _lora_checkpoint(),
        "fsdp-memory": _fsdp_memory("adamw", quick),
        "fsdp-memory-sgd": _fsdp_memory("sgd", quick),
        "fsdp-processes": _fsdp_on_processes(2 if quick else 12),
    }


def _lora_checkpoint() -> Row:
    patterns = {"adapter": "adapter_model.safetensors", "checkpoint": "checkpoints/*/*"}
    entries: dict[str, Entry] = {
        name: Calls("large_models", "lora_kibibytes", {"pattern": pattern})
        for name, pattern in patterns.items()
    }
    bar = Bar("checkpoint", ("adapter",), 4, is_ceiling=True)
    return Row("A LoRA run's files", "KiB", entries, [bar])


def _fsdp_memory(optimizer: str, quick: bool) -> Row:
    keys = {"layers": 1 if quick else 22, "optimizer": optimizer}
    peaks = {"load and save": False, "resume and save": True}
    entries: dict[str, Entry] = {
        name: Calls("large_models", "peak_mebibytes", keys | {"resumes": resumes})
        for name, resumes in peaks.items()
    }
    entries["state on the cores"] = Calls("large_models", "state_mebibytes", keys)
    bars = [Bar(name, ("state on the cores",), 1.3, is_ceiling=True) for name in peaks]
    return Row(f"Peak memory, a 1.1B model under fsdp with {optimizer}", "MiB", entries, bars)


def _fsdp_on_processes(layers: int) -> Row:
    entries: dict[str, Entry] = {
        mode: Calls("large_models", "process_mebibytes", {"layers": layers, "parallel": mode})
        for mode in ("fsdp", "replicas")
    }
    bar = Bar("fsdp, state in each", ("replicas, state in each",), 0.35, is_ceiling=True)
    title = f"A Llama of {layers} layers with AdamW, on 4 processes of backend: torch"
    return Row(title, "MiB", entries, [bar], runtime="torch", is_exact=True)


def _cost(title: str, job: str, reading: str, sizes: dict[str, Any], limit: float) -> Row:
    keys = {name: {"job": job, "reading": reading, **size} for name, size in sizes.items()}
    return _ceiling(title, _UNITS[reading], "measure", keys, limit)


def _ceiling(title: str, unit: str, function: str, keys: dict[str, Any], limit: float) -> Row:
    entries: dict[str, Entry] = {name: Calls("growth", function, k) for name, k in keys.items()}
    small, large = entries
    return Row(title, unit, entries, [Bar(large, (small,), limit, is_ceiling=True)])


def _shard_rate(pictures: int, of_cpu: bool) -> Row:
    entries: dict[str, Entry] = {
        name: Calls(
            "growth",
            "pictures_a_second",
            {"pictures": pictures, "is_bare": is_bare, "of_cpu": of_cpu},
        )
        for name, is_bare in (("xlatrain", False), ("DataLoader", True))
    }
    bar = Bar("xlatrain", ("DataLoader",), 0.9)
    return Row(
        "Pictures from shards, 8 workers",
        "pictures/s of CPU" if of_cpu else "pictures/s",
        entries,
        [bar],
    )
