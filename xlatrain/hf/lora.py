"""LoRA through peft: adding an adapter to a model, and writing the files that peft loads."""

import copy
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from xlatrain.errors import InputError, first_line
from xlatrain.hf.library import import_supported, is_hf_model
from xlatrain.hf.models import (
    CAUSAL_LM,
    CLASSIFIER,
    CLASSIFIERS,
    SEQ2SEQ,
    TOKEN_CLASSIFIER,
    new_modules,
    task_of,
)
from xlatrain.hf.vocabulary import new_tokens, token_layers
from xlatrain.hf.wrappers import adapters_in, hf_model_in
from xlatrain.patterns import matching
from xlatrain.recipe.schema import Lora
from xlatrain.seeding import keeping_generators, seeded
from xlatrain.trees import Named

_TASK_TYPES = {
    SEQ2SEQ: "SEQ_2_SEQ_LM",
    CAUSAL_LM: "CAUSAL_LM",
    CLASSIFIER: "SEQ_CLS",
    TOKEN_CLASSIFIER: "TOKEN_CLS",
}
_ALL_LINEAR = "all-linear"


def peft() -> ModuleType:
    return import_supported("peft", "model.lora needs")


def with_lora(model: nn.Module, section: Lora) -> nn.Module:
    """Add an adapter, and freeze what it adapts.

    In a module that holds a Hugging Face model, that one is adapted, and the rest trains as it is.
    """
    if adapters_in(model):
        raise InputError("model.lora: this model already has an adapter. Remove one of the two.")
    inner = hf_model_in(model)
    if inner is None or inner is model:
        return _adapted(model, section)
    adapted = _adapted(inner, section)
    for module in [module for module in model.modules() if inner in module._modules.values()]:
        module._modules.update({n: adapted for n, m in module._modules.items() if m is inner})
    return model


def _adapted(model: Any, section: Lora) -> nn.Module:
    library, task = peft(), task_of(model) if is_hf_model(model) else None
    whole = _trained_whole(model, task)
    targets = _targets(model, section.targets, whole)
    config = library.LoraConfig(
        r=section.r,
        lora_alpha=section.alpha or 2 * section.r,
        lora_dropout=section.dropout,
        target_modules=targets,
        trainable_token_indices=_trained_tokens(model, [*targets, *whole]),
        modules_to_save=whole or None,
        task_type=_TASK_TYPES.get(task or ""),
    )
    # The adapter starts alike, however many numbers the base drew.
    with keeping_generators(), seeded(torch.initial_seed()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft has then fixed it.
        try:
            return library.get_peft_model(model, config).train(model.training)
        except (ValueError, TypeError) as error:
            reason = first_line(error)
            raise InputError(f"model.lora: peft cannot adapt this model. {reason}") from None


def _trained_whole(model: Any, task: str | None) -> list[str]:
    """A classifier's head, and whatever else the base's files lack. An adapter must hold them."""
    if task in CLASSIFIERS:
        children = (n for n, child in model.named_children() if child is not model.base_model)
        heads = [name for name in children if list(getattr(model, name).parameters())]
        return [*heads, *(name for name in new_modules(model) if not _is_within(name, heads))]
    classifier = model.get_classifier() if hasattr(model, "get_classifier") else None
    if classifier is None and type(model).__module__.startswith("torchvision."):
        classifier = [m for m in model.modules() if isinstance(m, nn.Linear)][-1:]
    layers = classifier if isinstance(classifier, list | tuple) else [classifier]
    return [name for name, module in model.named_modules() if module in layers]


def _trained_tokens(model: Any, adapted: list[str]) -> dict[str, list[int]] | None:
    """The rows of added tokens, which the base's files lack, in each layer that has them."""
    if not (tokens := new_tokens(model)):
        return None
    layers = token_layers(model)
    if both := [name for name in layers if name in adapted]:
        raise InputError(
            f"model.lora.targets: the adapter trains the added tokens' rows of {both[0]}, and "
            "cannot also adapt that layer. Leave it out."
        )
    return dict.fromkeys(layers, tokens)


def _targets(model: Any, patterns: Sequence[str], whole: list[str]) -> list[str]:
    """The full names of the layers to adapt. A pattern may be just the end of one, as in peft."""
    modules = {n: m for n, m in model.named_modules() if n and not _is_within(n, whole)}
    output = model.get_output_embeddings() if is_hf_model(model) else None
    # nn.MultiheadAttention reads its output layer's weight, and would pass over an adapter.
    unused = {m.out_proj for m in modules.values() if isinstance(m, nn.MultiheadAttention)}
    linear = [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        if module not in unused
    ]
    chosen: list[str] = []
    for pattern in patterns or [_ALL_LINEAR]:
        if pattern == _ALL_LINEAR:
            chosen += [name for name in linear if modules[name] is not output]
            continue
        named = [name for name in modules if f".{name}".endswith(f".{pattern}")]
        named = named or matching(modules, [pattern], "model.lora.targets", "module")
        layers = [
            name for name in named if not modules[name]._modules and _has_matrix(modules[name])
        ]
        layers += [name for name in linear if _is_within(name, named)]
        if not (layers := [name for name in layers if modules[name] not in unused]):
            raise InputError(f"model.lora.targets: '{pattern}' names no layer that LoRA adapts.")
        chosen += layers
    if not chosen:
        raise InputError("model.lora: the model has no linear layer. Set model.lora.targets.")
    return list(dict.fromkeys(chosen))


def _has_matrix(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) > 1


def _is_within(name: str, outer: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{other}.") for other in outer)


def write_adapter(model: nn.Module, trained: Named, folder: Path, is_users: bool) -> None:
    """Write what `PeftModel.from_pretrained` loads, if `model` has just one adapted part.

    `trained` takes the place of the model's own values. A user may have resized the embeddings,
    which peft then finds out, and saves too.
    """
    if len(adapters := adapters_in(model)) != 1:
        return
    ((prefix, adapted),) = adapters.items()
    own = {n.removeprefix(prefix): t for n, t in trained.items() if n.startswith(prefix)}
    if adapted.active_peft_config.is_prompt_learning:  # peft runs its encoder to save a prompt.
        adapted = _holding(adapted, own)
    state = adapted.state_dict() | {name: tensor.clone() for name, tensor in own.items()}
    embeddings = "auto" if is_users else False
    adapted.save_pretrained(str(folder), state_dict=state, save_embedding_layers=embeddings)
    (folder / "README.md").unlink(missing_ok=True)  # A blank model card.
    if not adapted.active_peft_config.is_prompt_learning:
        name = adapted.active_adapter
        _add_norms(adapted, state, folder if name == "default" else folder / name)


def _add_norms(adapted: Any, state: Named, folder: Path) -> None:
    """Add the frozen BatchNorms to the saved adapter, as training moves their statistics.

    peft loads only those that `modules_to_save` lists.
    """
    modules = {
        name: module
        for name, module in adapted.get_base_model().named_modules()
        if not {"original_module", "modules_to_save"} & set(name.split("."))
    }
    norms = [n for n, m in modules.items() if m._buffers.get("running_mean") is not None]
    if not norms:
        return
    # peft takes each name as the end of one.
    within = tuple(f"base_model.model.{n}." for n in modules if n.endswith(tuple(norms)))
    added = {name: tensor.clone() for name, tensor in state.items() if name.startswith(within)}
    weights, settings = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    save_file(load_file(weights) | added, draft := folder / "draft", {"format": "pt"})
    draft.replace(weights)
    config = json.loads(settings.read_bytes())
    config["modules_to_save"] = [*(config.get("modules_to_save") or []), *norms]
    settings.write_text(json.dumps(config, indent=2))


def _holding(model: nn.Module, values: Named) -> Any:
    """A copy in evaluation mode with these parameters. It shares the others."""
    weights = {
        id(weight): nn.Parameter(values[name]) if name in values else weight
        for name, weight in model.named_parameters()
    }
    return copy.deepcopy(model, weights).eval()
