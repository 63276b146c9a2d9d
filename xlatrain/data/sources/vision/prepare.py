"""Image transforms that run on the device, inside the step.

Only tensor operations are used, and randomness comes from the device's generator, so a step that
includes them can be replayed. Resizing and cropping are one matrix product for each axis: that
suits a TPU, and gives the same result on every device, which F.interpolate does not.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils._pytree import tree_structure, tree_unflatten

from xlatrain.data.sources.vision.boxes import Boxes, crop_boxes, erased_boxes
from xlatrain.data.sources.vision.coordinates import named_parts, refuse_coordinates
from xlatrain.data.sources.vision.views import Size, Span, View, is_map, reflected
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data, Normalize


@dataclass(frozen=True)
class PrepareImages:
    """Flips, resizes, crops, normalizes and erases in the first tensor of a batch.

    Masks and other maps of the images move with them, unless `invariant` names them.
    """

    size: int | None = None
    crop: float = 0.0
    flip: bool = False
    normalize: Normalize | None = None
    resized_crop: float | None = None
    erase: float = 0.0
    invariant: tuple[str, ...] = ()

    @classmethod
    def of(cls, section: Data, size: int | None, normalize: Normalize | None) -> Self:
        options = section.crop, section.flip, normalize, section.resized_crop, section.erase
        return cls(size, *options, tuple(section.invariant))

    @property
    def moves_at_random(self) -> bool:
        return bool(self.flip or self.crop or self.resized_crop)

    def __call__(self, batch: Any, training: bool) -> Any:
        prepared, view = self.with_view(batch, training)
        if training and (self.moves_at_random or view.size != view.source):
            refuse_coordinates(self._other_parts(batch), view)
        return prepared

    def with_view(self, batch: Any, training: bool, reflects: bool = False) -> tuple[Any, View]:
        """The prepared batch, and what it shows of the images.

        `crop` fills with the image's reflection if it `reflects` or the batch has a map, as black
        pixels would have no true label.
        """
        parts, structure = named_parts(batch), tree_structure(batch)
        first, images = next(iter(parts.items()))
        _, rows, columns = self.output_shape(tuple(images.shape[1:]))
        white = 255 if images.dtype == torch.uint8 else 1
        if not (images.dtype == torch.uint8 or images.is_floating_point()):
            raise InputError(f"data: image options need uint8 or float images, not {images.dtype}.")
        source, size = tuple(images.shape[2:]), (rows, columns)
        maps = {
            n: part for n, part in self._other_parts(batch).items() if is_map(part, source, size)
        }
        # Scaling comes last: whole numbers up to 255 survive a TPU's bf16 products exactly.
        images, view = self._moved(images.float(), size, training, reflects or bool(maps))
        if (training and self.moves_at_random) or size != source:
            parts |= {name: view.moved(part) for name, part in maps.items()}
        images = self._normalized(images, white)
        if training and self.erase:
            images = torch.where(erased_boxes(images, self.erase).mask(images), 0, images)
        return tree_unflatten((parts | {first: images}).values(), structure), view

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

    def _other_parts(self, batch: Any) -> dict[str, Any]:
        """All but the images and what is `invariant`, by name."""
        _, *others = named_parts(batch).items()
        left = tuple(f"{name}." for name in self.invariant)
        return {name: part for name, part in others if not f"{name}.".startswith(left)}

    def _moved(
        self, images: torch.Tensor, size: Size, training: bool, reflects: bool
    ) -> tuple[torch.Tensor, View]:
        height, width = source = images.shape[2], images.shape[3]
        down, across, mirrored = Span(), Span(), None
        if training and self.flip:
            mirrored = torch.rand(len(images), 1, device=images.device) < 0.5
            images = torch.where(mirrored[..., None, None], images.flip(-1), images)
        crop = self.crop if training else 0.0
        if training and self.resized_crop:
            boxes = crop_boxes(images, self.resized_crop)
            images = resized_crops(images, boxes, *size)
            down = Span(boxes.top[:, None] / height, boxes.height[:, None] / height)
            across = Span(boxes.left[:, None] / width, boxes.width[:, None] / width)
        elif crop or source != size:
            images, down, across = _resample(images, *size, crop, reflects)
        return images, View(down, across._replace(mirrored=mirrored), source, size)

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


def _resample(
    images: torch.Tensor, rows: int, columns: int, crop: float, reflects: bool
) -> tuple[torch.Tensor, Span, Span]:
    """Scale the images to cover rows x columns, keep the centre, and shift each at random."""
    height, width = images.shape[2:]
    tall, wide = max(rows, height * columns // width), max(columns, width * rows // height)
    down, down_span = _weights(images, height, tall, rows, crop, reflects)
    across, across_span = _weights(images, width, wide, columns, crop, reflects)
    each = "n" if crop else ""
    images = torch.einsum(f"nchw,{each}xw->nchx", images, across)
    return torch.einsum(f"{each}yh,nchx->ncyx", down, images), down_span, across_span


def _weights(
    images: torch.Tensor, side: int, scaled: int, kept: int, crop: float, reflects: bool
) -> tuple[torch.Tensor, Span]:
    """Antialiased bilinear weights for one axis: (kept, side), for each example if cropping."""
    device, margin = images.device, round((scaled - kept) / 2)
    span = Span(margin / scaled, kept / scaled)
    pixels = torch.arange(kept, dtype=torch.float32, device=device).unsqueeze(-1) + 0.5
    if crop:
        reach = max(1, round(crop * kept))
        shifts = (torch.rand(len(images), 1, 1, device=device) * (2 * reach + 1)).floor() - reach
        pixels = reflected(pixels + shifts, kept) if reflects else pixels + shifts
        span = span._replace(shift=shifts[:, 0] / kept)
    step = side / scaled
    centres = (pixels + margin) * step - 0.5
    distances = (torch.arange(side, dtype=torch.float32, device=device) - centres).abs()
    weights = (1 - distances / max(step, 1.0)).clamp(min=0)
    weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-6)
    return weights * ((pixels >= 0) & (pixels < kept)) if crop else weights, span
