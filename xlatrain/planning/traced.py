"""What tracing a recipe tells. It holds no tensors, so the caller's process can read it."""

from dataclasses import dataclass

from xlatrain.tpu.compiler import Source


@dataclass(frozen=True)
class Evaluation:
    source: Source
    batches_per_execution: int
    # On one core, over the whole run.
    batches: int


@dataclass(frozen=True)
class Traced:
    """Bytes and FLOPs are one core's."""

    source: Source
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
