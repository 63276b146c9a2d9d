"""The changes that `patch_transformers` makes to transformers."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xlatrain.bridge.keys import checked_keys
from xlatrain.errors import InputError
from xlatrain.hf.library import import_supported
from xlatrain.launching.starting import preload_with
from xlatrain.tpu.environment import AUTOLOAD

# transformers has no public way to run a step elsewhere, so these are replaced or called.
_PRIVATE_METHODS = (
    *("_build_accelerator_args", "_prepare_for_training", "_prepare_inputs", "_clip_grad_norm"),
    *("_get_grad_norm", "_track_num_input_tokens", "_maybe_log_save_evaluate", "_save_checkpoint"),
    *("_save_optimizer_and_scheduler", "_finalize_training", "_get_num_items_in_batch"),
)
_keys: dict[str, Any] = {}
# By the `id` of each trainer that is inside `train`, `evaluate` or `predict`.
_sessions: dict[int, Any] = {}


def patch_transformers(**keys: Any) -> None:
    """Run `train`, `evaluate` and `predict` of transformers' and TRL's trainers on every core.

    Call it before making `TrainingArguments`. The keyword arguments are those of a recipe's keys
    that say where and how to run, such as `cores=2`. A later call replaces them.
    """
    checked = checked_keys(keys)
    preload_with("transformers.trainer")
    transformers = _import_without_a_device()
    import_module("xlatrain.compiled.ops.autocast")  # Before the script makes any decorator.
    trainer = transformers.Trainer
    if missing := [name for name in _PRIVATE_METHODS if not hasattr(trainer, name)]:
        raise InputError(
            f"patch_transformers cannot work with transformers {transformers.__version__}, whose "
            f'Trainer has no {missing[0]}. Run: pip install "transformers>=5.21,<5.28"'
        )
    _keys.clear()
    _keys.update(checked)
    if hasattr(trainer.train, "is_patched"):
        return
    module = sys.modules[trainer.__module__]
    _patch(transformers.TrainingArguments, "__post_init__", _stay_on_the_cpu)
    _patch(trainer, "_build_accelerator_args", _without_autocast)
    _patch(trainer, "train", _train)
    _patch(trainer, "evaluate", _evaluate)
    _patch(trainer, "evaluation_loop", _evaluation_loop)
    _patch(module, "skip_first_batches", _skip_first_batches)
    _patch(module, "get_last_checkpoint", _last_whole_checkpoint)
    quantizers = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING
    for method in ("bitsandbytes_4bit", "bitsandbytes_8bit"):
        _patch(quantizers[method], "validate_environment", _refuse_bitsandbytes)


def _import_without_a_device() -> Any:
    """Keep transformers and accelerate from using XLA here. The cores get the usual settings."""
    before = {name: os.environ.get(name) for name in ("USE_TORCH_XLA", AUTOLOAD)}
    os.environ.update(dict.fromkeys(before, "0"))
    try:
        transformers = import_supported("transformers", "patch_transformers needs")
        if not find_spec("accelerate"):
            raise InputError("transformers' Trainer needs accelerate. Run: pip install accelerate")
        from accelerate.utils import imports
        from transformers.utils import import_utils
    finally:
        for name, value in before.items():
            os.environ.pop(name)
            os.environ.update({} if value is None else {name: value})
    # Either may have been imported, and asked, already.
    import_utils.USE_TORCH_XLA, imports._torch_xla_available = "0", False
    import_utils.is_torch_xla_available.cache_clear()
    imports.is_torch_xla_available.cache_clear()
    return transformers


def _patch(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original first."""
    original = getattr(owner, name)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    patched.is_patched = True  # type: ignore[attr-defined]
    setattr(owner, name, patched)


def _stay_on_the_cpu(post_init: Callable[..., None], args: Any) -> None:
    wished, args.use_cpu = args.use_cpu, True
    try:
        post_init(args)
    finally:
        args.use_cpu = wished


def _without_autocast(build: Callable[..., Any], trainer: Any, **more: Any) -> dict[str, Any]:
    """The cores apply `bf16`. accelerate would wrap the model in the CPU's autocast."""
    return build(trainer, **more) | {"mixed_precision": "no"}


def _refuse_bitsandbytes(_: Callable[..., None], quantizer: Any, *__: Any, **___: Any) -> None:
    dtype = "nf4" if quantizer.quantization_config.load_in_4bit else "int8"
    remove = "Remove quantization_config"
    if quantizer.pre_quantized:
        remove = "Load the model that this checkpoint was quantized from"
    raise InputError(
        f"bitsandbytes does not run on a TPU. {remove}, and have the cores quantize the base of "
        f'your adapter:\n    xlatrain.patch_transformers(model={{"frozen_dtype": "{dtype}"}})'
    )


@contextmanager
def _session_of(trainer: Any) -> Iterator[Any]:
    """The outermost call owns the cores, and those inside it share them."""
    from xlatrain.bridge.seeds import moving_on  # These import torch.
    from xlatrain.bridge.session import Session

    if id(trainer) in _sessions:
        yield _sessions[id(trainer)]
        return
    with closing(Session(trainer, dict(_keys))) as session, session.support.installed(session):
        _sessions[id(trainer)] = session
        try:
            with moving_on():
                yield session
        finally:
            del _sessions[id(trainer)]


def _train(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    from xlatrain.bridge.training import Training

    with _session_of(trainer) as session, Training(session).installed():
        return train(trainer, *args, **kwargs)


def _evaluate(evaluate: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with _session_of(trainer):
        return evaluate(trainer, *args, **kwargs)


def _evaluation_loop(loop: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    from xlatrain.bridge.evaluation import evaluation_loop

    with _session_of(trainer) as session:
        return evaluation_loop(loop, session, *args, **kwargs)


def _skip_first_batches(skip: Callable[..., Any], loader: Any, num_batches: int = 0) -> Any:
    from xlatrain.bridge.training import Rounds

    if isinstance(loader, Rounds):
        return Rounds(skip(loader.loader, num_batches * loader.width), loader.width)
    return skip(loader, num_batches)


def _last_whole_checkpoint(find: Callable[..., Any], folder: str) -> str | None:
    """Pass over a checkpoint that a kill has cut short. Its state is the last file written."""
    states = Path(folder).glob("checkpoint-*/trainer_state.json")
    whole = [path.parent for path in states if path.read_text().endswith("}\n")]
    steps = {int(step): path for path in whole if (step := path.name.partition("-")[2]).isdigit()}
    return str(steps[max(steps)]) if steps else find(folder)
