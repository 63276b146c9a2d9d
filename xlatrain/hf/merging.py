"""Folding an adapter into its base, one layer at a time."""

from typing import Any

import torch
from torch import nn

from xlatrain.errors import InputError
from xlatrain.hf.lora import peft
from xlatrain.sharding.deferred import loaded, replace_values


def merged(adapted: Any, dtype: torch.dtype) -> Any:
    """The Hugging Face model that `adapted` wraps, with the adapter in its weights.

    Each sum is taken in fp32, and then rounded. `adapted` is used up.
    """
    if adapted.active_peft_config.is_prompt_learning:
        raise InputError(
            "A learned prompt cannot merge into weights. Load the run with peft's from_pretrained."
        )
    was_tied, done = _is_tied(adapted.get_base_model()), set()
    layer_type = peft().tuners.tuners_utils.BaseTunerLayer
    for outer in [module for module in adapted.modules() if isinstance(module, layer_type)]:
        if (layer := outer.get_base_layer()) in done:
            continue
        done.add(layer)
        for name, weight in list(layer.named_parameters(recurse=False)):
            values = loaded(weight.detach()).clone()
            if isinstance(outer, peft().tuners.trainable_tokens.TrainableTokensLayer):
                replace_values(weight, values.float())  # Tied layers share these tokens' rows.
            else:  # A new parameter, as a layer that is tied to this one must not get its adapter.
                setattr(layer, name, nn.Parameter(values, False))
        # peft nests a wrapper for each adapted parameter of a layer of experts.
        for wrapper in [module for module in outer.modules() if isinstance(module, layer_type)]:
            wrapper.merge()
        layer.to(dtype)
    # Unloading alone would put the original back in place of a layer that was trained whole.
    for wrapper in [
        m for m in adapted.modules() if isinstance(m, peft().utils.ModulesToSaveWrapper)
    ]:
        if (name := adapted.active_adapter) in wrapper.modules_to_save:
            wrapper.original_module = wrapper.modules_to_save[name]
    model = adapted.unload()
    for weight in model.parameters():
        if weight.is_floating_point():
            replace_values(weight, loaded(weight.detach().to(dtype)))
    if was_tied and not _is_tied(model):
        if model.config.is_encoder_decoder:
            raise InputError("The adapter is on one of several tied embeddings, and cannot merge.")
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = (
            False
        )
    return model


def _is_tied(model: Any) -> bool:
    """In the base: peft keeps the original of a layer that it trains a whole copy of."""
    if (output := model.get_output_embeddings()) is None:
        return False
    first, last = (getattr(m, "original_module", m) for m in (model.get_input_embeddings(), output))
    return first.weight is last.weight
