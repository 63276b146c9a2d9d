"""Checks that a causal model keeps the documents of a packed row apart."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from xlatrain.errors import InputError
from xlatrain.hf.library import is_hf_model, transformers

_is_guarded = ContextVar("is_guarded", default=True)
_WORDS = 32
_WIDTHS = (
    *("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("intermediate_size_mlp", "n_inner", "ffn_dim", "ffn_hidden_size"),
)


def why_not_apart(config: Any) -> str | None:
    """What keeps this model from having examples packed apart, if anything.

    It is tried on a small model of the same architecture: many ignore `position_ids` in silence.
    """
    try:
        with torch.random.fork_rng([]), torch.no_grad(), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            if _keeps_apart(_small_model(config)):
                return None
        problem = "lets a row's examples see each other"
    except Exception as error:
        problem = f"could not be shown to keep a row's examples apart ({str(error)[:200]})"
    return (
        f"data.pack: a {config.model_type} model {problem}. Remove data.pack, and give "
        "data.max_length a few buckets."
    )


def guard_calls(model: nn.Module) -> None:
    """Add hooks that turn the cache off and refuse a 2-D mask: either joins packed documents."""
    for module in filter(is_hf_model, model.modules()):
        if {"position_ids", "use_cache"} <= inspect.signature(module.forward).parameters.keys():
            module.register_forward_pre_hook(_without_cache, with_kwargs=True)


@contextmanager
def unpacked() -> Iterator[None]:
    """Suspend those hooks in this thread, for rows that hold one text each."""
    token = _is_guarded.set(False)
    try:
        yield
    finally:
        _is_guarded.reset(token)


def _without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if not _is_guarded.get():
        return None
    given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    mask = given.get("attention_mask")
    if given.get("position_ids") is None or getattr(mask, "ndim", None) == 2:
        raise InputError(
            "With examples packed apart, give the model the batch's position_ids and no "
            "attention_mask, as model(**batch) does. Else a row's examples see each other."
        )
    return args, kwargs | {"use_cache": False}


def _small_model(config: Any) -> Any:
    config = copy.deepcopy(config.get_text_config())
    sizes = {"vocab_size": _WORDS, "vocab_size_per_layer_input": _WORDS, "pad_token_id": 0}
    sizes |= dict.fromkeys(_WIDTHS, 16) | {"rotary_dim": 2}
    if heads := getattr(config, "num_attention_heads", None):
        has_own_width = bool(vars(config).get("head_dim"))
        sizes["hidden_size"] = min(config.hidden_size, heads * (4 if has_own_width else 16))
    for name, size in sizes.items():
        if isinstance(getattr(config, name, None), int):
            setattr(config, name, size)
    model = transformers().AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # The usual first weights are so small that a leak could pass for rounding.
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    return model.eval()


def _keeps_apart(model: Any) -> bool:
    ids, positions = torch.arange(3, 11)[None], torch.arange(4).repeat(2)[None]
    packed = model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 4:]
    alone = model(input_ids=ids[:, 4:], use_cache=False).logits
    return bool((packed - alone).abs().max() < 1e-3 * alone.std())
