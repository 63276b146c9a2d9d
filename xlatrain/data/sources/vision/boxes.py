"""Random rectangles in images, drawn on the device as torchvision draws them on the host."""

import math
from typing import NamedTuple

import torch

# torchvision tries this many sizes, and takes the first that fits.
_ATTEMPTS = 10
_CROP_RATIOS = (3 / 4, 4 / 3)
_ERASED_AREAS, _ERASED_RATIOS = (0.02, 0.33), (0.3, 3.3)


class Boxes(NamedTuple):
    """A rectangle for each image, in pixels. They are whole numbers, held as floats."""

    top: torch.Tensor
    left: torch.Tensor
    height: torch.Tensor
    width: torch.Tensor

    def mask(self, images: torch.Tensor) -> torch.Tensor:
        """True inside the boxes, shaped (boxes, 1, height, width)."""

        def within(start: torch.Tensor, length: torch.Tensor, side: int) -> torch.Tensor:
            pixels = torch.arange(side, dtype=torch.float32, device=images.device)
            return (pixels >= start[:, None]) & (pixels < (start + length)[:, None])

        rows = within(self.top, self.height, images.shape[-2])
        columns = within(self.left, self.width, images.shape[-1])
        return rows[:, None, :, None] & columns[:, None, None, :]


def crop_boxes(images: torch.Tensor, least_area: float) -> Boxes:
    """As `RandomResizedCrop(scale=(least_area, 1))`."""
    rows, columns = images.shape[-2:]
    boxes, found = _draw(images, (least_area, 1.0), _CROP_RATIOS, margin=0)
    height = min(rows, round(columns / _CROP_RATIOS[0]))
    width = min(columns, round(rows * _CROP_RATIOS[1]))
    central = (rows - height) // 2, (columns - width) // 2, height, width
    return Boxes(*(torch.where(found, a, float(b)) for a, b in zip(boxes, central, strict=True)))


def erased_boxes(images: torch.Tensor, chance: float) -> Boxes:
    """As `RandomErasing(p=chance)`. An image that is spared gets an empty box."""
    boxes, found = _draw(images, _ERASED_AREAS, _ERASED_RATIOS, margin=1)
    is_erased = found & (torch.rand(len(images), device=images.device) < chance)
    return boxes._replace(height=boxes.height * is_erased)


def cut_box(images: torch.Tensor, kept_share: torch.Tensor) -> Boxes:
    """As `CutMix`: one box for the batch, around any pixel, and clipped at the edges."""
    edges = []
    for side in images.shape[-2:]:
        centre = (torch.rand(1, device=images.device) * side).floor()
        half = (0.5 * (1 - kept_share).sqrt() * side).floor()
        start = (centre - half).clamp(min=0)
        edges.append((start, (centre + half).clamp(max=side) - start))
    (top, height), (left, width) = edges
    return Boxes(top, left, height, width)


def _draw(
    images: torch.Tensor, areas: tuple[float, float], ratios: tuple[float, float], margin: int
) -> tuple[Boxes, torch.Tensor]:
    """Boxes at least `margin` smaller than the images, and whether each image got one."""
    count, (rows, columns), device = len(images), images.shape[-2:], images.device

    def uniform(low: float, high: float) -> torch.Tensor:
        return low + (high - low) * torch.rand(count, _ATTEMPTS, device=device)

    area, ratio = uniform(*areas) * (rows * columns), uniform(*map(math.log, ratios)).exp()
    heights, widths = (area / ratio).sqrt().round(), (area * ratio).sqrt().round()
    fits = (heights > 0) & (heights <= rows - margin) & (widths > 0) & (widths <= columns - margin)
    # Larger for an earlier attempt, and 0 for one that does not fit.
    rank = fits * torch.arange(_ATTEMPTS, 0, -1, dtype=torch.float32, device=device)
    first = fits & (rank == rank.amax(1, keepdim=True))
    height, width = (heights * first).sum(1), (widths * first).sum(1)
    top = (torch.rand(count, device=device) * (rows - height + 1)).floor()
    left = (torch.rand(count, device=device) * (columns - width + 1)).floor()
    return Boxes(top, left, height, width), fits.any(1)
