"""The model of variational.yaml, whose exact posterior is known.

    level ~ Normal(0, 10)      z[i] ~ Normal(level, 1)      reading[i] ~ Normal(z[i], 1)
    log(rate) is flat          count[i] ~ Poisson(rate)

The guide is a Normal for each of level, z[i] given level, and log(rate). The first two can match
the posterior exactly; the rate's is a Gamma, which is all but log-normal.
"""

import torch
from torch import nn
from torch.distributions import Normal, Poisson, kl_divergence
from torch.utils.data import DataLoader, Dataset

# Draws for each estimate of the ELBO. They are cheap, and make its gradient far less noisy.
DRAWS = 32


class Measurements(Dataset):
    """Made a row at a time, like data that is too large to keep on the device."""

    def __init__(self, rows: int) -> None:
        random = torch.Generator().manual_seed(0)
        self.readings = (3 + 2**0.5 * torch.randn(rows, generator=random)).tolist()
        self.counts = torch.poisson(torch.full((rows,), 4.0), generator=random).tolist()

    def __len__(self) -> int:
        return len(self.readings)

    def __getitem__(self, row: int) -> tuple[float, float]:
        return self.readings[row], self.counts[row]


def measurements(rows: int) -> DataLoader:
    return DataLoader(Measurements(rows))


class Guide(nn.Module):
    """Each pair holds a mean and the logarithm of a standard deviation."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.level = nn.Parameter(torch.tensor([0.0, -2.0]))
        self.log_rate = nn.Parameter(torch.tensor([0.0, -3.0]))
        self.pull = nn.Parameter(torch.zeros(()))  # How far each z follows the level.
        self.local_z = nn.Parameter(torch.zeros(rows, 2))


def normal(parameter: torch.Tensor) -> Normal:
    return Normal(parameter[..., 0], parameter[..., 1].exp())


def mirrored_draws(guide: Normal) -> torch.Tensor:
    """Pairs on either side of the mean cancel the noise in the mean's gradient."""
    draws = guide.rsample((DRAWS // 2,))
    return torch.cat([draws, 2 * guide.mean - draws]).view(DRAWS, -1)


def negative_elbo(
    guide: Guide,
    batch: tuple[torch.Tensor, torch.Tensor],
    indices: torch.Tensor,
    dataset_size: int,
    step: torch.Tensor,
) -> torch.Tensor:
    """For each row, so the global terms are shared out among all the rows."""
    readings, counts = batch
    guides = normal(guide.level), normal(guide.log_rate), normal(guide.local_z[indices])
    level, log_rate, z = map(mirrored_draws, guides)
    z = z + guide.pull * (level - guides[0].mean)

    likelihood = Normal(z, 1).log_prob(readings) + Poisson(log_rate.exp()).log_prob(counts)
    local_terms = Normal(level, 1).log_prob(z) + guides[2].entropy()
    prior = Normal(torch.zeros_like(guides[0].mean), 10)
    global_terms = guides[1].entropy() - kl_divergence(guides[0], prior)
    annealing = ((step + 1) / 50).clamp(max=1)
    return -(likelihood + annealing * (local_terms + global_terms / dataset_size)).mean()
