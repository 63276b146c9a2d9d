"""The functions that `make_fx` would record wrongly. PyTorch's own kernels need no fixes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F

from xlatrain.backends.fixes import matrices
from xlatrain.backends.fixes.kernels import OpFixes

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
if _fused := getattr(F, "linear_cross_entropy", None):  # Only in recent releases of PyTorch.
    FUNCTIONS[_fused] = partial(matrices.autocast_by_hand, _fused)

FIXES = OpFixes("cpu", FUNCTIONS)
