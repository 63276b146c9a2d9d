"""Buckets: the few lengths that batches are padded to, as each one is a program to compile."""

import math
from collections.abc import Sequence

import numpy as np

# One for each of a batch's independent lengths, such as its inputs' and its targets'.
Lengths = tuple[int, ...]

# A longer batch than any that was sampled adds one more.
_MOST_BUCKETS = 3
# The share of all positions that one more bucket must save, to be worth compiling.
_LEAST_SAVED = 0.1
# A TPU's matrices are tiled by this many, so finer buckets would save nothing.
LANES = 128


def first_fit(buckets: Sequence[Lengths], needed: np.ndarray) -> np.ndarray:
    """For each row of `needed`, the first bucket that holds it, or else the count of buckets."""
    numbers = np.full(len(needed), len(buckets), np.uint8)
    for number in reversed(range(len(buckets))):
        numbers[(needed <= buckets[number]).all(1)] = number
    return numbers


def round_up(length: int, unit: int = 1, coarsest: float = math.inf) -> int:
    """The next of 8, 16, 24, 32, 48, 64, 96, 128, 192 and so on, in steps of `coarsest` at most.

    Each step is made a multiple of `unit`.
    """
    step = min(max(2 ** (length - 1).bit_length() // 4, 8), coarsest)
    step = math.ceil(step / unit) * unit
    return math.ceil(length / step) * step


def row_width(prompt: int, completion: int, positions: int | None) -> int:
    """Of GRPO's rows. They hold a prompt, and all of its completion but the last token."""
    width = round_up(prompt + completion - 1, coarsest=LANES)
    return min(width, positions or width)


def choose_buckets(needed: np.ndarray) -> list[Lengths]:
    """The buckets, from short to long, that pad these steps least. A row has one step's lengths."""

    def positions(buckets: list[Lengths]) -> int:
        return int(np.sum(buckets, 1)[first_fit(buckets, needed)].sum())

    chosen = [tuple(needed.max(0).tolist())]
    options = sorted(set(map(tuple, needed.tolist())))
    while len(chosen) < _MOST_BUCKETS:
        best = min((sorted([*chosen, option], key=sum) for option in options), key=positions)
        if positions(best) > (1 - _LEAST_SAVED) * positions(chosen):
            break
        chosen = best
    return chosen
