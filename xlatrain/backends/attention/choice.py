"""What a runtime's attention asks of the step being traced, and the checks that all share."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from xlatrain.sharding.mesh import Mesh

# Below two blocks, a kernel has no block to skip and little memory to save.
SHORTEST = 1024
UNKNOWN_MASK = "it has a bias, or a mask whose structure is not known"
SILENCE = "Set attention: lean to turn this note off."

# (a mask, that mask as a kernel was told of it): adds a device-side assert that the two are equal.
MaskCheck = Callable[[Tensor, Tensor], None]


class Choice(Protocol):
    """A run's `attention` setting, and its record of the kernels that it has given up."""

    form: str
    mesh: Mesh | None

    def obstacle(self, dropout: float) -> str | None:
        """What rules out every runtime's kernel for this call, if anything does."""

    def accepts(self, kernel: Hashable, find_fault: Callable[[], str | None], advice: str) -> bool:
        """Whether `kernel` may be traced. `find_fault` tries it out."""

    def tell(self, reason: str, advice: str) -> None:
        """Tell the user, once, why attention runs without its kernel."""


# Set while this thread traces a step.
in_step: ContextVar[tuple[Choice, MaskCheck] | None] = ContextVar("attention", default=None)


def scaled(query: Tensor, scale: float | None) -> Tensor:
    """The query in fp32, times the scale of the scores."""
    return query.float() * (query.shape[3] ** -0.5 if scale is None else scale)


def is_ordinary(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    enable_gqa: bool,
    dtype: torch.dtype,
) -> bool:
    """Whether the call is 4-D and well formed. PyTorch is left to broadcast or refuse others."""
    inputs = query, key, value
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    if dtype not in (torch.bfloat16, torch.float32) or any(
        t.ndim != 4 or not t.numel() or not (t.dtype == dtype or torch.is_autocast_enabled("xla"))
        for t in inputs
    ):
        return False
    (rows, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    if key.shape != (rows, key_heads, keys, width) or value.shape[:3] != key.shape[:3]:
        return False
    if heads % key_heads if enable_gqa else heads != key_heads:
        return False
    if mask is None:
        return True
    sizes = zip(reversed(mask.shape), (keys, queries, heads, rows), strict=False)
    fits = 2 <= mask.ndim <= 4 and all(size in (1, whole) for size, whole in sizes)
    return fits and not is_causal and mask.dtype in (torch.bool, torch.float32, dtype)
