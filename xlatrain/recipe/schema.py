"""Every recipe key, with its type and default."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

# A built-in name or "module:attribute"; from Python, also the object itself.
Reference = Any


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)


class Named(Section):
    name: Reference
    args: dict[str, Any] = {}


class Model(Named):
    num_classes: int | None = None
    pretrained: bool = False
    freeze: list[str] = []


class Normalize(Section):
    mean: list[float]
    std: list[float]


class Data(Named):
    root: str = "data"
    url: str | None = None
    image_size: int | None = None
    crop: float = 0.0
    flip: bool = False
    normalize: bool | Normalize = True
    val_fraction: float | None = None
    transform: Reference = None
    cache: bool = False
    on_device: bool | Literal["auto"] = "auto"
    collate_fn: Reference = None
    device_transform: Reference = None
    mixup: float = 0.0


class Loss(Named):
    label_smoothing: float = 0.0


class Group(Section):
    match: list[str]
    lr: float | None = None
    weight_decay: float | None = None


class Lookahead(Section):
    every_steps: int = 5
    alpha: float = 0.5


class Swa(Section):
    start_step: int = 0
    every_steps: int = 1


class Ema(Section):
    decay: float = 0.999


class Optimizer(Named):
    lr: float | None = None
    weight_decay: float | None = None
    momentum: float | None = None
    nesterov: bool | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    clip_norm: float | None = None
    decay_biases_and_norms: bool = True
    groups: list[Group] = []
    rowwise: list[str] = []
    swa: Swa | None = None
    lookahead: Lookahead | None = None
    ema: Ema | None = None


class Schedule(Named):
    warmup_steps: int | None = None
    final_factor: float | None = None
    every_steps: int | None = None
    every_epochs: int | None = None
    gamma: float | None = None


class Eval(Section):
    every_steps: int | None = None
    max_examples: int | None = None
    metric: str = "val_loss"
    mode: Literal["auto", "min", "max"] = "auto"


class Checkpoint(Section):
    every_steps: int | None = 500
    every_minutes: float | None = None
    keep: int = 3
    best: bool = True


class EarlyStopping(Section):
    patience: int = 3
    min_delta: float = 0.0


class Recipe(Section):
    model: Model
    data: Data
    loss: Loss | None = None
    objective: Named | None = None
    optimizer: Optimizer = Optimizer(name="adam")
    schedule: Schedule = Schedule(name="constant")
    epochs: int | None = None
    max_steps: int | None = None
    batch_size: int | None = None
    global_batch_size: int | None = None
    num_workers: int | Literal["auto"] = "auto"
    cores: int | Literal["auto"] = "auto"
    device: Literal["auto", "tpu", "cpu"] = "auto"
    seed: int = 42
    precision: Literal["fp32", "bf16"] = "fp32"
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    matmul_precision: Literal["default", "high", "highest"] = "default"
    capture: bool | Literal["auto"] = "auto"
    steps_per_execution: int | Literal["auto"] = "auto"
    unroll: bool = False
    accumulate: int = 1
    parallel: Literal["replicas"] = "replicas"
    log_every: int = 20
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    early_stopping: EarlyStopping | None = None
    timeout: float | None = 600.0
    profile: bool = False
    callbacks: list[Named] = []
    init_from: str | None = None
    output_dir: str | None = None
