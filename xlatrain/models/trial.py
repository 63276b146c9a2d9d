"""Runs a model once on the host, without changing what it has learned."""

import torch
from torch import nn

from xlatrain.models.modes import modes_of, restore_modes


def run_on_zeros(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    modes = modes_of(model)
    with torch.no_grad():
        model.eval()(torch.zeros(1, *input_shape))
        restore_modes(modes)
