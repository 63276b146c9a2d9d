"""The state of a random generator that users keep for themselves, as plain values."""

import random
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def generator_state(generator: Any) -> Any:
    """Plain lists, dicts and numbers."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    bits = getattr(generator, "bit_generator", None)
    state = bits.state if bits else generator.get_state(legacy=False)
    inner = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in state["state"].items()}
    return {**state, "state": inner}


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
