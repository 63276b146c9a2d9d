"""Seeds that follow from the run's seed and a position, so that no generator need be saved."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch

_MASK = 2**64 - 1

# Cores and loaders on threads share Python's, NumPy's and torch's global generators.
GENERATORS = threading.RLock()


class Purpose(IntEnum):
    """What a derived seed is for, which keeps the streams of one seed apart.

    A stored run resumes alike only while these numbers hold.
    """

    STEP = 1
    EXAMPLE = 2
    COLLATE = 3
    EVALUATION = 4
    ORDER = 5
    AUGMENTED_PASS = 6
    ROLLOUT = 7


def derive(*numbers: int) -> int:
    """Mix whole numbers into a seed below 2**63, with SplitMix64's finalizer."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _MASK
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state >> 1


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the host's global generators, and keep other threads off them."""
    with GENERATORS:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        yield


def generator_states() -> dict[str, object]:
    _, numpy_key, *numpy_position = np.random.get_state()
    return {
        "Python's": random.getstate(),
        "NumPy's": (np.asarray(numpy_key).tobytes(), numpy_position),
        "the CPU's": torch.get_rng_state().numpy().tobytes(),
    }


@contextmanager
def keeping_generators() -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
