"""A `GradScaler` inside a step.

Under `compile_step` it scales and skips as in PyTorch, but decides on the device. A `Trainer`
carries no scaler's state, so there one for CUDA is off, as bf16 needs no scaling.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from xlatrain.backends.fixes.kernels import Flag
from xlatrain.compiled.rewrite import Call, current_step
from xlatrain.compiled.transforms.attention.choosing import is_retracing
from xlatrain.trees import Tensors

_is_live: ContextVar[bool] = ContextVar("is_live", default=False)


class NotYet(BaseException):
    """Only the values can tell what state this call creates, so it must run without a graph."""


@contextmanager
def live_scalers() -> Iterator[None]:
    """Around a step whose scalers' tensors are inputs of its graph."""
    token = _is_live.set(True)
    try:
        yield
    finally:
        _is_live.reset(token)


def tracing_flags() -> Iterator[Flag]:
    yield from _FLAGS


def in_plain_operations(call: Call) -> Any:
    """Replace the scaler's two kernels, which not every runtime can trace."""
    return KERNELS[call.function](*call.args, **call.kwargs)


def _unscale(gradients: Tensors, found: Tensor, inverse_scale: Tensor) -> None:
    is_finite = torch.stack([gradient.isfinite().all() for gradient in gradients]).all()
    found.copy_(torch.where(is_finite, found, 1.0))
    for gradient in gradients:
        gradient.mul_(inverse_scale)


def _update_scale(
    scale: Tensor, successes: Tensor, found: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    has_failed, is_due, grown = found != 0, successes + 1 == interval, scale * growth
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    successes.copy_((successes + 1).masked_fill(has_failed | is_due, 0))
    return scale.copy_(torch.where(has_failed, scale * backoff, kept))


KERNELS: dict[Any, Callable[..., Any]] = {
    torch._amp_foreach_non_finite_check_and_unscale_: _unscale,
    torch._amp_update_scale_: _update_scale,
}


def _step_if_finite(
    _: GradScaler, optimizer: Optimizer, seen: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Take the step, and undo it if a gradient is not finite."""
    skips = torch.stack([*seen["found_inf_per_device"].values()]).sum() != 0
    before = {key: tensor.detach().clone() for key, tensor in _updated_by(optimizer).items()}
    result = optimizer.step(*args, **kwargs)
    after = _updated_by(optimizer)
    if after.keys() != before.keys():
        raise NotYet
    with torch.no_grad():
        for key, tensor in after.items():
            tensor.copy_(torch.where(skips, before[key], tensor))
    return result


def _updated_by(optimizer: Optimizer) -> dict[Any, Tensor]:
    found: dict[Any, Tensor] = {}
    for weight in (w for group in optimizer.param_groups for w in group["params"]):
        if weight.grad is not None:
            state = {None: weight, **optimizer.state.get(weight, {})}
            found |= {(id(weight), k): v for k, v in state.items() if isinstance(v, Tensor)}
    return found


def _not_yet(*_: Any) -> None:
    raise NotYet


def _is_traced_live(_: GradScaler) -> bool:
    return _is_live.get() and not is_retracing()


def _is_off(scaler: GradScaler) -> bool:
    return scaler._device == "cuda" and not _is_live.get() and current_step.get(None) is not None


def _replaced(name: str, applies: Callable[[GradScaler], bool], method: Callable[..., Any]) -> Flag:
    real = getattr(GradScaler, name)

    def choose(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        return (method if applies(scaler) else real)(scaler, *args, **kwargs)

    return GradScaler, name, choose


_FLAGS = [
    _replaced("_lazy_init_scale_growth_tracker", _is_traced_live, _not_yet),
    _replaced("_maybe_opt_step", _is_traced_live, _step_if_finite),
    _replaced("scale", _is_off, lambda _, outputs: outputs),
    _replaced("get_scale", _is_off, lambda _: 1.0),
    _replaced("is_enabled", _is_off, lambda _: False),
    _replaced("unscale_", _is_off, lambda _, optimizer: None),
    _replaced("step", _is_off, lambda _, optimizer, *a, **k: optimizer.step(*a, **k)),
    _replaced("update", _is_off, lambda _, new_scale=None: None),
]
