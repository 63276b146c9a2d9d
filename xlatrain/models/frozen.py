"""Weights that are not trained: the type that they are held in, and an adapter's base."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from xlatrain.errors import InputError
from xlatrain.hf.wrappers import adapters_in, hf_model_in
from xlatrain.models.copying import copy_model
from xlatrain.models.quantized_layers import quantize_layers, quantized_layers
from xlatrain.recipe.schema import Recipe
from xlatrain.sharding.deferred import Deferred, as_stored, bytes_of, loaded

_ELEMENTS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Base:
    """The frozen weights under an adapter. A run names them, and does not store them."""

    # Its hub name or folder, if it has one.
    name: str
    sha256: str
    # Its tensors' names in the state dict, and those of them that bf16 holds exactly.
    keys: frozenset[str]
    fit_bf16: frozenset[str]
    # The distinct factors by which LoRA's layers are added to it. No tensor holds them.
    scales: tuple[float, ...]

    def reference(self) -> dict[str, Any]:
        return {"name": self.name, "sha256": self.sha256, "scales": list(self.scales)}


def base_of(model: nn.Module) -> Base | None:
    """Checksum the frozen weights under the model's adapter. None if it has no adapter."""
    if not adapters_in(model):
        return None
    weights = model.named_parameters(remove_duplicate=False)
    keys = frozenset(name for name, weight in weights if not weight.requires_grad)
    digests, fit_bf16 = [], set()
    for name, weight in model.named_parameters():
        # peft keeps the random head that a trained one replaces.
        if name in keys and ".original_module." not in name and not weight.is_meta:
            digest, fits = _digest(weight)
            digests.append(digest)
            fit_bf16 |= {name} if fits else set()
    name = getattr(hf_model_in(model), "name_or_path", "")
    # Sorted and nameless, as a library's next version may arrange its layers anew.
    sha256 = hashlib.sha256(b"".join(sorted(digests))).hexdigest()
    found = (getattr(m, "scaling", None) for m in model.modules() if hasattr(m, "lora_A"))
    scales = {float(s) for by_name in found if isinstance(by_name, dict) for s in by_name.values()}
    return Base(name, sha256, keys, frozenset(fit_bf16), tuple(sorted(scales)))


def _digest(weight: torch.Tensor) -> tuple[bytes, bool]:
    """A SHA-256 of the values that does not depend on their dtype, and whether bf16 holds them."""
    digest, fits = hashlib.sha256(), weight.is_floating_point()
    for part in as_stored(weight.detach()).reshape(-1).split(_ELEMENTS_AT_ONCE):
        if part.is_floating_point() and part.dtype != torch.bfloat16:
            is_exact = part.bfloat16().to(part.dtype).equal(part)
            part, fits = part.bfloat16() if is_exact else part.float(), fits and is_exact
        digest.update(bytes_of(part.contiguous()))
    return digest.digest(), fits


def require_same_base(saved: dict[str, Any], now: dict[str, Any] | None, holder: str) -> None:
    """Refuse an adapter, which `holder` has stored, on any base but its own."""
    if now is None:
        raise InputError(
            f"{holder} holds an adapter, but the model has none. Set model.lora as in that run, "
            "or make a whole model of it with `xlatrain merge`."
        )
    if saved["sha256"] != now["sha256"]:
        old, new = (f"{b['name'] or 'weights'} (SHA-256 {b['sha256'][:12]})" for b in (saved, now))
        raise InputError(
            f"{holder} holds an adapter for another base model: it was trained on {old}, and this "
            f"is {new}. Give it the weights that it was trained on, or start a run in another "
            "output_dir."
        )


def describe_rescaling(saved: dict[str, Any], now: Base, holder: str) -> str | None:
    """A note, if the adapter that `holder` has stored was trained at another scale."""
    if not saved.get("scales") or tuple(saved["scales"]) == now.scales:
        return None
    old, new = (", ".join(f"{s:g}" for s in scales) for scales in (saved["scales"], now.scales))
    return (
        f"The adapter in {holder} was trained with alpha / r = {old}, and now has {new}, so the "
        "model gives other outputs. To start from the same model, set LoRA's alpha as in that run."
    )


def frozen_names(model: nn.Module, recipe: Recipe, base: Base | None) -> list[str]:
    """The parameters that no step changes. A user's own step may move any but a base's."""
    if recipe.step and not base:
        return []
    inside = tuple(adapters_in(model)) if recipe.step else ("",)
    weights = model.named_parameters()
    return [name for name, w in weights if not w.requires_grad and name.startswith(inside)]


def quantize_frozen(model: nn.Module, recipe: Recipe, base: Base | None) -> None:
    """Put the linear layers under an adapter in 8 or 4 bits, if `model.frozen_dtype` says so."""
    if not recipe.model.is_quantized:
        return
    wish = recipe.model.frozen_dtype
    if base is None:
        raise InputError(
            f"model.frozen_dtype: {wish} is for the base of an adapter, as a run could not save "
            "the original weights. Set model.lora, or choose bf16."
        )
    if not quantize_layers(model, frozen_names(model, recipe, base), wish):
        raise InputError(f"model.frozen_dtype: {wish} finds no frozen linear layer. Choose bf16.")


def downcast_frozen(
    model: nn.Module, frozen: Iterable[str], recipe: Recipe, base: Base | None, device: str
) -> None:
    """Put frozen matrices in bf16, as `model.frozen_dtype` says. Vectors are too small to gain."""
    wish = "auto" if recipe.model.is_quantized else recipe.model.frozen_dtype
    if wish == "bf16" or (wish == "auto" and base and recipe.precision == "bf16"):
        chosen = set(frozen)
    elif wish == "auto" and base and device != "cpu":  # A CPU would make fp32 copies at each step.
        chosen = set(frozen) & base.fit_bf16
    else:
        chosen = set()
    scales = {id(layer.weight_scales) for layer in quantized_layers(model)}
    for name, weight in model.named_parameters():
        is_matrix = weight.ndim > 1 and id(weight) not in scales
        if name in chosen and is_matrix and weight.dtype == torch.float32:
            weight.data = weight.data.bfloat16()


def in_fp32(cpu_model: nn.Module) -> nn.Module:
    """A copy that runs on the host. The model itself may have weights in bf16, or on a disk."""
    return copy_model(
        cpu_model,
        {
            id(weight): nn.Parameter(_upcast(loaded(weight.detach())), weight.requires_grad)
            for weight in cpu_model.parameters()
            if weight.dtype == torch.bfloat16 or isinstance(weight, Deferred)
        },
    )


def _upcast(values: torch.Tensor) -> torch.Tensor:
    return values.float() if values.is_floating_point() else values
