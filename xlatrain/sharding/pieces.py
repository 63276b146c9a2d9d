"""A sharded tensor on the host."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

Corner = tuple[int, ...]


@dataclass(frozen=True)
class Pieces:
    """Those that one host's cores hold, without padding, by where each starts."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # That of all pieces but the last along a dimension, which may be shorter.
    piece_shape: tuple[int, ...]
    held: dict[Corner, torch.Tensor]


def window(corner: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))


def join(from_each_host: Iterable[Pieces]) -> torch.Tensor:
    first, *others = from_each_host
    whole = torch.empty(first.shape, dtype=first.dtype)
    for pieces in (first, *others):
        for corner, piece in pieces.held.items():
            whole[window(corner, piece.shape)] = piece
    return whole
