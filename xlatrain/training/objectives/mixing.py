"""Mixup and CutMix: each example of a batch is mixed with the one before it."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map

from xlatrain.backends.protocols import Uploader
from xlatrain.data.sources.vision.boxes import cut_box
from xlatrain.data.sources.vision.views import Span, View, is_map
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data
from xlatrain.trees import Tensors

_QUANTILES = 1024


class Mixed(NamedTuple):
    """A mixed batch, whose loss is `share` of that for `own` and the rest of that for `other`."""

    inputs: Tensors
    own: torch.Tensor
    other: torch.Tensor
    # At least a half, so that accuracy is of the stronger label.
    share: torch.Tensor


class Mixer:
    """Mixes a batch's inputs and its target. With Mixup and CutMix, each batch draws one."""

    def __init__(self, section: Data, backend: Uploader) -> None:
        # Beta's sampler does not run on the device, so a draw picks one of its quantiles.
        self._blended = backend.upload(_beta_quantiles(section.mixup)) if section.mixup else None
        self._cut = backend.upload(_beta_quantiles(section.cutmix)) if section.cutmix else None

    def __call__(self, inputs: Tensors, target: torch.Tensor) -> Mixed:
        ways = [(_mixup, self._blended), (_cutmix, self._cut)]
        results = [mix(inputs, target, _draw(shares)) for mix, shares in ways if shares is not None]
        if len(results) == 1:
            return results[0]
        blended, cut = results
        is_cut = torch.rand((), device=cut.share.device) < 0.5
        return tree_map(lambda a, b: torch.where(is_cut, a, b), cut, blended)


def _draw(shares: torch.Tensor) -> torch.Tensor:
    return shares.index_select(0, torch.randint(_QUANTILES, (1,), device=shares.device))[0]


def _mixup(inputs: Tensors, target: torch.Tensor, share: torch.Tensor) -> Mixed:
    share = torch.maximum(share, 1 - share)
    blended = [share * x + (1 - share) * x.roll(1, 0) for x in inputs]
    return Mixed(blended, target, target.roll(1, 0), share)


def _cutmix(inputs: Tensors, target: torch.Tensor, share: torch.Tensor) -> Mixed:
    if [x.ndim for x in inputs] != [4]:
        raise InputError(
            "data.cutmix needs one input, shaped (batch, channels, height, width), but got "
            f"{[list(x.shape) for x in inputs]}. Use data.mixup."
        )
    (images,) = inputs
    inside = cut_box(images, share).mask(images)
    area = inside.float().mean()
    is_others = inside != (area > 0.5)
    cut, share = [torch.where(is_others, images.roll(1, 0), images)], torch.maximum(area, 1 - area)
    if target.ndim < 3:
        return Mixed(cut, target, target.roll(1, 0), share)
    size = images.shape[2], images.shape[3]
    if not is_map(target, size):
        raise InputError(
            "data.cutmix cuts a mask with its image, but a target of shape "
            f"{list(target.shape[1:])} does not fit images of {list(size)} pixels. Use data.mixup."
        )
    # Each pixel keeps the label of the image that it came from.
    at_its_size = View(Span(), Span(), size, (target.shape[-2], target.shape[-1]))
    target = torch.where(at_its_size.moved(is_others[0]), target.roll(1, 0), target)
    return Mixed(cut, target, target, share)


@cache
def _beta_quantiles(alpha: float) -> torch.Tensor:
    draws = np.random.default_rng(0).beta(alpha, alpha, 256 * _QUANTILES)
    middles = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    return torch.tensor(np.quantile(draws, middles), dtype=torch.float32)
