"""Image transforms that run on the device, inside the step.

Only tensor operations are used, and randomness comes from the device's generator, so a step that
includes them can be replayed. Resizing and cropping are one matrix product for each axis: that
suits a TPU, and gives the same result on every device, which F.interpolate does not.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from xlatrain.data.vision.boxes import Boxes, crop_boxes, erased_boxes
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data, Normalize


@dataclass(frozen=True)
class PrepareImages:
    """Flips, resizes, crops, normalizes and erases in the first tensor of a batch."""

    size: int | None = None
    crop: float = 0.0
    flip: bool = False
    normalize: Normalize | None = None
    resized_crop: float | None = None
    erase: float = 0.0

    @classmethod
    def of(cls, section: Data, size: int | None, normalize: Normalize | None) -> Self:
        return cls(size, section.crop, section.flip, normalize, section.resized_crop, section.erase)

    def __call__(self, batch: Any, training: bool) -> Any:
        (images, *rest), structure = tree_flatten(batch)
        _, rows, columns = self.output_shape(tuple(images.shape[1:]))
        white = 255 if images.dtype == torch.uint8 else 1
        if not (images.dtype == torch.uint8 or images.is_floating_point()):
            raise InputError(f"data: image options need uint8 or float images, not {images.dtype}.")
        # Scaling comes last: whole numbers up to 255 survive a TPU's bf16 products exactly.
        images = images.float()
        if training and self.flip:
            mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
            images = torch.where(mirrored, images.flip(-1), images)
        crop = self.crop if training else 0.0
        if training and self.resized_crop:
            images = resized_crops(images, crop_boxes(images, self.resized_crop), rows, columns)
        elif crop or images.shape[2:] != (rows, columns):
            images = _resample(images, rows, columns, crop)
        images = self._normalized(images, white)
        if training and self.erase:
            images = torch.where(erased_boxes(images, self.erase).mask(images), 0, images)
        return tree_unflatten([images, *rest], structure)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """What one image of `shape` becomes; an InputError if the options do not suit it."""
        if len(shape) != 3 or shape[2] <= 4 < min(shape[:2]):
            raise InputError(
                "data: image options need images of shape (channels, height, width), "
                f"but an example has shape {shape}."
            )
        if self.normalize:
            for key, values in self.normalize:
                if len(values) not in (1, shape[0]):
                    raise InputError(
                        f"data.normalize.{key} has {len(values)} values, "
                        f"but the images have {shape[0]} channel(s)."
                    )
        return (shape[0], self.size, self.size) if self.size else shape

    def _normalized(self, images: torch.Tensor, white: int) -> torch.Tensor:
        if self.normalize is None:
            return images if white == 1 else images * (1 / white)
        channels = max(len(self.normalize.mean), len(self.normalize.std))
        means, stds = (values * (channels // len(values)) for _, values in self.normalize)
        gain = [1 / (white * std) for std in stds]
        bias = [-mean / std for mean, std in zip(means, stds, strict=True)]
        return images * _per_channel(gain, images) + _per_channel(bias, images)


def _per_channel(values: list[float], images: torch.Tensor) -> torch.Tensor | float:
    if len(values) == 1:
        return values[0]
    return torch.tensor(values, device=images.device).view(-1, 1, 1)


def resized_crops(images: torch.Tensor, boxes: Boxes, rows: int, columns: int) -> torch.Tensor:
    """Each image's box, scaled to rows x columns."""
    down = _box_weights(boxes.top, boxes.height, images.shape[2], rows)
    across = _box_weights(boxes.left, boxes.width, images.shape[3], columns)
    return torch.einsum("nyh,nchx->ncyx", down, torch.einsum("nchw,nxw->nchx", images, across))


def _box_weights(start: torch.Tensor, length: torch.Tensor, side: int, kept: int) -> torch.Tensor:
    """Antialiased bilinear weights for one axis of each box: (boxes, kept, side)."""
    start, length = start.view(-1, 1, 1), length.view(-1, 1, 1)
    pixels = torch.arange(kept, dtype=torch.float32, device=start.device).unsqueeze(-1)
    sources = torch.arange(side, dtype=torch.float32, device=start.device) - start
    step = length / kept
    distances = (sources - ((pixels + 0.5) * step - 0.5)).abs()
    weights = (1 - distances / step.clamp(min=1)).clamp(min=0)
    weights = weights * ((sources >= 0) & (sources < length))
    return weights / weights.sum(-1, keepdim=True)


def _resample(images: torch.Tensor, rows: int, columns: int, crop: float) -> torch.Tensor:
    """Scale the images to cover rows x columns, keep the centre, and shift each at random."""
    height, width = images.shape[2:]
    down = _weights(images, height, max(rows, height * columns // width), rows, crop)
    across = _weights(images, width, max(columns, width * rows // height), columns, crop)
    each = "n" if crop else ""
    images = torch.einsum(f"nchw,{each}xw->nchx", images, across)
    return torch.einsum(f"{each}yh,nchx->ncyx", down, images)


def _weights(images: torch.Tensor, side: int, scaled: int, kept: int, crop: float) -> torch.Tensor:
    """Antialiased bilinear weights for one axis: (kept, side), for each example if cropping."""
    device = images.device
    pixels = torch.arange(kept, dtype=torch.float32, device=device).unsqueeze(-1)
    if crop:
        reach = max(1, round(crop * kept))
        draws = torch.rand(len(images), 1, 1, device=device) * (2 * reach + 1)
        pixels = pixels + (draws.floor() - reach)
    step = side / scaled
    centres = (pixels + (round((scaled - kept) / 2) + 0.5)) * step - 0.5
    distances = (torch.arange(side, dtype=torch.float32, device=device) - centres).abs()
    weights = (1 - distances / max(step, 1.0)).clamp(min=0)
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-6)
    return weights * ((pixels >= 0) & (pixels < kept)) if crop else weights
