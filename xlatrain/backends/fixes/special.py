"""Special functions that torch.distributions needs and XLA lacks, as series."""

import math

import torch

from xlatrain.backends.fixes.kernels import Kernel

# Stirling's series is good to single precision from here on.
_SHIFT = 6


def lgamma(_: Kernel, given: torch.Tensor) -> torch.Tensor:
    x, positive, angle = _reflected(given)
    z = positive + _SHIFT
    series = (1 / 12 - (1 / 360 - 1 / (1260 * z * z)) / (z * z)) / z
    value = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series
    value = value - sum((positive + i).log() for i in range(_SHIFT))
    value = torch.where(x < 0, math.log(math.pi) - angle.sin().log() - value, value)
    return torch.where(x.isinf(), math.inf, value).to(given.dtype)


def digamma(_: Kernel, given: torch.Tensor) -> torch.Tensor:
    x, positive, angle = _reflected(given)
    z = positive + _SHIFT
    series = (1 / 12 - (1 / 120 - 1 / (252 * z * z)) / (z * z)) / (z * z)
    value = z.log() - 0.5 / z - series - sum(1 / (positive + i) for i in range(_SHIFT))
    value = torch.where(x < 0, value - math.pi * angle.cos() / angle.sin(), value)
    return torch.where(angle == 0, math.nan, value).to(given.dtype)


def polygamma(kernel: Kernel, order: int, x: torch.Tensor) -> torch.Tensor:
    """TorchTPU's is NaN at infinity."""
    return torch.where(x == math.inf, 0 if order else math.inf, kernel(order, x))


def _reflected(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The branch that is not taken gets a harmless angle, or its gradient would be NaN."""
    x = x if x.dtype == torch.float64 else x.float()
    angle = math.pi * torch.where(x < 0, x - x.floor(), 0.25)
    return x, torch.where(x < 0, 1 - x, x), angle
