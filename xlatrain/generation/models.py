"""Which models can be decoded with a cache of fixed size, and how long a text they take."""

from typing import Any

from xlatrain.errors import InputError
from xlatrain.hf.library import transformers
from xlatrain.hf.wrappers import is_peft_model, is_plain, without_peft

# The tests hold each of these to transformers' own `generate`. Any other must pass a trial.
TESTED = frozenset(
    (
        *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3"),
        *("smollm3", "olmo2", "granite", "gpt2", "gpt_neox", "opt", "falcon", "bloom"),
        *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "t5", "bart", "whisper"),
    )
)
_ORDINARY_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
# peft's own `forward` has a part in these, and decoding calls the model inside it.
_ADAPTERS_WITH_A_FORWARD = ("XLORA", "POLY", "ADAPTION_PROMPT")


def refusal(model: Any, reason: str) -> InputError:
    return InputError(
        f"{type(without_peft(model)).__name__} cannot be decoded on the device: {reason}. "
        "transformers' own generate can decode it on the CPU."
    )


def check_model(model: Any) -> None:
    """Raise an InputError for a model whose class or configuration rules decoding out."""
    inner = without_peft(model)
    if not (is_plain(model) and inner.can_generate()):
        raise InputError(
            "Generating needs a transformers model with a language-model head, such as one from "
            f"AutoModelForCausalLM or AutoModelForSeq2SeqLM, and not a {type(inner).__name__}."
        )
    for adapter in model.peft_config.values() if is_peft_model(model) else ():
        is_outside = adapter.is_prompt_learning or adapter.peft_type in _ADAPTERS_WITH_A_FORWARD
        if is_outside or getattr(adapter, "alora_invocation_tokens", None):
            raise refusal(model, f"its {type(adapter).__name__} adapter depends on the prompt")
    library = transformers()
    if not is_whisper(model):
        if type(inner).generate is not library.GenerationMixin.generate:
            raise refusal(model, "it has a `generate` of its own")
        if inner.main_input_name != "input_ids":
            raise refusal(model, f"it reads {inner.main_input_name}, and not tokens")
    layers = {type(layer).__name__ for layer in library.DynamicCache(config=inner.config).layers}
    is_ordinary = inner._supports_default_dynamic_cache() and layers <= {*_ORDINARY_LAYERS}
    if getattr(inner, "_is_stateful", False) or not is_ordinary:
        raise refusal(model, "its cache is not one key and one value for each token")


def is_whisper(model: Any) -> bool:
    config = without_peft(model).config
    return bool(config.model_type == "whisper" and config.is_encoder_decoder)


def is_tested(model: Any) -> bool:
    inner = without_peft(model)
    config = inner.config
    looks_ahead = getattr(config, "use_bidirectional_attention", False)
    looks_ahead = looks_ahead or not getattr(config, "is_causal", True)
    is_theirs = type(inner).__module__.startswith("transformers.models.")
    return is_theirs and config.model_type in TESTED and not looks_ahead


def most_positions(model: Any) -> int | None:
    """How many tokens a text can have, if the model's configuration says."""
    config = without_peft(model).config.get_text_config(decoder=True)
    names = "max_position_embeddings", "max_target_positions"
    return next((n for name in names if (n := getattr(config, name, None) or 0) > 0), None)


def check_length(model: Any, length: int) -> None:
    """Refuse a text so long that the model would change the keys that it has cached."""
    config = without_peft(model).config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        most = each.get("original_max_position_embeddings", 0)
        if each.get("rope_type") == "longrope" and length > most:
            raise refusal(
                model,
                f"its rotary frequencies change after {most} tokens, and the prompt and "
                f"max_new_tokens come to {length}",
            )
