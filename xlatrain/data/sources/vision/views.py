"""Which part of each image a model is shown, and moving masks and other maps to match."""

from typing import NamedTuple

import torch

Size = tuple[int, int]

# A smaller grid may be a list of boxes or points that happens to have the images' proportions.
_LEAST_SIDE = 8
# In pixels. A centre that falls on the edge between two takes the later one, as in torchvision.
_NUDGE = 1e-4


class Span(NamedTuple):
    """What a view covers along one axis. Each part is a number, or a column with a row an image."""

    # As shares of the image's side.
    start: torch.Tensor | float = 0.0
    length: torch.Tensor | float = 1.0
    # How far the view is then moved, as a share of its own side.
    shift: torch.Tensor | float = 0.0
    # Whether the image was mirrored first.
    mirrored: torch.Tensor | None = None

    def in_image(self, places: torch.Tensor) -> torch.Tensor:
        """Where places in the view lie in the image. Those shifted over its edge are reflected."""
        return self._mirror(self.start + reflected(places + self.shift, 1) * self.length)

    def in_view(self, places: torch.Tensor) -> torch.Tensor:
        """Where places in the image lie in the view: outside 0 to 1 if it does not show them."""
        return (self._mirror(places) - self.start) / self.length - self.shift

    def _mirror(self, places: torch.Tensor) -> torch.Tensor:
        return places if self.mirrored is None else torch.where(self.mirrored, 1 - places, places)


class View(NamedTuple):
    """How a batch's images were flipped, cropped and resized."""

    down: Span
    across: Span
    # The images' size before, and after.
    source: Size
    size: Size

    def moved(self, maps: torch.Tensor) -> torch.Tensor:
        """Maps of the images, as maps of the view. Each pixel takes its nearest one's value."""
        sizes = self.size if maps.shape[-2:] == self.source else maps.shape[-2:]
        rows, columns = (
            span.in_image(_centres(size, maps))
            for span, size in zip((self.down, self.across), sizes, strict=True)
        )
        return _sampled(maps, rows, columns)

    def moved_to(self, other: "View", maps: torch.Tensor, unseen: torch.Tensor) -> torch.Tensor:
        """Maps of this view, as maps of another. What this one does not show is from `unseen`."""
        rows = self.down.in_view(other.down.in_image(_centres(maps.shape[-2], maps)))
        columns = self.across.in_view(other.across.in_image(_centres(maps.shape[-1], maps)))
        seen = ((rows >= 0) & (rows < 1))[:, :, None] & ((columns >= 0) & (columns < 1))[:, None, :]
        seen = seen.view(len(maps), *[1] * (maps.ndim - 3), *maps.shape[-2:])
        return torch.where(seen, _sampled(maps, rows, columns), unseen)


def is_map(part: object, source: Size, size: Size | None = None) -> bool:
    """Whether a part of a batch has a value for each pixel of images of `source`, as a mask has.

    It may have another resolution than they have, unless resizing them to `size` changes their
    proportions.
    """
    if not isinstance(part, torch.Tensor) or part.ndim < 3:
        return False
    height, width = part.shape[-2:]
    is_alike = all(height * columns == width * rows for rows, columns in (source, size or source))
    return (height, width) == source or (is_alike and min(height, width) >= _LEAST_SIDE)


def reflected(places: torch.Tensor, side: int) -> torch.Tensor:
    """Places along an axis from 0 to `side`, with those beyond either end mirrored back."""
    return side - (side - places.abs()).abs()


def _centres(side: int, maps: torch.Tensor) -> torch.Tensor:
    pixels = torch.arange(side, dtype=torch.float32, device=maps.device)
    return ((pixels + 0.5) / side).expand(len(maps), side)


def _sampled(maps: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    # Whole lines are picked, which a TPU does much faster than single values.
    examples = torch.arange(len(maps), device=maps.device)[:, None]
    for axis, places in ((-2, rows), (-1, columns)):
        side = maps.shape[axis]
        lines = (places * side + _NUDGE).floor().clamp(0, side - 1).long()
        maps = maps.movedim(axis, 1)[examples, lines].movedim(1, axis)
    return maps
