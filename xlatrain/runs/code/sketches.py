"""What is stored and compared of the numbers, text and arrays that code reads."""

import math
import os
import re
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import nn

from xlatrain.runs.code.functions import digest
from xlatrain.runs.fingerprints import Fact

# More numbers than this are data, and only a sample of them is compared.
MOST_NUMBERS = 4096
_NUMBERS_KEPT = 8
_DEVICE = re.compile(r"(cpu|cuda|xla|tpu|mps)(:\d+)?")


def plain(value: Any) -> str | list[float] | None:
    """What is compared of a number or a text. Of a path, only a file's name stays when it moves."""
    if isinstance(value, Enum):
        return plain(value.value) or value.name
    if isinstance(value, bool | np.bool_):
        return str(bool(value))
    if isinstance(value, Real) and abs(value) < math.inf:  # type: ignore[operator]
        return [float(value)]
    if (
        value is None
        or value is ...
        or isinstance(value, Real | complex | slice | range | torch.dtype)
    ):
        return str(value)
    if isinstance(value, torch.device) or (isinstance(value, str) and _DEVICE.fullmatch(value)):
        return "a device"
    if not isinstance(value, str | os.PathLike):
        return None
    if "/" in (text := str(value)) or not isinstance(value, str):
        name = text.partition("?")[0].rpartition("/")[2]
        text = name if re.search(r".\.[a-z]\w*\Z", name) else "a folder"
    # Text may be a secret, such as a token, and a checkpoint may be shared.
    return f"{text if re.fullmatch('[a-z_ ]{1,16}', text) else ''}#{digest(text)}"


def sketch(array: torch.Tensor | np.ndarray) -> Fact:
    """A short array's numbers, or a few weighted sums of a long one's. The last bits may differ."""
    step = math.prod(array.shape) // MOST_NUMBERS + 1
    if isinstance(array, torch.Tensor):
        array = torch.real(array.detach().reshape(-1)[::step]).double().numpy()
    else:
        array = array.flat[::step].real.astype(float)
    values = np.nan_to_num(array, posinf=1, neginf=-1)
    tolerance = 1e-5 * float(np.linalg.norm(values))
    if len(values) > _NUMBERS_KEPT:
        angles = np.outer(np.arange(1, _NUMBERS_KEPT + 2), np.arange(1, len(values) + 1))
        values = np.sin(angles) @ values
    return Fact(values.tolist(), tolerance)


def holds_numbers(array: torch.Tensor | np.ndarray) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind in "biufc"
    return type(array) in (torch.Tensor, nn.Parameter) and array.is_cpu and not array.is_sparse


def shown(value: str | list[float]) -> str:
    if isinstance(value, str):
        return value.partition("#")[0]
    return ", ".join(f"{number:.9g}" for number in value) if len(value) <= _NUMBERS_KEPT else ""
