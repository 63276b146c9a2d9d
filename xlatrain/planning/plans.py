"""What a recipe's trace tells, and the plan for one TPU that follows from it."""

import math
from dataclasses import dataclass, field
from typing import Literal

from xlatrain.planning.breakdown import explain
from xlatrain.tpu.compiler import Compiled, HloProgram
from xlatrain.tpu.specs import Slice
from xlatrain.tpu.timing import time_program

# What a recipe is traced for: on PyTorch/XLA, the TPU compiler or JAX's CPU compiler; or TorchTPU,
# which compiles for XLA's CPU plugin as it traces.
Target = Literal["libtpu", "jax", "torch_tpu"]

_COUNTED_ON_CPU = (
    "XLA's CPU compiler counted the memory, so there are no times. It has no attention kernel, "
    "and does not pad arrays to a TPU's tiles, so a TPU's count differs."
)


@dataclass(frozen=True)
class Evaluation:
    """The evaluation program, and how much it is used."""

    source: HloProgram | Compiled
    batches_per_execution: int
    # On one core, over the whole run.
    batches: int


@dataclass(frozen=True)
class Traced:
    """A recipe's programs and sizes, for one core. It holds no tensors, so it needs no torch."""

    source: HloProgram | Compiled
    batch_size: int
    accumulate: int
    steps_per_execution: int
    is_unrolled: bool
    examples: int | None
    total_steps: int | None
    evaluation: Evaluation | None
    parameters: int
    flops_per_step: int
    tokens_per_example: int | None
    weight_bytes: int
    optimizer_bytes: int
    # What the training program is given, and what waits on the device beside it.
    data_bytes: int
    waiting_data_bytes: int
    notes: list[str]


@dataclass
class Plan:
    """What `plan --json` prints. Memory is one core's, and speeds are those of all together."""

    tpu: str
    cores: int
    batch_size: int
    global_batch_size: int
    parameters: int
    fits: bool
    memory_bytes: int
    memory_limit_bytes: int
    # "weights", "optimizer", "activations" and "data".
    memory: dict[str, int]
    steps: int | None
    steps_per_execution: int
    step_flops: int
    # Estimates, which only a program that fits has, and only from the TPU compiler.
    step_seconds: float | None = None
    communication_seconds: float | None = None
    examples_per_second: float | None = None
    tokens_per_second: float | None = None
    peak_flops_share: float | None = None
    evaluation_seconds: float | None = None
    run_seconds: float | None = None
    max_batch_size: int | None = None
    # The training set's size, if it is known.
    examples: int | None = None
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    # With `--explain`: a step's seconds by "operations" and by "modules".
    explanation: dict[str, dict[str, float]] | None = None
    # Which counted the memory: "TPU" or "XLA:CPU".
    compiler: str = "TPU"

    @property
    def batch_of_all_data(self) -> float:
        """The batch size at which one step would use up the training set."""
        return (self.examples or math.inf) * self.batch_size / self.global_batch_size


def make_plan(tpu: Slice, traced: Traced, training: Compiled) -> Plan:
    known = traced.weight_bytes + traced.optimizer_bytes + traced.data_bytes
    memory = {
        "weights": traced.weight_bytes,
        "optimizer": traced.optimizer_bytes,
        "activations": max(training.memory_bytes - known, 0),
        "data": traced.data_bytes + traced.waiting_data_bytes,
    }
    total, limit = sum(memory.values()), tpu.spec.usable_bytes_per_core
    plan = Plan(
        tpu=tpu.name,
        cores=tpu.cores,
        batch_size=traced.batch_size,
        global_batch_size=traced.batch_size * traced.accumulate * tpu.cores,
        parameters=traced.parameters,
        fits=(training.is_from_cpu or training.listing is not None) and total <= limit,
        memory_bytes=total,
        memory_limit_bytes=limit,
        memory=memory,
        steps=traced.total_steps,
        steps_per_execution=traced.steps_per_execution,
        step_flops=traced.flops_per_step * tpu.cores,
        examples=traced.examples,
        notes=list(traced.notes),
    )
    if training.is_from_cpu:
        plan.compiler = "XLA:CPU"
        plan.notes.insert(0, _COUNTED_ON_CPU)
    elif training.listing is None:
        plan.notes.append("The compiler gave up at this much memory. The step may need more.")
    elif plan.fits:
        _add_speed(plan, tpu, traced, training.listing)
    return plan


def _add_speed(plan: Plan, tpu: Slice, traced: Traced, listing: str) -> None:
    steps = traced.steps_per_execution
    loops = [1 if traced.is_unrolled else steps, traced.accumulate]
    step = time_program(listing, tpu, loops) * (1 / steps)
    plan.step_seconds, plan.communication_seconds = step.seconds, step.communication_seconds
    plan.examples_per_second = plan.global_batch_size / step.seconds
    plan.peak_flops_share = traced.flops_per_step / step.seconds / tpu.spec.flops_per_core
    if traced.tokens_per_example:
        plan.tokens_per_second = plan.examples_per_second * traced.tokens_per_example
    if plan.steps:
        plan.run_seconds = plan.steps * step.seconds
    else:
        plan.notes.append("The number of steps is not known. Set max_steps to get the run's time.")
    plan.notes += sorted(step.caveats)
    if isinstance(traced.source, HloProgram) and traced.source.is_labelled:
        plan.explanation = explain(listing, tpu, loops, steps)


def add_evaluation(plan: Plan, tpu: Slice, traced: Traced, scoring: Compiled) -> None:
    assert traced.evaluation is not None
    is_small = scoring.is_from_cpu and scoring.memory_bytes <= plan.memory_limit_bytes
    if scoring.listing is None and not is_small:
        plan.fits = False
        plan.notes.append("Training fits, but evaluation does not.")
    elif scoring.listing is not None and plan.run_seconds is not None:
        at_once = traced.evaluation.batches_per_execution
        batch_seconds = time_program(scoring.listing, tpu, [at_once]).seconds / at_once
        plan.evaluation_seconds = batch_seconds * traced.evaluation.batches
        plan.run_seconds += plan.evaluation_seconds
