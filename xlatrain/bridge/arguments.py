"""Which of a trainer's arguments hold on the cores. Any other is refused by name."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Rule(NamedTuple):
    """A field of which only some values hold. Its default always does."""

    way_out: str
    allows: Callable[[Any], bool] = lambda value: not value


# A field's rule, or None if every value holds.
Fields = Mapping[str, Rule | None]


def honoured(names: str) -> dict[str, None]:
    return dict.fromkeys(names.split())


def refused(names: str, way_out: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(way_out))


_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "sgd", "adagrad", "rmsprop")
_SHARDING = 'To shard the model, call patch_transformers(parallel="fsdp").'
_UNKNOWN = Rule("This release of xlatrain does not know it. Leave it at its default.")
_RECOMPUTING = Rule(
    "Activations can only be recomputed, a whole layer at a time. Remove offload and selective.",
    lambda options: not (options and (options.get("offload") or options.get("selective"))),
)

TRAINING_ARGUMENTS: Fields = {
    # The cores apply these.
    **honoured("""
        per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps
        max_grad_norm bf16 bf16_full_eval seed use_cpu label_smoothing_factor label_names use_cache
        neftune_noise_alpha activation_checkpointing gradient_checkpointing prediction_loss_only
    """),
    # transformers applies these itself, in the script's process.
    **honoured("""
        output_dir num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs
        warmup_steps optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon tf32
        logging_strategy logging_steps logging_first_step log_on_each_node logging_nan_inf_filter
        include_num_input_tokens_seen log_level log_level_replica disable_tqdm report_to run_name
        project trackio_space_id trackio_bucket_id trackio_static_space_id
        eval_strategy eval_steps eval_delay eval_on_start eval_do_concat_batches
        eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics
        save_only_model save_strategy save_steps save_on_each_node save_total_limit
        enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id hub_strategy
        hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better
        ignore_data_skip restore_callback_states_from_checkpoint resume_from_checkpoint
        full_determinism data_seed dataloader_drop_last dataloader_num_workers
        dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_multiprocessing_context dataloader_in_order remove_unused_columns
        length_column_name do_train do_eval do_predict
    """),
    # Parameters may go unused whatever this says.
    **honoured("ddp_find_unused_parameters"),
    **refused("fp16 fp16_full_eval", "A TPU has no fp16. Set bf16=True in its place."),
    **refused(
        "torch_compile torch_compile_backend torch_compile_mode",
        "Remove it: the whole step is compiled anyway.",
    ),
    **refused(
        "use_liger_kernel liger_kernel_config torch_empty_cache_steps",
        "It is for GPUs. Remove it.",
    ),
    **refused("fsdp fsdp_config deepspeed parallelism_config", _SHARDING),
    **refused(
        "ddp_bucket_cap_mb ddp_static_graph ddp_backend local_rank",
        "Remove it, and start the script with plain `python`: xlatrain starts the cores.",
    ),
    **refused("ddp_timeout", "Give patch_transformers a `timeout` in its place."),
    **refused("auto_find_batch_size", "Set per_device_train_batch_size yourself."),
    **refused("optim_target_modules", "Its optimizers need a GPU. Use a peft model instead."),
    **refused("debug", "Remove it. A loss that is not finite stops the run anyway."),
    "ddp_broadcast_buffers": Rule("Each core keeps its own buffers until an evaluation."),
    "average_tokens_across_devices": Rule("Tokens are always counted over all cores.", bool),
    "skip_memory_metrics": Rule("It would not see the cores. The run's report does.", bool),
    "optim": Rule(
        f"Choose one of {', '.join(_OPTIMIZERS)}, or pass the trainer `optimizers`.",
        _OPTIMIZERS.__contains__,
    ),
    "train_sampling_strategy": Rule(
        "Its batches change their size at every step. Choose group_by_length.",
        ("random", "sequential", "group_by_length").__contains__,
    ),
    "accelerator_config": Rule(
        "Remove split_batches and dispatch_batches: each core gets a whole batch.",
        lambda config: not (config.split_batches or config.dispatch_batches),
    ),
    "activation_checkpointing_kwargs": _RECOMPUTING,
    "gradient_checkpointing_kwargs": _RECOMPUTING,
}


def is_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("transformers", "trl")


def library_fields(args: Any) -> list[dataclasses.Field[Any]]:
    """Its fields but for those that a script's own subclass adds, which only the script reads."""
    library = next(filter(is_library, type(args).__mro__))
    return list(dataclasses.fields(library))


def argument_faults(args: Any, fields: Fields) -> list[str]:
    """A line for each argument that would not hold."""
    faults = []
    for field in library_fields(args):
        value, rule = getattr(args, field.name), fields.get(field.name, _UNKNOWN)
        default = field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        if rule is None or value == default:
            continue
        if not rule.allows(value) or (rule is _UNKNOWN and default):
            faults.append(f"{field.name}={getattr(value, 'value', value)!r:.80}: {rule.way_out}")
    return faults
