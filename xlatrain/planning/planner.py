"""The caller's side of planning: tracing in one process, then compiling in another."""

import gzip
import hashlib
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial

from tqdm import tqdm

from xlatrain.data.io.files import users_cache
from xlatrain.errors import InputError
from xlatrain.launching.hardware import batch_size_per_core
from xlatrain.origins import is_framework, quote
from xlatrain.planning.advice import advise, largest_batch
from xlatrain.planning.isolation import Crash, call_isolated
from xlatrain.planning.plans import Plan, Traced, add_evaluation, make_plan
from xlatrain.recipe.schema import Recipe
from xlatrain.runs.durable import replacing
from xlatrain.tpu.compiler import ENVIRONMENT, Compiled, HloProgram, flags_for
from xlatrain.tpu.environment import check_settings, worker_environment
from xlatrain.tpu.runtimes import choose_backend, how_to_get_torch_xla, installed_version
from xlatrain.tpu.specs import Slice


class Planner:
    """Plans one recipe for any number of TPUs, and traces it once for each size."""

    def __init__(self, recipe: Recipe, explains: bool = False) -> None:
        _require_torch_xla(recipe)
        check_settings()
        if not (installed_version("jax") and installed_version("libtpu")):
            raise InputError('Planning needs the TPU compiler. Run: pip install "xlatrain[plan]"')
        self._recipe, self._explains = recipe, explains
        self._traces: dict[tuple[int, int], Traced] = {}

    def plan(self, tpu: Slice, find_max_batch: bool = False) -> Plan:
        plan = self._training(tpu, batch_size_per_core(self._recipe, tpu.cores))
        if find_max_batch:
            plan = largest_batch(partial(self._training, tpu), plan)
            plan.max_batch_size = plan.batch_size if plan.fits else 0
        traced = self._traced(tpu.cores, plan.batch_size)
        if plan.fits and traced.evaluation:
            scoring = self._compile(tpu, traced.evaluation.source, "evaluation")
            add_evaluation(plan, tpu, traced, scoring)
        if self._recipe.cores not in ("auto", tpu.cores):
            plan.notes.append("This is for all of the TPU's cores. To use them, set cores=auto.")
        plan.advice = advise(plan, self._recipe)
        return plan

    def _training(self, tpu: Slice, batch_size: int) -> Plan:
        traced = self._traced(tpu.cores, batch_size)
        return make_plan(tpu, traced, self._compile(tpu, traced.source, f"a batch of {batch_size}"))

    def _compile(self, tpu: Slice, source: HloProgram, what: str) -> Compiled:
        return compile_apart(tpu, source, flags_for(tpu, self._recipe.parallel == "fsdp"), what)

    def _traced(self, cores: int, batch_size: int) -> Traced:
        if (cores, batch_size) not in self._traces:
            sizes = {"batch_size": batch_size, "global_batch_size": None}
            recipe = self._recipe.model_copy(update=sizes)
            self._traces[cores, batch_size] = trace(recipe, cores, self._explains)
        return self._traces[cores, batch_size]


def trace(recipe: Recipe, cores: int, is_labelled: bool = False) -> Traced:
    """Trace a recipe's programs for one of `cores`, in a fresh process."""
    environment = worker_environment("cpu", 1, os.environ | ENVIRONMENT)
    try:
        with _progress(f"Tracing one core of {cores}") as tick:
            function = "xlatrain.planning.tracing:trace_recipe"
            return call_isolated(function, (recipe, cores, is_labelled), environment, tick)
    except Crash as crash:
        if not any(function == "capture" for _, _, function in crash.stack):
            raise
        lines = [quote(file, line) for file, line, _ in crash.stack if not is_framework(file)]
        raise InputError(
            "This step cannot be planned: it needs a tensor's value on the host, and a plan has "
            "only shapes. The cause is .item(), .cpu(), print or `if` on a tensor, or an operation "
            "that XLA lacks. It would slow a run too; `xlatrain check` tells how to fix it."
            + "".join(f"\n  at {line}" for line in lines[:1])
        ) from None


def compile_apart(tpu: Slice, source: HloProgram, flags: dict[str, str], what: str) -> Compiled:
    """Compile in a process of its own, unless the answer is in the cache."""
    return cached(tpu, source, flags, partial(compile_uncached, tpu, source, flags, what))


def compile_uncached(tpu: Slice, source: HloProgram, flags: dict[str, str], what: str) -> Compiled:
    # A TPU host's own settings would describe its chips, and not the ones asked for.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TPU_", "XLA_"))}
    with _progress(f"Compiling {what} for {tpu.name}, which may take minutes") as tick:
        function = "xlatrain.tpu.compiler:compile_for"
        return call_isolated(function, (tpu, source), inherited | ENVIRONMENT | flags, tick)


@contextmanager
def _progress(text: str) -> Iterator[Callable[[], object]]:
    """A clock on a terminal, and one line in a log."""
    with tqdm(desc=text, bar_format="{desc} [{elapsed}]", disable=None, leave=False) as bar:
        if bar.disable:
            print(text, file=sys.stderr, flush=True)
        yield bar.refresh


def _require_torch_xla(recipe: Recipe) -> None:
    if installed_version("torch-xla") is None:
        raise InputError(
            "A plan needs PyTorch/XLA, which is not installed. In an environment of its own, or "
            f"in this one, run: {how_to_get_torch_xla('plan')}"
        )
    if recipe.backend not in ("auto", "torch_xla"):
        raise InputError(f"A plan is for PyTorch/XLA, not {recipe.backend}. Set backend: auto.")
    choose_backend("torch_xla", chips=[])


def cached(
    tpu: Slice, source: HloProgram, flags: dict[str, str], compile_now: Callable[[], Compiled]
) -> Compiled:
    """`compile_now()`, cached on disk by the HLO, the TPU, the flags and the versions."""
    versions = [installed_version(package) for package in ("xlatrain", "jaxlib", "libtpu")]
    setting = repr(
        (tpu.name, source.donated, source.shardings, source.is_labelled, versions, flags)
    )
    digest = hashlib.sha256(setting.encode() + source.hlo).hexdigest()
    file = users_cache() / "plans" / f"{digest}.json.gz"
    with suppress(OSError, EOFError, ValueError, TypeError, zlib.error):
        return Compiled(**json.loads(gzip.decompress(file.read_bytes())))
    compiled = compile_now()
    with suppress(OSError), replacing(file) as draft:  # A full disk costs only the cache.
        draft.write_bytes(gzip.compress(json.dumps(asdict(compiled)).encode(), compresslevel=3))
    return compiled
