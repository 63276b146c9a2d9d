"""Runs a model once on the host, without changing what it has learned."""

import torch
from torch import nn


def run_on_zeros(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    modes = {module: module.training for module in model.modules()}
    with torch.no_grad():
        model.eval()(torch.zeros(1, *input_shape))
    for module, training in modes.items():
        module.training = training
