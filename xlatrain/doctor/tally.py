"""A model with one weight for each core, which only that core's example can move."""

import torch
from torch import nn


class Tally(nn.Module):
    def __init__(self, cores: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(cores))


def examples(cores: int) -> torch.utils.data.TensorDataset:
    return torch.utils.data.TensorDataset(torch.eye(cores))


def objective(model: Tally, batch: tuple[torch.Tensor]) -> torch.Tensor:
    """A mean over the cores' examples, so its gradient is -1 / cores for every weight."""
    return -(model.weight * batch[0]).sum(1).mean()
