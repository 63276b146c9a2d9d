"""Builds the Hugging Face model that a recipe's `model` section describes."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xlatrain.errors import InputError, first_few
from xlatrain.hf.deferred_loading import load_deferred
from xlatrain.hf.library import loading, transformers
from xlatrain.hf.vocabulary import grow_vocabulary
from xlatrain.hf.wrappers import hf_model_in, is_plain
from xlatrain.recipe.lookup import suggest
from xlatrain.recipe.names import HF_MODELS
from xlatrain.recipe.schema import Model

SEQ2SEQ, CAUSAL_LM, CLASSIFIER, MASKED_LM, TOKEN_CLASSIFIER = HF_MODELS
CLASSIFIERS = (CLASSIFIER, TOKEN_CLASSIFIER)
_AUTO_CLASSES = {
    SEQ2SEQ: "AutoModelForSeq2SeqLM",
    CAUSAL_LM: "AutoModelForCausalLM",
    CLASSIFIER: "AutoModelForSequenceClassification",
    MASKED_LM: "AutoModelForMaskedLM",
    TOKEN_CLASSIFIER: "AutoModelForTokenClassification",
}
# Any config takes these, whether or not its class lists them.
_COMMON_ARGS = {"attn_implementation", "decoder_start_token_id", "tie_word_embeddings"}


def build(section: Model, num_classes: int | None, deferred: bool) -> nn.Module:
    config = read_config(section)
    quantization = getattr(config, "quantization_config", None) or {}
    if section.pretrained and quantization.get("quant_method") == "bitsandbytes":
        raise InputError(
            f"model.pretrained: '{section.pretrained}' is quantized by bitsandbytes, which does "
            "not run on a TPU. Name the model that it was made from, and set model.frozen_dtype "
            "to nf4 or int8."
        )
    if section.name not in CLASSIFIERS and section.num_classes:
        raise InputError(f"model.num_classes has no effect with {section.name}. Remove it.")
    if num_classes:
        config.num_labels = num_classes
    auto = getattr(transformers(), _AUTO_CLASSES[section.name])
    if type(config) not in auto._model_mapping or (section.name == CAUSAL_LM and peeks(config)):
        others = " or ".join(name for name in HF_MODELS if name != section.name)
        raise InputError(f"model.name: {config.model_type} has no {section.name}. Try {others}.")
    # The meta device holds no values, so there is nothing to download.
    if section.pretrained and torch.get_default_device().type != "meta":
        return settled(_pretrained(auto, section, config, deferred))
    try:
        return settled(auto.from_config(config, dtype=torch.float32))
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise InputError(f"model.args: cannot build this {config.model_type}: {error}") from None


def read_config(section: Model) -> Any:
    library, saved = transformers(), {}
    if source := section.pretrained or section.config:
        with loading("model.pretrained" if section.pretrained else "model.config", str(source)):
            saved = library.PreTrainedConfig.get_config_dict(source)[0]
            if "model_type" not in saved | section.args:
                is_adapter = Path(str(source), "adapter_config.json").exists()
                hint = (
                    " It holds an adapter: make a model of it with `xlatrain merge`." * is_adapter
                )
                raise ValueError(f"It has no config.json with a model_type.{hint}")
    values = saved | section.args
    kind, kinds = str(values.pop("model_type")), library.CONFIG_MAPPING
    if kind not in kinds:
        hint = suggest(kind, kinds.keys())
        raise InputError(f"model: transformers has no model_type '{kind}'.{hint}")
    try:
        config = kinds[kind](**values)
    except Exception as error:  # A config's validation has error classes of its own.
        raise InputError(f"model.args: {' '.join(str(error).split())}") from None
    known = {*inspect.signature(kinds[kind]).parameters, *config.attribute_map, *_COMMON_ARGS}
    for key in section.args.keys() - known - saved.keys() - {"model_type", "num_labels"}:
        raise InputError(f"model.args: a {kind} config has no '{key}'.{suggest(key, known)}")
    config.name_or_path = source or ""
    return config


def settled(model: Any) -> nn.Module:
    """Ready the model to train: cast it to fp32, and set token ids that its config lacks."""
    has_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if has_adapter and any(weight.requires_grad for weight in model.parameters()):
        raise InputError(
            "model: it has an adapter from transformers' add_adapter or load_adapter, and could "
            "not be saved for from_pretrained. Use model.lora, peft.get_peft_model, or "
            "peft.PeftModel.from_pretrained with is_trainable=True."
        )
    config = model.config
    if task_of(model) in (SEQ2SEQ, CLASSIFIER) and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = padding_id(config)
    if task_of(model) == SEQ2SEQ and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = padding_id(config)
        model.generation_config.decoder_start_token_id = config.decoder_start_token_id
    config.dtype = torch.float32
    if model.use_kernels:  # from_pretrained turns the hub's kernels on, and XLA has none.
        model.use_kernels = False
    return model.float()


def padding_id(config: Any) -> int:
    """The padding token's id, or as with GPT-2 the end-of-text token's, or else 0."""
    for name in ("pad_token_id", "eos_token_id"):
        if (found := getattr(config, name, None)) is not None:
            return found[0] if isinstance(found, list) else found
    return 0


def task_of(model: Any) -> str | None:
    """What the Hugging Face model in `model` does. A user's head on a bare body classifies."""
    is_wrapped, model = not is_plain(model), hf_model_in(model)
    if model is None:
        return None
    if is_wrapped and model.base_model is model:
        return CLASSIFIER
    if model.can_generate():
        if model.config.is_encoder_decoder:
            return SEQ2SEQ
        return None if peeks(model.config) else CAUSAL_LM
    names = " ".join(cls.__name__ for cls in type(model).__mro__)
    if "SequenceClassification" in names:
        return CLASSIFIER
    if "TokenClassification" in names:
        return TOKEN_CLASSIFIER
    return MASKED_LM if "MaskedLM" in names else None


def peeks(config: Any) -> bool:
    """Whether, as a causal model whose labels are its inputs, it would see what it must predict.

    BART's decoder does not shift its labels, and BERT attends to later tokens.
    """
    library = transformers()
    if type(config) in library.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return True
    is_decoder = getattr(config, "is_decoder", False)
    return type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder


def new_modules(model: Any) -> list[str]:
    """The names of the modules that `model.pretrained` had no weights for."""
    return getattr(model, "_new_modules", [])


def _pretrained(auto: Any, section: Model, config: Any, deferred: bool) -> nn.Module:
    source = str(section.pretrained)
    options = {"dtype": torch.float32, "use_kernels": False}
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True}
    size = config.get_text_config().vocab_size if "vocab_size" in section.args else None
    if size:  # The weights load at their own size, and then grow.
        args = {key: value for key, value in section.args.items() if key != "vocab_size"}
        saved = read_config(section.model_copy(update={"args": args})).get_text_config().vocab_size
        config.get_text_config().vocab_size = min(size, saved)
    with loading("model.pretrained", source):
        found = load_deferred(auto, source, config, **options) if deferred else None
        model, report = found or auto.from_pretrained(source, config=config, **options)
    # Only a classifier's head may start anew. transformers would let any weight do so.
    body = f"{model.base_model_prefix}." if section.name in CLASSIFIERS else ""
    lost = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    model._new_modules = sorted({name.rpartition(".")[0] for name in lost})
    if lost := sorted(name for name in lost if name.startswith(body) and "pooler" not in name):
        raise InputError(
            f"model.pretrained: '{section.pretrained}' has no weights that fit "
            f"{first_few(lost, 1)}. Check model.name and model.args, or use model.config for "
            "random weights."
        )
    if size:
        grow_vocabulary(model, size)
    return model
