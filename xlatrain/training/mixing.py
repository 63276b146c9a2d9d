"""Mixup and CutMix: each example of a batch is mixed with the one before it."""

from functools import cache

import numpy as np
import torch

from xlatrain.backends.interface import Backend
from xlatrain.data.vision.boxes import cut_box
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data
from xlatrain.trees import Tensors

_QUANTILES = 1024


class Mixer:
    """Gives the mixed inputs, and the share of each that is its own. Both kinds take turns.

    That share is at least a half, so that accuracy is of the stronger label.
    """

    def __init__(self, section: Data, backend: Backend) -> None:
        # Beta's sampler does not run on the device, so a draw picks one of its quantiles.
        self._blended = backend.upload(_beta_quantiles(section.mixup)) if section.mixup else None
        self._cut = backend.upload(_beta_quantiles(section.cutmix)) if section.cutmix else None

    def __call__(self, inputs: Tensors) -> tuple[Tensors, torch.Tensor]:
        ways = [(_mixup, self._blended), (_cutmix, self._cut)]
        results = [mix(inputs, _draw(shares)) for mix, shares in ways if shares is not None]
        if len(results) == 1:
            return results[0]
        (blended, blended_share), (cut, cut_share) = results
        is_cut = torch.rand((), device=cut_share.device) < 0.5
        mixed = [torch.where(is_cut, a, b) for a, b in zip(cut, blended, strict=True)]
        return mixed, torch.where(is_cut, cut_share, blended_share)


def _draw(shares: torch.Tensor) -> torch.Tensor:
    return shares.index_select(0, torch.randint(_QUANTILES, (1,), device=shares.device))[0]


def _mixup(inputs: Tensors, share: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    share = torch.maximum(share, 1 - share)
    return [share * x + (1 - share) * x.roll(1, 0) for x in inputs], share


def _cutmix(inputs: Tensors, share: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    if [x.ndim for x in inputs] != [4]:
        raise InputError(
            "data.cutmix needs one input, shaped (batch, channels, height, width), but got "
            f"{[list(x.shape) for x in inputs]}. Use data.mixup."
        )
    (images,) = inputs
    inside = cut_box(images, share).mask(images)
    area = inside.float().mean()
    is_others = inside != (area > 0.5)
    return [torch.where(is_others, images.roll(1, 0), images)], torch.maximum(area, 1 - area)


@cache
def _beta_quantiles(alpha: float) -> torch.Tensor:
    draws = np.random.default_rng(0).beta(alpha, alpha, 256 * _QUANTILES)
    middles = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    return torch.tensor(np.quantile(draws, middles), dtype=torch.float32)
