"""From rewards to advantages and to the log. Rewards are [prompts, completions], NaN for None."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from xlatrain.training.objectives.metrics import HostSums

_ADDED_TO_DEVIATION = 1e-4


def as_groups(values: Sequence[float | None], size: int) -> Tensor:
    numbers = [math.nan if value is None else value for value in values]
    return torch.tensor(numbers, dtype=torch.float64).view(-1, size)


def weighted_sum(rewards: Mapping[str, Tensor], weights: Sequence[float]) -> Tensor:
    """Of the rewards that apply to each completion, or NaN if none does. No weights is all 1."""
    each = torch.stack(list(rewards.values()), -1)
    total = (each * torch.tensor(weights or [1.0], dtype=each.dtype)).nansum(-1)
    return total.masked_fill(each.isnan().all(-1), math.nan)


def advantages_of(rewards: Tensor, scale: str | None) -> Tensor:
    """Each reward less its group's mean, over the deviation of its group, of all, or of none."""
    centred = rewards - rewards.nanmean(1, keepdim=True)
    centred[are_equal(rewards)] = 0  # Their mean may be rounded.
    if scale:
        among = rewards if scale == "group" else rewards.view(1, -1)
        centred /= _deviations(among)[:, None] + _ADDED_TO_DEVIATION
    return centred.nan_to_num(0).float()


def are_equal(rewards: Tensor) -> Tensor:
    """For each group, whether no two of its rewards differ."""
    return rewards.nan_to_num(-math.inf).amax(1) <= rewards.nan_to_num(math.inf).amin(1)


def reward_sums(total: Tensor, each: Mapping[str, Tensor]) -> HostSums:
    means = {
        "reward": total,
        **{f"reward/{name}": rewards for name, rewards in each.items()},
        "reward_std": _deviations(total.view(1, -1)),
        "equal_groups": are_equal(total).double(),
    }
    return {name: [float(t.nansum()), float((~t.isnan()).sum())] for name, t in means.items()}


def _deviations(rewards: Tensor) -> Tensor:
    """Each row's sample standard deviation."""
    squares = (rewards - rewards.nanmean(1, keepdim=True)).square().nansum(1)
    return (squares / ((~rewards.isnan()).sum(1) - 1).clamp(min=0)).sqrt()
