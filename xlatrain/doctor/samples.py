"""The model and the data of the longer trials, the same in every process."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

CLASSES = 8


def smooth_net() -> nn.Module:
    """No ReLU, dropout or BatchNorm, so that only rounding sets cores apart from plain PyTorch."""
    net = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 128),
        nn.LayerNorm(128),
        nn.Tanh(),
        nn.Linear(128, CLASSES),
    )
    generator = torch.Generator().manual_seed(0)
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5, generator=generator)
    return net


def images(train: int, val: int, side: int) -> tuple[TensorDataset, TensorDataset]:
    """Noise, labelled by which of its first pixels is the brightest."""
    pixels = torch.randn(train + val, 1, side, side, generator=torch.Generator().manual_seed(0))
    labels = pixels.flatten(1)[:, :CLASSES].argmax(1)
    return (
        TensorDataset(pixels[:train], labels[:train]),
        TensorDataset(pixels[train:], labels[train:]),
    )
