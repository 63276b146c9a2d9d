"""`scaled_dot_product_attention` on TorchTPU: its kernel, the lean form or the plain."""

from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from xlatrain.backends import load_backend
from xlatrain.backends.attention.choice import (
    SHORTEST,
    SILENCE,
    Choice,
    in_step,
    is_ordinary,
    scaled,
)
from xlatrain.backends.attention.lean import lean_attention
from xlatrain.backends.attention.masks import CAUSAL
from xlatrain.backends.torch_tpu import attention_kernel as kernel


def scaled_dot_product_attention(attend: kernel.Attend, *args: Any, **kwargs: Any) -> Tensor:
    """The fix of TorchTPU's own operation, `attend`, which takes a kernel wherever it can."""
    if (step := in_step.get()) is None:
        if args[3:] and args[3] is not None:
            mask = kernel.expanded(args[3], args[0].shape[-2], args[1].shape[-2])
            args = (*args[:3], mask, *args[4:])
        return attend(*args, **kwargs)
    if (output := _in_chosen_form(step[0], attend, *args, **kwargs)) is not None:
        return output
    with sdpa_kernel(SDPBackend.MATH):
        return attend(*args, **kwargs)


def _kernel_obstacle(mask: Tensor | None) -> str | None:
    if mask is not None and mask.requires_grad:
        return "it has a bias that is trained"
    if not load_backend("torch_tpu").compiles_whole_programs:  # type: ignore[attr-defined]
        return "torch.compile would rewrite the kernel's call after its trial"
    return None


def _in_chosen_form(
    choice: Choice,
    attend: kernel.Attend,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The output, or None for a call that only PyTorch knows how to broadcast or refuse."""
    inputs, dtype = [query, key, value], query.dtype
    if not is_ordinary(query, key, value, mask, is_causal, enable_gqa, dtype):
        return None
    if choice.form in ("auto", "splash") and any(kernel.enabled_kernels()):
        call = kernel.Call.of(inputs, mask, is_causal, scale)
        if obstacle := choice.obstacle(dropout) or _kernel_obstacle(mask):
            if min(query.shape[2], key.shape[2]) >= SHORTEST:
                choice.tell(obstacle, SILENCE)
        elif choice.accepts(call, lambda: kernel.find_fault(call), SILENCE):
            return kernel.kernel_attention(attend, inputs, mask, is_causal, scale)
    if choice.form == "plain":
        return kernel.plain_attention(inputs, mask, dropout, is_causal, scale)
    if is_causal:
        mask = CAUSAL.dense(query.shape[2], key.shape[2], query.device)
    return lean_attention(scaled(query, scale).to(dtype), key, value, mask, dropout)
