"""The caller's side of planning: tracing in one process, then compiling in another."""

import gzip
import hashlib
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial

from tqdm import tqdm

from xlatrain.data.io.files import users_cache
from xlatrain.errors import InputError
from xlatrain.launching.hardware import batch_size_per_core, needs_torch_xla
from xlatrain.origins import is_framework, quote
from xlatrain.planning.advice import advise, largest_batch
from xlatrain.planning.cpu_counts import KEEPING_FP16
from xlatrain.planning.isolation import Crash, call_isolated
from xlatrain.planning.plans import Plan, Target, Traced, add_evaluation, make_plan
from xlatrain.recipe.schema import Recipe
from xlatrain.runs.durable import replacing
from xlatrain.tpu.compiler import ENVIRONMENT, Compiled, HloProgram, flags_for
from xlatrain.tpu.environment import check_settings, worker_environment
from xlatrain.tpu.runtimes import choose_backend, how_to_get_torch_xla, installed_version
from xlatrain.tpu.specs import Slice
from xlatrain.worker.job import Hardware


class Planner:
    """Plans one recipe for any number of TPUs, and traces it once for each size."""

    def __init__(self, recipe: Recipe, explains: bool = False, on_cpu: bool = False) -> None:
        """With `on_cpu`, XLA's CPU compiler counts even where the TPU compiler is installed."""
        self._target = _choose_target(recipe, on_cpu)
        check_settings()
        if explains and self._target != "libtpu":
            raise InputError(
                "--explain needs the TPU compiler, on PyTorch/XLA. Leave it out, or run: "
                + how_to_get_torch_xla("plan")
            )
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

    def _compile(self, tpu: Slice, source: HloProgram | Compiled, what: str) -> Compiled:
        if isinstance(source, Compiled):
            return source
        if self._target == "jax":
            return cached(tpu, source, KEEPING_FP16, partial(_compile_on_cpu, tpu, source, what))
        return compile_apart(tpu, source, flags_for(tpu, self._recipe.parallel == "fsdp"), what)

    def _traced(self, cores: int, batch_size: int) -> Traced:
        if (cores, batch_size) not in self._traces:
            sizes = {"batch_size": batch_size, "global_batch_size": None}
            recipe = self._recipe.model_copy(update=sizes)
            self._traces[cores, batch_size] = trace(recipe, cores, self._explains, self._target)
        return self._traces[cores, batch_size]


def trace(
    recipe: Recipe, cores: int, is_labelled: bool = False, target: Target = "libtpu"
) -> Traced:
    """Trace a recipe's programs for one of `cores`, in a fresh process."""
    # TorchTPU does not compile, and so does not count, a program that it finds in a cache.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TORCH_TPU_TIER")}
    environment = worker_environment("cpu", 1, inherited | ENVIRONMENT)
    try:
        with _progress(f"Tracing one core of {cores}") as tick:
            function = "xlatrain.planning.tracing:trace_recipe"
            return call_isolated(function, (recipe, cores, is_labelled, target), environment, tick)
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
    with _progress(f"Compiling {what} for {tpu.name}, which may take minutes") as tick:
        function = "xlatrain.tpu.compiler:compile_for"
        return call_isolated(function, (tpu, source), _compilers_environment() | flags, tick)


def _compile_on_cpu(tpu: Slice, source: HloProgram, what: str) -> Compiled:
    with _progress(f"Compiling {what} with XLA:CPU, which may take minutes") as tick:
        function = "xlatrain.planning.cpu_counts:compile_on_cpu"
        return call_isolated(function, (tpu.cores, source), _compilers_environment(), tick)


def _compilers_environment() -> dict[str, str]:
    # A TPU host's own settings would describe its chips, and not the ones asked for.
    return {k: v for k, v in os.environ.items() if not k.startswith(("TPU_", "XLA_"))} | ENVIRONMENT


@contextmanager
def _progress(text: str) -> Iterator[Callable[[], object]]:
    """A clock on a terminal, and one line in a log."""
    with tqdm(desc=text, bar_format="{desc} [{elapsed}]", disable=None, leave=False) as bar:
        if bar.disable:
            print(text, file=sys.stderr, flush=True)
        yield bar.refresh


def _choose_target(recipe: Recipe, on_cpu: bool) -> Target:
    """The best that is installed for the recipe's back end."""
    wanted = recipe.backend
    if wanted == "torch":
        raise InputError("A plan is for a TPU, which backend: torch cannot use. Set backend: auto.")
    if wanted == "auto" and not installed_version("torch-xla"):
        if not installed_version("torch-tpu"):
            raise InputError('A plan needs a TPU runtime. Run: pip install "xlatrain[plan]"')
        wanted = "torch_tpu"
    if choose_backend(wanted, chips=[]) == "torch_tpu":
        if recipe.parallel != "replicas":  # Its CPU plugin compiles for one core.
            what, hardware = f"A plan of {recipe.parallel}", Hardware("tpu", 1, backend="torch_tpu")
            needs_torch_xla(what, "Set parallel: replicas", hardware)
        return "torch_tpu"
    if not installed_version("jax"):
        raise InputError(
            'A plan needs a compiler. Run: pip install "xlatrain[plan]". For the memory alone, '
            "jax==0.7.1 is enough."
        )
    return "libtpu" if installed_version("libtpu") and not on_cpu else "jax"


def cached(
    tpu: Slice, source: HloProgram, flags: Mapping[str, object], compile_now: Callable[[], Compiled]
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
