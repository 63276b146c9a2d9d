"""The functions that `make_fx` would record wrongly. PyTorch's own kernels need no fixes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from xlatrain.backends.fixes import matrices
from xlatrain.backends.fixes.kernels import OpFixes

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
if _fused := getattr(F, "linear_cross_entropy", None):  # Only in recent releases of PyTorch.
    FUNCTIONS[_fused] = partial(matrices.autocast_by_hand, _fused)


def _lstm(*args: Any, **kwargs: Any) -> Any:
    """oneDNN's keeps what its backward pass needs only if gradients are on, as in no replay."""
    mkldnn: Any = torch.backends.mkldnn
    before, mkldnn.enabled = mkldnn.enabled, False
    try:
        return torch.lstm(*args, **kwargs)
    finally:
        mkldnn.enabled = before


FIXES = OpFixes("cpu", FUNCTIONS | {torch.lstm: _lstm})
