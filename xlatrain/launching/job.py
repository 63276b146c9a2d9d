"""What the caller hands to the cores."""

from dataclasses import dataclass
from typing import Any, Literal

from xlatrain.recipe.schema import Recipe
from xlatrain.runs.folder import RunFolder

Task = Literal["train", "evaluate", "predict"]


@dataclass(frozen=True)
class Hardware:
    device: Literal["tpu", "cpu"]
    cores: int
    # The run takes one core of a TPU host that has more.
    one_of_many: bool = False


@dataclass(frozen=True)
class Job:
    task: Task
    recipe: Recipe
    # The recipe as plain values, with `global_batch_size` worked out.
    plain_recipe: dict[str, Any]
    batch_size: int
    folder: RunFolder | None = None
    # The caller answers each batch of records, and its answer may stop the run.
    has_callbacks: bool = False
    # What the training data told `build_model`, when the job's own data cannot tell it.
    model_facts: dict[str, Any] | None = None
    trained_steps: int = 0
    # The examples to predict for.
    inputs: Any = None


@dataclass(frozen=True)
class Launch:
    """All that a new process needs before it may import users' code."""

    hardware: Hardware
    # In Linux's abstract namespace, so that a killed run leaves no file behind.
    address: str
    key: bytes
    import_path: list[str]
    job_descriptor: int
