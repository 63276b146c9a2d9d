"""The models and data of line.yaml and least_squares.yaml."""

import numpy as np
import torch
from torch import nn


class Line(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.zeros(()))
        self.intercept = nn.Parameter(torch.zeros(()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.slope * x + self.intercept


def noisy_line(points: int = 8192) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, points)
    return x, 3 * x - 1 + random.normal(0, 0.5, points)


class Coefficients(nn.Module):
    """A model needs no `forward` when an objective says what to do with its parameters."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.zeros(size))


def least_squares(rows: int, size: int) -> dict[str, torch.Tensor]:
    """A matrix of random signs, kept in one byte each, and its noisy product with a vector."""
    random = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (rows, size), generator=random, dtype=torch.int8).mul_(2).sub_(1)
    truth = torch.randn(size, generator=random) / size**0.5
    product = torch.cat([block.float() @ truth for block in signs.split(1024)])
    return {"row": signs, "value": product + 0.01 * torch.randn(rows, generator=random)}


def squared_error(model: Coefficients, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return (batch["row"].float() @ model.values - batch["value"]).square().mean() / 2
