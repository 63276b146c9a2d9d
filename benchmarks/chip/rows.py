"""What is compared. Each row gives two figures, whose ratio is the result."""

import os
import resource
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from xlatrain.planning.isolation import call_isolated
from xlatrain.planning.planner import compile_apart, compile_uncached, trace
from xlatrain.planning.plans import Plan, make_plan
from xlatrain.recipe.loading import load_recipe
from xlatrain.recipe.schema import Recipe
from xlatrain.tpu.compiler import ENVIRONMENT, HloProgram, flags_for
from xlatrain.tpu.flags import LARGE_TILES, WHOLE_GATHERS
from xlatrain.tpu.specs import GIB, Slice, parse_slice
from xlatrain.tpu.timing import time_program

_ROOT = Path(__file__).parents[2]
_LLAMA = "benchmarks/chip/llama.yaml"
_LLAMA_8B = (
    *("model.args.hidden_size=4096", "model.args.intermediate_size=14336"),
    *("model.args.num_hidden_layers=32", "model.args.tie_word_embeddings=false"),
    *("data.max_length=8192", "parallel=fsdp"),
)


@dataclass(frozen=True)
class Result:
    """A figure is None if its program was not compiled, or does not fit."""

    figure: float | None
    against: float | None
    # Of xlatrain's program.
    flops_per_core: int | None = None
    mfu: float | None = None


@dataclass(frozen=True)
class Row:
    """`measure` is given the TPU, and whether to compile."""

    title: str
    tpu: str
    measure: Callable[[Slice, bool], Result]


def recipe_of(path: str, *changes: str) -> Recipe:
    return load_recipe(str(_ROOT / path), list(changes))


def _against_twin(recipe: Recipe, twin: str | None, tpu: Slice, compiles: bool) -> Result:
    flops, plan = _ours(recipe, tpu, compiles)
    peer = twin and _twin(twin, tpu, _flags(recipe, tpu), compiles, recipe=recipe)
    if plan is None or plan.step_seconds is None:
        return Result(None, peer, flops)
    return Result(1000 * plan.step_seconds, peer, flops, plan.peak_flops_share)


def _activations(tpu: Slice, compiles: bool) -> Result:
    def at(tokens: int) -> float | None:
        changes = "model.args.num_hidden_layers=2", "batch_size=1", f"data.max_length={tokens}"
        _, plan = _ours(recipe_of(_LLAMA, *changes), tpu, compiles)
        return plan.memory["activations"] / GIB if plan and plan.fits else None

    return Result(at(8192), at(2048))


def _compile_time(tpu: Slice, compiles: bool) -> Result:
    def at(depth: int) -> float | None:
        changes = f"model.args.num_hidden_layers={depth}", "parallel=fsdp", "scan_layers=true"
        recipe = recipe_of(_LLAMA, *changes)
        source, before = trace(recipe, tpu.cores).source, _childrens_seconds()
        if compiles and compile_uncached(tpu, source, _flags(recipe, tpu), "a step").listing:
            return _childrens_seconds() - before
        return None

    return Result(at(32), at(4))


def _published(
    ms: float, twin: str, flags: list[str], tpu: Slice, compiles: bool, **form: Any
) -> Result:
    return Result(_twin(twin, tpu, {"LIBTPU_INIT_ARGS": " ".join(flags)}, compiles, **form), ms)


def _ours(recipe: Recipe, tpu: Slice, compiles: bool) -> tuple[int, Plan | None]:
    traced = trace(recipe, tpu.cores)
    if not compiles:
        return traced.flops_per_step, None
    compiled = compile_apart(tpu, traced.source, _flags(recipe, tpu), "xlatrain's step")
    return traced.flops_per_step, make_plan(tpu, traced, compiled)


def _twin(name: str, tpu: Slice, flags: dict[str, str], compiles: bool, **form: Any) -> Any:
    """Its step in milliseconds."""
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(_ROOT)}
    arguments = name, form | {"cores": tpu.cores}
    source = call_isolated(f"{__name__}:_lower", arguments, environment, lambda: None)
    listing = compiles and compile_apart(tpu, source, flags, "JAX's step").listing
    return 1000 * time_program(listing, tpu, []).seconds if listing else None


def _lower(name: str, form: dict[str, Any]) -> HloProgram:
    from benchmarks.chip import programs

    return getattr(programs, name)(**form)


def _flags(recipe: Recipe, tpu: Slice) -> dict[str, str]:
    return flags_for(tpu, recipe.parallel == "fsdp")


def _childrens_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def all_rows() -> dict[str, Row]:
    def step(title: str, tpu: str, twin: str | None, *recipe: str) -> Row:
        title = f"{title}{', against JAX' if twin else ''} (ms)"
        return Row(title, tpu, partial(_against_twin, recipe_of(*recipe), twin))

    def published(title: str, tpu: str, ms: float, *twin: Any, **form: Any) -> Row:
        title = f"{title}, against its published step (ms)"
        return Row(title, tpu, partial(_published, ms, *twin, **form))

    large = {"block": 2048, "loss_chunks": 1}
    unclipped = "optimizer.name=adafactor", "optimizer.clip_norm=null"
    # docs/performance.md has the sources of the published steps.
    return {
        "llama": step("Llama 1B, fsdp", "v5e-8", "llama", _LLAMA, "parallel=fsdp"),
        "llama_v6e": step("Llama 1B", "v6e-1", "llama", _LLAMA),
        "t5": step("T5-base", "v5e-8", "t5", "recipes/t5_base.yaml"),
        "gpt_fsdp": step("GPT 1.6B, fsdp", "v5e-8", None, "recipes/gpt_fsdp.yaml"),
        "resnet": step("ResNet-50", "v5e-8", "resnet50", "benchmarks/chip/resnet50.yaml"),
        "activations": Row("Activations, 8,192 against 2,048 tokens (GiB)", "v5e-1", _activations),
        "compile": Row("Compiling, 32 against 4 layers (CPU s)", "v5e-8", _compile_time),
        "gpt_1b": published("GPT 0.87B", "v6e-4", 61.5, "plain_gpt", [], width=2048, depth=16),
        "gpt_3b": published("GPT 3.27B", "v6e-4", 198.2, "plain_gpt", [], width=3072, depth=28),
        "torchprime": published(
            *("torchprime's Llama 8B", "v6e-4", 2407, "llama", [LARGE_TILES]),
            recipe=recipe_of(_LLAMA, *_LLAMA_8B, "batch_size=2", *unclipped),
            **large | {"scans": False, "weights": "bfloat16"},
        ),
        "maxtext": published(
            *("MaxText's Llama 8B", "v6e-8", 3443, "llama", [LARGE_TILES, WHOLE_GATHERS]),
            recipe=recipe_of(_LLAMA, *_LLAMA_8B, "batch_size=3"),
            **large | {"offloads": True, "embeds_by_product": True},
        ),
    }


def run(row: Row, compiles: bool) -> Result:
    return row.measure(parse_slice(row.tpu), compiles)
