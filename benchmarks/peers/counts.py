"""XLA's counts of one step: xlatrain's as it is traced for a TPU, and its twin's."""

from typing import Any

from benchmarks.hf_rows import COUNTS
from benchmarks.hf_workloads import HfWorkload
from benchmarks.twins.one_core import export
from xlatrain.planning.cpu_counts import count_on_cpu
from xlatrain.planning.planner import trace
from xlatrain.recipe.loading import make_recipe


def count(workload: HfWorkload, precision: str, is_twin: bool, **keys: Any) -> dict[str, float]:
    if is_twin:
        source = export(workload, {"bf16": "bfloat16", "fp32": "float32"}[precision])
    else:
        recipe = make_recipe(
            model=workload.architecture,
            data={"name": workload.data, "on_device": False},  # Or all of it would count as read.
            precision=precision,
            steps_per_execution=1,
            **workload.keys() | keys,
        )
        source = trace(recipe, cores=1).source
    counts = count_on_cpu(source)
    figures = counts.flops / 1e9, counts.bytes_accessed / 2**20, counts.temporary_bytes / 2**20
    return dict(zip(COUNTS, figures, strict=True))


def temporary_mebibytes(workload: HfWorkload, **keys: Any) -> float:
    return count(workload, "fp32", is_twin=False, **keys)["MiB temporary"]
