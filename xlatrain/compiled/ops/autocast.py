"""Inside a step, `torch.autocast("cuda")` means the step's device, in bf16."""

from collections.abc import Iterator
from typing import Any

import torch

from xlatrain.backends.fixes.kernels import Flag
from xlatrain.compiled.rewrite import current_step, is_compared

_INIT = torch.autocast.__init__


def tracing_flags() -> Iterator[Flag]:
    yield torch.autocast, "__init__", _init


def _init(
    self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
) -> None:
    step = current_step.get(None)
    if device_type == "cuda" and step and step.backend and not is_compared.get():
        enabled = enabled and dtype != torch.float32
        # A TPU has no fp16, and PyTorch may have disabled the scaler that fp16 would need.
        device_type, dtype = step.backend.device().type, torch.bfloat16
    _INIT(self, device_type, dtype, enabled, cache_enabled)
