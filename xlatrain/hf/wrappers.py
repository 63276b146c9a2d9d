"""Finding a Hugging Face model inside what users wrap it in: peft, or a module of their own."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from xlatrain.errors import InputError
from xlatrain.hf.library import is_hf_model

LABELS = ("labels", "label")
_USUAL_HEADS = (
    *("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM"),
    *("ForSequenceClassification", "ForTokenClassification", "ForImageClassification"),
)
# Columns in which TRL and others mark, with 0, the tokens that are not to be learned.
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def is_peft_model(model: object) -> bool:
    peft_model = sys.modules.get("peft.peft_model")
    return peft_model is not None and isinstance(model, peft_model.PeftModel)


def without_peft(model: Any) -> Any:
    """What a `PeftModel` wraps, with the adapter's layers in it. Any other model as it is."""
    return model.get_base_model() if is_peft_model(model) else model


def is_plain(model: object) -> bool:
    """Whether it is called as a Hugging Face model is, which peft does not change."""
    return is_hf_model(without_peft(model))


def has_usual_loss(model: object) -> bool:
    """Whether it is one of transformers' own models whose loss is one mean over its labels."""
    inner = without_peft(model)
    if not (is_plain(model) and type(inner).__module__.startswith("transformers.")):
        return False
    balances_experts = getattr(inner.config.get_text_config(), "output_router_logits", False)
    return type(inner).__name__.endswith(_USUAL_HEADS) and not balances_experts


def hf_models_in(model: object) -> list[Any]:
    return list(_outermost(model, is_hf_model, "").values())


def hf_model_in(model: object) -> Any:
    """The Hugging Face model that `model` is or holds, or None. Of several, the first trained."""
    found = hf_models_in(model)
    return next(filter(_is_trained, found), found[0] if found else None)


def adapters_in(model: object) -> dict[str, Any]:
    """Each `PeftModel` that has something to train, by the prefix of its parameters' names."""
    found = _outermost(model, is_peft_model, "")
    return {prefix: adapted for prefix, adapted in found.items() if _is_trained(adapted)}


def takes(model: Any, name: str) -> bool:
    """Whether `model` can be given this keyword."""
    parameters = inspect.signature(without_peft(model).forward).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def call_with(model: Any, batch: Mapping[str, Any]) -> Any:
    """Call a Hugging Face model, or a module that holds one, on those columns that it takes."""
    columns = {"labels" if name == "label" else name: value for name, value in batch.items()}
    parameters = inspect.signature(without_peft(model).forward).parameters
    if is_plain(model):
        cache = {"use_cache": False} if "use_cache" in parameters else {}
        return model(**columns | cache, return_dict=True)
    if "label" in parameters and "labels" in columns and "labels" not in parameters:
        columns["label"] = columns.pop("labels")
    given = {name: value for name, value in columns.items() if takes(model, name)}
    with without_caches(model):
        if len(parameters) == 1 and not given:  # As in `forward(self, batch)`.
            return model(dict(batch))
        try:
            inspect.signature(without_peft(model).forward).bind(**given)
        except TypeError as error:
            raise InputError(
                f"{type(model).__name__}.forward is given the batch's {', '.join(batch)} by name, "
                f"but is {error}. Name its parameters so, or set `objective`."
            ) from None
        return model(**given)


def with_masked_labels(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch with its loss masks folded into `labels`, but for any that `forward` names."""
    batch, named = dict(batch), inspect.signature(without_peft(model).forward).parameters
    for name in [name for name in LOSS_MASKS if name in batch and name not in named]:
        mask, labels = batch.pop(name), batch.get("labels", batch.get("input_ids"))
        if labels is None or labels.shape != getattr(mask, "shape", None):
            raise InputError(
                f"data: {name} must have a 0 or a 1 for each label. Pad it as they are."
            )
        batch["labels"] = labels.masked_fill(mask == 0, -100)
    return batch


def loss_in(output: Any) -> Any:
    """The loss, if a model gave one: as `loss`, alone, or as the one number in a tuple."""
    if isinstance(output, Mapping):
        return output.get("loss")
    parts = output if isinstance(output, tuple | list) else [getattr(output, "loss", output)]
    return next((part for part in parts if getattr(part, "ndim", None) == 0), None)


def needs_labels(model: Any) -> bool:
    """Whether it gives no outputs without them, as a decoder that follows an encoder."""
    parameters = inspect.signature(without_peft(model).forward).parameters
    if any(name in LABELS and p.default is p.empty for name, p in parameters.items()):
        return True
    inner = hf_model_in(model)
    return bool(inner.config.is_encoder_decoder and inner.can_generate())


@contextmanager
def without_caches(model: nn.Module) -> Iterator[None]:
    """Turn `use_cache` off, as a layer that `remat` runs again would cache its keys twice."""
    configs = [m.config.get_text_config() for m in hf_models_in(model)]
    caching = [config for config in configs if getattr(config, "use_cache", False)]
    for config in caching:
        config.use_cache = False
    try:
        yield
    finally:
        for config in caching:
            config.use_cache = True


def _is_trained(model: nn.Module) -> bool:
    return any(weight.requires_grad for weight in model.parameters())


def _outermost(model: object, is_wanted: Callable[[Any], bool], prefix: str) -> dict[str, Any]:
    if is_wanted(model):
        return {prefix: model}
    found: dict[str, Any] = {}
    for name, child in model.named_children() if isinstance(model, nn.Module) else ():
        found |= _outermost(child, is_wanted, f"{prefix}{name}.")
    return found
