"""Every recipe key, with its type, default and meaning."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from xlatrain.errors import InputError
from xlatrain.recipe import names
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.reading import is_null
from xlatrain.recipe.rules import check
from xlatrain.recipe.values import (
    BY_NAME,
    CHOICE,
    FLAG,
    FLAG_OR_PATTERNS,
    NUMBERS,
    OFF_IS_NULL,
    ONE_OR_MANY,
    PAIR,
    SWITCH,
    AutoCount,
    AutoFlag,
    AutoWhole,
    Axes,
    BelowOne,
    Count,
    Dtype,
    Factor,
    Flag,
    Folder,
    Folds,
    Fraction,
    Lengths,
    Location,
    NonNegative,
    Packing,
    Patterns,
    Positive,
    Prompt,
    Real,
    Reference,
    SampleWeights,
    Seed,
    Text,
    Tokenizer,
    Weights,
    Whole,
)


def key(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, arbitrary_types_allowed=True, hide_input_in_errors=True
    )

    @classmethod
    def spelled_out(cls, value: Any) -> Any:
        """The section as a mapping, if `value` is a shorthand for one."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        keys = value if isinstance(value, cls) else cls.spelled_out(value)
        if not isinstance(keys, dict):
            return keys
        nulls = {name for name in cls.model_fields if name in keys and is_null(keys[name])}
        return {
            name: None if name in nulls else item
            for name, item in keys.items()
            if name not in nulls or not _null_is_default(cls.model_fields[name])
        }


def _null_is_default(field: FieldInfo) -> bool:
    # Not where the default is "on": `timeout: null` is no limit, and `seed: null` is a mistake.
    return field.is_required() or isinstance(field.default, Section) or not field.default


class Named(Section):
    builtins: ClassVar[tuple[str, ...]] = ()

    name: Reference = key(..., "A function, as `module:attribute`.")
    args: dict[str, Any] = key({}, "Keyword arguments for what `name` picks.")

    @classmethod
    def spelled_out(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"name": value}

    @field_validator("name")
    @classmethod
    def _canonical(cls, name: Any) -> Any:
        return names.canonical(name, cls.builtins) if isinstance(name, str) else name


class Lora(Section):
    r: Count = key(8, "The adapter's rank.")
    alpha: Positive | None = key(None, "The adapter is scaled by `alpha / r`; null is twice `r`.")
    dropout: BelowOne = key(0.0, "Dropout on the adapter's input.")
    targets: Patterns = key([], "The layers to adapt; none is every linear layer but the output.")


class Model(Named):
    builtins = names.MODELS

    name: Reference = key(..., "A built-in model, `timm/NAME`, or `module:attribute`.")
    num_classes: Count | None = key(None, "The number of outputs; null takes it from the data.")
    pretrained: Weights = key(
        False, "True loads torchvision's or timm's weights. A Hugging Face model names its own."
    )
    config: Location | None = key(
        None, "A hub name, folder or file with a Hugging Face config; the weights are random."
    )
    freeze: Patterns = key([], "Glob patterns over the names of parameters that stay fixed.")
    keep_eval: Patterns = key([], "Modules that stay in evaluation mode while training.")
    lora: Annotated[Lora | None, SWITCH] = key(None, "Freeze the model, and train an adapter.")
    frozen_dtype: Annotated[Literal["auto", "fp32", "bf16", "int8", "nf4"], CHOICE] = key(
        "auto", "How weights that are not trained are held; int8 and nf4 are for an adapter's base."
    )

    @property
    def is_quantized(self) -> bool:
        return self.frozen_dtype in ("int8", "nf4")

    @classmethod
    def spelled_out(cls, value: Any) -> Any:
        parts = value.values() if isinstance(value, dict) and "name" not in value else ()
        if parts and all(hasattr(part, "named_modules") for part in parts):
            from torch import nn  # The caller has imported it.

            value = nn.ModuleDict(value)
        return super().spelled_out(value)


# The data.val_fraction of `xlatrain eval --whole`. No recipe may give it: nothing is left to train.
WHOLE = 1.0
LabelType = Literal["class", "classes", "number"]
_LABEL_TYPES: dict[str, LabelType] = {
    "bce_with_logits": "classes",
    "mse": "number",
    "l1": "number",
    "huber": "number",
}


class Normalize(Section):
    mean: Annotated[list[Real], NUMBERS] = key(..., "Subtracted: one value, or one a channel.")
    std: Annotated[list[Positive], NUMBERS] = key(..., "The divisor: one value, or one a channel.")


def _normalize(value: Any) -> bool | Normalize:
    is_section = isinstance(value, dict | Normalize)
    return Normalize.model_validate(value) if is_section else FLAG.check(value)


class Data(Named):
    builtins = names.DATA

    name: Reference = key(..., "A built-in data set, or `module:attribute`.")
    root: Location = key("data", "The folder that holds the files, or gets the download.")
    url: Text | None = key(None, "An archive for `image_folder`; else a mirror's base URL.")
    labels: Location | None = key(None, "A CSV of ids and labels, for a flat `image_folder`.")
    label_type: Annotated[LabelType, CHOICE] | None = key(
        None, "What a row of `labels` gives; null goes by the loss."
    )
    image_size: Count | None = key(None, "Resize the shorter side, and keep the central square.")
    crop: BelowOne = key(0.0, "Shift training images at random by up to this share of their side.")
    resized_crop: Factor | None = key(
        None, "Train on a random part of each image, of at least this share of its area."
    )
    erase: Fraction = key(0.0, "The chance that a rectangle of a training image is blanked.")
    flip: Flag = key(False, "Mirror half of the training images horizontally.")
    invariant: Annotated[list[Text], ONE_OR_MANY] = key(
        [], "An example's parts, by key or by place from 0, that flips and crops leave true."
    )
    normalize: Annotated[bool | Normalize, BeforeValidator(_normalize)] = key(
        True, "True uses the data set's usual statistics; or give `mean` and `std`."
    )
    val_split: Text | None = key(None, "The folder or split to validate on, such as `test`.")
    val_fraction: BelowOne | None = key(None, "The share held out if there is no validation split.")
    folds: Folds | None = key(None, "Cut the data into stratified folds.")
    fold: Whole | None = key(None, "The fold that is held out, from 0; null is 0.")
    sample_weights: SampleWeights | None = key(
        None, "How often each training example is drawn; `balanced` evens out the classes."
    )
    transform: Reference | None = key(None, "A transform of each image, on the host.")
    cache: Flag = key(False, "Keep decoded images.")
    on_device: AutoFlag = key("auto", "Keep in-memory data on the device; auto: when it fits.")
    shard: AutoFlag = key("auto", "Share a stream's files out among cores and loader workers.")
    collate_fn: Reference | None = key(None, "A function that makes a batch from examples.")
    pad_to_buckets: Flag = key(
        True, "Pad ragged batches to a few lengths, if a trial shows that this changes nothing."
    )
    device_transform: Reference | None = key(
        None, "`fn(batch, training)` returns the batch; it is traced into the step."
    )
    mixup: NonNegative = key(0.0, "The alpha of mixup's Beta distribution; 0 is off.")
    cutmix: NonNegative = key(0.0, "The alpha of CutMix's Beta distribution; 0 is off.")
    tokenizer: Tokenizer | None = key(None, "A Hugging Face tokenizer; null is the model's own.")
    fields: Annotated[list[Text], ONE_OR_MANY] = key(
        [], "The fields or columns that hold the text or the id, then the target or the label."
    )
    max_length: Lengths | None = key(None, "Tokens in a row, or a list of buckets; null is 128.")
    max_target_length: Lengths | None = key(
        None, "The same for a seq2seq model's target; null is `max_length`."
    )
    group_by_length: Flag = key(
        True, "Train on examples of one of `max_length`'s buckets at a time."
    )
    pack: Packing = key(
        False,
        "Join a causal model's examples into rows; `apart`, as for chats, lets none see another.",
    )
    chat: Flag = key(False, "Put prompts and answers through the chat template, as messages are.")
    preferences: Flag = key(False, "Read a prompt with a chosen and a rejected answer.")
    corruption: BelowOne | None = key(
        None, "The share of raw text's tokens to hide; null is 0.15 for a masked model, else off."
    )
    span_length: Positive | None = key(
        None, "The mean length of the spans that a seq2seq model must fill in; null is 3."
    )

    @classmethod
    def spelled_out(cls, value: Any) -> Any:
        if isinstance(value, dict) and value:
            # Hugging Face's data sets have features, and some a shape as arrays do.
            are_splits = [hasattr(item, "features") for item in value.values()]
            are_columns = [
                not isinstance(item, dict) and getattr(item, "shape", None)
                for item in value.values()
            ]
            if (all(are_splits) and "name" not in value) or (
                all(are_columns) and not any(are_splits)
            ):
                return {"name": value}
        return super().spelled_out(value)


class Loss(Named):
    builtins = names.LOSSES

    name: Reference = key("cross_entropy", "A built-in loss, or `fn(output, target)`.")
    label_smoothing: Fraction = key(0.0, "The share of each label that is spread over all classes.")


class Group(Section):
    match: Patterns = key(..., "Glob patterns over the names of the group's parameters.")
    lr: NonNegative | None = key(None, "The group's learning rate; null uses the optimizer's.")
    weight_decay: NonNegative | None = key(None, "The group's decay; null uses the optimizer's.")


class Lookahead(Section):
    every_steps: Count = key(5, "Steps between syncs of the slow and the fast weights.")
    alpha: Factor = key(0.5, "How far the slow weights move toward the fast ones at a sync.")


class Swa(Section):
    start_step: Whole = key(0, "The step from which weights are averaged.")
    every_steps: Count = key(1, "Steps between the weights that join the average.")


class Ema(Section):
    decay: BelowOne = key(0.999, "The share of the average that each step keeps.")


class Optimizer(Named):
    builtins = names.OPTIMIZERS

    name: Reference = key("adam", "A built-in optimizer, or a factory that takes the parameters.")
    lr: NonNegative | None = key(None, "The peak learning rate; null is 1e-3.")
    weight_decay: NonNegative | None = key(None, "Weight decay; null uses torch's default.")
    momentum: BelowOne | None = key(None, "Momentum; null uses torch's default.")
    nesterov: Flag | None = key(None, "Use Nesterov's momentum.")
    betas: Annotated[tuple[BelowOne, BelowOne], PAIR] | None = key(
        None, "Adam's two decay rates; null uses torch's default."
    )
    eps: NonNegative | None = key(None, "Added to the denominator; null uses torch's default.")
    clip_norm: Annotated[Positive | None, OFF_IS_NULL] = key(
        None, "Clip the gradients' global norm to this, after the all-reduce."
    )
    decay_biases_and_norms: Flag = key(True, "False spares biases and norms from weight decay.")
    groups: Annotated[list[Group], ONE_OR_MANY] = key([], "Parameters with their own settings.")
    layer_decay: Factor | None = key(
        None, "Each layer's learning rate over that of the next; the head gets `lr`."
    )
    rowwise: Patterns = key(
        [], "Glob patterns over parameters that only move in rows that got a gradient."
    )
    swa: Annotated[Swa | None, SWITCH] = key(None, "Stochastic weight averaging.")
    lookahead: Annotated[Lookahead | None, SWITCH] = key(None, "Lookahead's slow weights.")
    ema: Annotated[Ema | None, SWITCH] = key(None, "An exponential moving average of the weights.")


class Schedule(Named):
    builtins = names.SCHEDULES

    name: Reference = key("constant", "A built-in schedule, or a factory that takes the optimizer.")
    warmup_steps: Whole | None = key(
        None, "Steps of linear warm-up. For `one_cycle`, its rise; null is 30% of the run."
    )
    final_factor: Fraction | None = key(None, "The last learning rate over the peak; null is 0.")
    every_steps: Count | None = key(None, "Steps between drops of the learning rate.")
    every_epochs: Count | None = key(None, "Epochs between drops of the learning rate.")
    gamma: Factor | None = key(None, "What each drop multiplies the rate by; null is 0.1.")
    patience: Whole | None = key(
        None, "Evaluations without improvement that `plateau` lets pass; null is 1."
    )
    interval: Annotated[Literal["step", "epoch"], CHOICE] | None = key(
        None, "When your own scheduler is stepped; null is at each step."
    )


class NamedOptimizer(Optimizer):
    match: Patterns = key([], "Glob patterns over the parameters that it trains; none is all.")
    schedule: Schedule | None = key(None, "Its own schedule; null is the recipe's.")


class Generate(Section):
    max_new_tokens: Count | None = key(None, "The longest answer; null is the model's, or 256.")
    do_sample: Flag | None = key(None, "Sample; null does if one of the next four keys is set.")
    temperature: NonNegative | None = key(None, "Divides the logits; 0 is greedy.")
    top_k: Whole | None = key(None, "Sample from this many of the likeliest tokens; 0 is all.")
    top_p: Fraction | None = key(None, "Sample from the likeliest tokens that add up to this.")
    min_p: Fraction | None = key(None, "The least probability, over that of the likeliest token.")
    repetition_penalty: Positive | None = key(None, "Above 1, it discourages earlier tokens.")
    args: dict[str, Any] = key({}, "Other settings of `xlatrain.generate`, such as `language`.")
    batch_size: Count | None = key(None, "Prompts per core at once; null is the recipe's.")
    return_tensors: Flag = key(False, "Give your own metrics token ids, as `Seq2SeqTrainer` does.")

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        """From `generate`'s keyword arguments. Raises InputError for a bad value."""
        own = {name: value for name, value in settings.items() if name in cls.model_fields}
        args = {name: value for name, value in settings.items() if name not in own}
        try:
            return cls.model_validate({"args": args} | own)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Value error, ")
            raise InputError(f"{first['loc'][0]}: {problem}") from None

    def settings(self) -> dict[str, Any]:
        """The keyword arguments that it sets for `xlatrain.generate`."""
        others = {"args", "batch_size", "return_tensors"}
        return self.args | self.model_dump(exclude=others, exclude_none=True)


class Eval(Section):
    every_steps: Count | None = key(None, "Steps between validations; null is after each epoch.")
    max_examples: Count | None = key(None, "Validate on at most this many examples.")
    metrics: Annotated[dict[str, Reference], BY_NAME] = key(
        {}, "Built-in metrics or `fn(outputs, targets)`, over the whole validation set."
    )
    generate: Annotated[Generate | None, SWITCH] = key(
        None, "Answer the validation set; your own metrics then get `(predictions, references)`."
    )
    keep_outputs: Flag = key(False, "Write the best evaluation's outputs to `val_outputs.npz`.")
    prompts: Annotated[list[Prompt], ONE_OR_MANY] = key(
        [], "Prompts that a Hugging Face model answers at each evaluation."
    )
    max_new_tokens: Count | None = key(None, "The longest answer to one of them; null is 64.")
    metric: Text = key("val_loss", "Picks the best checkpoint, and drives early stopping.")
    mode: Annotated[Literal["auto", "min", "max"], CHOICE] = key(
        "auto", "Which way is better; auto knows the usual metrics by name."
    )

    @field_validator("metrics")
    @classmethod
    def _canonical(cls, metrics: dict[str, Any]) -> dict[str, Any]:
        return {
            name: names.canonical(metric, names.METRICS) if isinstance(metric, str) else metric
            for name, metric in metrics.items()
        }

    def answer_metrics(self) -> dict[str, Any]:
        """Those of `metrics` that score generated answers, and not the model's outputs."""
        return {
            name: metric
            for name, metric in self.metrics.items()
            if self.generate and (not is_builtin(metric) or metric in names.TEXT_METRICS)
        }


class Grpo(Section):
    reward_funcs: Annotated[list[Reference], ONE_OR_MANY] = key(
        ..., "Each `fn(prompts, completions, **columns)` gives a number for each completion."
    )
    reward_weights: Annotated[list[Real], NUMBERS] = key([], "One for each reward; none is all 1.")
    num_generations: Folds = key(8, "The completions of each prompt, which make a group.")
    num_generations_eval: Count | None = key(None, "The same in validation; null is training's.")
    max_completion_length: Count = key(512, "The most tokens in a completion.")
    temperature: Positive = key(1.0, "Divides the logits, in sampling and in the loss.")
    top_k: Whole = key(0, "Sample from this many of the likeliest tokens; 0 is all.")
    top_p: Fraction = key(1.0, "Sample from the likeliest tokens that add up to this.")
    min_p: Fraction = key(0.0, "The least probability, over that of the likeliest token.")
    repetition_penalty: Positive = key(1.0, "Above 1, it discourages earlier tokens.")
    loss_type: Annotated[Literal["dapo", "grpo", "dr_grpo"], CHOICE] = key(
        "dapo", "What the loss is a mean over: tokens, completions, or the most tokens allowed."
    )
    beta: NonNegative = key(0.0, "The weight of the KL divergence from the run's first weights.")
    num_iterations: Count = key(1, "Steps that are taken on the same completions.")
    epsilon: Positive = key(0.2, "How far those steps may move a token's ratio of probabilities.")
    epsilon_high: Positive | None = key(None, "The same upward; null is `epsilon`.")
    scale_rewards: Annotated[Annotated[Literal["group", "batch"], CHOICE] | None, OFF_IS_NULL] = (
        key("group", "Whose standard deviation divides the advantages; null leaves them unscaled.")
    )
    mask_truncated_completions: Flag = key(False, "Learn nothing from a completion that was cut.")

    @classmethod
    def spelled_out(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"reward_funcs": value}


class Checkpointing(Section):
    every_steps: Annotated[AutoCount | None, OFF_IS_NULL] = key(
        "auto", "Steps between checkpoints; auto is 500, or a multiple if those come too fast."
    )
    every_minutes: Annotated[Positive | None, OFF_IS_NULL] = key(None, "Minutes between them.")
    keep: Count = key(3, "How many of the newest to keep.")
    best: Flag = key(True, "Also keep the one with the best `eval.metric`.")
    background: AutoFlag = key("auto", "Train on while a copy is written; auto: if that is small.")
    edited_code: Annotated[Literal["refuse", "same", "new"], CHOICE] = key(
        "refuse", "Resume after an edit: the code computes the `same`, or something `new`."
    )


class EarlyStopping(Section):
    patience: Count = key(3, "Stop after this many validations without improvement.")
    min_delta: NonNegative = key(0.0, "A change must exceed this to count as an improvement.")


class Recipe(Section):
    model: Model = key(..., "What to train.")
    data: Data = key(..., "What to train on.")
    loss: Loss | None = key(
        None, "What to minimize; `cross_entropy` unless `objective`, `step` or `grpo` is set."
    )
    objective: Named | None = key(
        None, "Replaces `loss`: `fn(model, batch)` returns the loss, or a dict with it."
    )
    step: Named | None = key(
        None,
        "Your own step: `fn(model, optimizers, batch)` updates the weights, and returns the loss.",
    )
    grpo: Grpo | None = key(None, "Replaces `loss`: learn from rewards for sampled completions.")
    optimizer: Optimizer = key(Optimizer(), "How the weights are updated.")
    optimizers: dict[Text, NamedOptimizer] = key({}, "Replaces `optimizer`: several, by name.")
    schedule: Schedule = key(Schedule(), "How the learning rate changes.")
    epochs: Count | None = key(None, "Passes over the data; 1 unless `max_steps` is set.")
    max_steps: Count | None = key(None, "Optimizer updates. The first limit reached ends the run.")
    batch_size: Count | None = key(None, "Examples per core; 32 unless `global_batch_size` is set.")
    global_batch_size: Count | None = key(None, "`batch_size` x `cores` x `accumulate`.")
    num_workers: AutoWhole = key("auto", "Processes that load data.")
    cores: AutoCount = key("auto", "Cores on all hosts; auto is every TPU core, else one CPU.")
    device: Annotated[Literal["auto", "tpu", "cpu"], CHOICE] = key(
        "auto", "Where to run; auto is a TPU if there is one."
    )
    backend: Annotated[Literal["auto", "torch_xla", "torch_tpu", "torch"], CHOICE] = key(
        "auto", "The runtime; auto is the first that is installed and can use the device."
    )
    seed: Seed = key(42, "Decides all that is random.")
    precision: Dtype = key("fp32", "bf16 computes in bf16, and keeps weights and metrics in fp32.")
    reduce_dtype: Dtype = key("fp32", "The type in which gradients are all-reduced.")
    matmul_precision: Annotated[Literal["default", "high", "highest"], CHOICE] = key(
        "default", "By default a TPU multiplies fp32 matrices in bf16."
    )
    capture: AutoFlag = key(
        "auto", "Replay one traced step. True refuses an unsafe one; false traces every step."
    )
    steps_per_execution: AutoCount = key("auto", "Optimizer steps in one device execution.")
    unroll: Flag = key(False, "Unroll those steps, in place of a loop on the device.")
    accumulate: Count = key(1, "Batches whose gradients make one update.")
    whole_batch_loss: AutoFlag = key(
        "auto", "Compute the loss on a step's whole batch; auto: if a trial shows that it needs it."
    )
    parallel: Annotated[Literal["replicas", "spmd", "fsdp"], CHOICE] = key(
        "replicas", "spmd is one program over a mesh of cores; fsdp also shards the weights."
    )
    mesh: dict[Text, Count] = key({}, "Cores along each axis. `data` gets those left over.")
    sharding: dict[Text, Axes] = key(
        {}, "For a pattern of parameter names, the mesh axis that splits each dimension."
    )
    remat: Annotated[bool | list[str], FLAG_OR_PATTERNS] = key(
        [], "Modules whose activations are recomputed, in place of being kept; true: every layer."
    )
    remat_keeps: Annotated[Literal["inputs", "products"], CHOICE] = key(
        "inputs", "With products, those modules also keep what their matrix products gave."
    )
    attention: Annotated[Literal["auto", "splash", "lean", "plain"], CHOICE] = key(
        "auto", "The form of attention on either TPU runtime; auto chooses for each call."
    )
    scan_layers: AutoFlag = key("auto", "Compile like layers once, as a loop; auto: where it pays.")
    log_every: Count = key(20, "Steps between records of the metrics.")
    log_grad_norm: AutoFlag = key("auto", "Log the gradients' norm; auto: if they are clipped.")
    eval: Eval = key(Eval(), "When and how to validate.")
    checkpoint: Checkpointing = key(Checkpointing(), "When to save.")
    early_stopping: Annotated[EarlyStopping | None, SWITCH] = key(
        None, "Stop when `eval.metric` no longer improves."
    )
    timeout: Annotated[Positive | None, OFF_IS_NULL] = key(
        600.0, "Seconds that a core may make no progress; null waits for ever."
    )
    profile: Flag = key(False, "Write an XLA trace of a few warm steps.")
    callbacks: Annotated[list[Named], ONE_OR_MANY] = key(
        [], "Functions that get each record, or the model at each evaluation. True stops the run."
    )
    init_from: Location | None = key(None, "A run's folder or a safetensors file to start from.")
    output_dir: Location | None = key(
        None, "The run's folder; null is a new one under `runs/`. A run found there is resumed."
    )
    import_paths: Annotated[list[Folder], ONE_OR_MANY] = key(
        [], "Folders to import `module:attribute` from. The recipe's own is added."
    )

    @classmethod
    def spelled_out(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        keys = dict(value)
        for name, others, default in (
            ("loss", ("objective", "step", "grpo"), Loss()),
            ("batch_size", ("global_batch_size",), 32),
            ("epochs", ("max_steps",), 1),
        ):
            if all(is_null(keys.get(given)) for given in (name, *others)):
                keys[name] = default
        if not is_null(keys.get("grpo")):
            section = {} if is_null(keys.get("eval")) else keys["eval"]
            if isinstance(section, dict):
                keys["eval"] = {"metric": "val_reward"} | section
        return keys

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        check(self)
        return self

    def label_type(self) -> LabelType:
        """What each row of `data.labels` gives."""
        loss = self.loss.name if self.loss and isinstance(self.loss.name, str) else ""
        return self.data.label_type or _LABEL_TYPES.get(loss, "class")

    def all_optimizers(self) -> dict[str | None, NamedOptimizer]:
        """The entries of `optimizers`, or else `optimizer` under None, each with its schedule."""
        sections: dict[Any, NamedOptimizer] = self.optimizers or {
            None: NamedOptimizer.model_construct(**dict(self.optimizer))
        }
        return {
            name: section.model_copy(update={"schedule": section.schedule or self.schedule})
            for name, section in sections.items()
        }


def section_in(annotation: Any) -> type[Section] | None:
    """The section that a key of this type holds, alone, in a list or by name."""
    if inner := get_args(annotation):
        return next(filter(None, map(section_in, inner)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, Section) else None


def all_keys(section: type[Section] = Recipe) -> Iterator[tuple[tuple[str, ...], FieldInfo]]:
    for name, field in section.model_fields.items():
        yield (name,), field
        if inner := section_in(field.annotation):
            yield from (((name, *path), found) for path, found in all_keys(inner))
