"""`x[mask].sum()` and `x[mask].mean()`, without the tensor of varying length between the two."""

import dis
import sys
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch

from xlatrain.compiled.rewrite import Call, is_compared

# Instructions that only some releases of Python have, and that do nothing here.
_SKIPPED = ("PRECALL", "EXTENDED_ARG")


@dataclass(frozen=True)
class _Selection:
    """`values[mask]`. The only code that gets one calls one of these methods at once."""

    values: torch.Tensor
    mask: torch.Tensor

    def sum(self) -> torch.Tensor:
        mask = self.mask.reshape(*self.mask.shape, *[1] * (self.values.ndim - self.mask.ndim))
        return self.values.masked_fill(~mask, 0).sum()

    def mean(self) -> torch.Tensor:
        count = self.mask.sum() * self.values.shape[self.mask.ndim :].numel()
        if not self.values.is_floating_point():
            return self.values.mean()  # PyTorch's error.
        # A sum in 16 bits could overflow where the mean does not.
        wide = self.values.to(torch.promote_types(self.values.dtype, torch.float32))
        return (_Selection(wide, self.mask).sum() / count).to(self.values.dtype)


def masked_reduction(call: Call) -> Any:
    """Put off a boolean index if the very next thing done is to take its sum or its mean."""
    values, mask = call.args
    is_mask = isinstance(mask, torch.Tensor) and mask.dtype == torch.bool
    if is_mask and mask.shape == values.shape[: mask.ndim] and not values.is_complex():
        caller = _caller()
        if caller.f_lasti in _reduced_subscripts(caller.f_code) and not is_compared.get():
            return _Selection(values, mask.to(values.device))
    return call.proceed()


def _caller() -> FrameType:
    """The frame that made the torch call, above the modes and rewrites that passed it on."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_name == "__torch_function__"
        or frame.f_globals.get("__name__", "").startswith("xlatrain.compiled.")
    ):
        frame = frame.f_back
    return frame


@lru_cache(maxsize=256)
def _reduced_subscripts(code: CodeType) -> set[int]:
    """The offset of each subscript that is followed by `.sum()` or `.mean()`."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _SKIPPED]
    return {
        index.offset
        for index, method, call in zip(steps, steps[1:], steps[2:], strict=False)
        if (index.opname == "BINARY_SUBSCR" or (index.opname, index.argrepr) == ("BINARY_OP", "[]"))
        and method.opname in ("LOAD_METHOD", "LOAD_ATTR")
        and method.argval in ("sum", "mean")
        and (call.opname, call.arg) == ("CALL", 0)
    }
