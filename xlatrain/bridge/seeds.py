"""The cores' seeds, which follow the script's own generator as the unpatched script's draws do.

So `set_seed` and a resumed checkpoint repeat them, and a second call does not.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from xlatrain.seeding import Purpose, derive


def script_seed(purpose: Purpose, *position: int) -> int:
    """It draws nothing, which would change what the script's collator draws next."""
    return derive(_state(), purpose, *position)


@contextmanager
def moving_on() -> Iterator[None]:
    """Leave the generator in another state. Most data loaders do that themselves."""
    before = _state()
    yield
    if _state() == before:
        torch.rand(())


def _state() -> int:
    return zlib.crc32(torch.get_rng_state().numpy().tobytes())
