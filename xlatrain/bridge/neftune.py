"""NEFTune, whose noise shrinks with a batch's length: that of the collator, without our padding."""

from typing import Any

import torch
from torch import nn
from transformers.integrations.neftune import neftune_post_forward_hook

from xlatrain.bridge.trainers.base import Inputs


def width_of(inputs: Inputs) -> float:
    ids = inputs.get("input_ids")
    return float(ids.shape[-1]) if isinstance(ids, torch.Tensor) else 0.0


def note_padding(model: nn.Module, inputs: Inputs, collated_width: torch.Tensor) -> None:
    """Call it before each forward pass in training."""
    for module in model.modules():
        if _add_noise in module._forward_hooks.values():
            module.positions_added = width_of(inputs) - collated_width


def replace_hooks(model: nn.Module) -> None:
    """Put ours in the place of transformers' own."""
    for module in model.modules():
        hooks = module._forward_hooks
        hooks.update({k: _add_noise for k, h in hooks.items() if h is neftune_post_forward_hook})


def _add_noise(module: Any, _: Any, output: torch.Tensor) -> torch.Tensor:
    """If it embeds something of another length than `input_ids`, the trial of padding shows it."""
    if not module.training:
        return output
    size = (output.size(1) - module.positions_added) * output.size(2)
    noise = torch.zeros_like(output).uniform_(-1, 1)
    return output + noise * (module.neftune_noise_alpha / size.sqrt())
