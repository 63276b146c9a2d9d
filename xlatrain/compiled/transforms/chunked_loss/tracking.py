"""Noticing that a cross entropy is that of a wide linear head, in a model that is not changed.

The head's product is still traced, but nothing then needs it, so the compiler drops it. Logits
that are used in any way that is not understood here keep PyTorch's own cross entropy.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from xlatrain.compiled.rewrite import Call, Step
from xlatrain.compiled.transforms.chunked_loss.cross_entropy import (
    ChunkedCrossEntropy,
    Elementwise,
    HeadInputs,
)
from xlatrain.compiled.transforms.placement import pinned
from xlatrain.compiled.transforms.remat import Run, current_run, has_foreign_hooks, in_both_runs
from xlatrain.trees import tensors_in

_FEWEST_CLASSES = 8192
# On one core. Fewer take under 16 MiB in fp32.
_FEWEST_LOGITS = 2**22

_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__}
_CASTS = {Tensor.float, Tensor.bfloat16, Tensor.to, Tensor.type_as, Tensor.contiguous}
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}
_REORDERS = {Tensor.transpose, Tensor.permute, Tensor.movedim, torch.transpose, Tensor.__getitem__}
_TANH = {torch.tanh, Tensor.tanh}
_ARITHMETIC = {
    *(Tensor.mul, Tensor.__mul__, Tensor.__rmul__, Tensor.div, Tensor.__truediv__),
    *(Tensor.add, Tensor.__add__),
}
_READS_GRADIENT = {
    Tensor.register_hook,
    Tensor.retain_grad,
    Tensor.backward,
    torch.autograd.grad,
    torch.autograd.backward,
}


@dataclass
class _Head:
    """One call of a wide linear layer."""

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    has_gradients: bool
    # Each tensor that the logits came from, and its `_version` then.
    versions: list[tuple[Tensor, int]]
    # The run of a recomputed module that it was made in.
    run: Run | None
    # Something else needs its logits, so they are written anyway.
    is_used: bool = False
    gradient_is_read: bool = False


@dataclass(frozen=True)
class _Logits:
    """How to recompute some logits. `hidden` has their shape, except along the class `axis`."""

    head: _Head
    hidden: Tensor
    axis: int
    version: int
    after: tuple[Elementwise, ...] = ()
    # Each token's argmax once a loss has found it, shared by tensors with the same values in order.
    predicted: list[Tensor] = field(default_factory=list)


class ChunkedLoss:
    """The rewrite that computes a large vocabulary's cross entropy in chunks."""

    def __init__(self) -> None:
        self._logits = WeakIdKeyDictionary()

    def __call__(self, call: Call) -> Any:
        step, function, args, kwargs = call.step, call.function, call.args, call.kwargs
        if step.backend is None:  # No compiler would drop the whole logits.
            return call.proceed()
        logits = self._find(args[0]) if args else None
        if function is F.cross_entropy:
            is_fused = in_both_runs(logits is not None and _can_fuse(logits, *args, **kwargs))
            if logits and is_fused:
                return _cross_entropy(step, logits, *args, **kwargs)
        is_argmax = function in (torch.argmax, Tensor.argmax)
        if logits and is_argmax and (predicted := _argmax(logits, *args, **kwargs)) is not None:
            return predicted
        if function in _READS_GRADIENT:
            for head in self._heads(args, kwargs):
                head.is_used = head.gradient_is_read = True
        result = call.proceed()
        made = (
            logits
            and isinstance(result, Tensor)
            and _follow(logits, function, args, kwargs, result)
        )
        if made:
            self._logits[result] = made
        elif self._logits and tensors_in(result):
            for head in self._heads(args, kwargs):
                head.is_used = True
        if function is F.linear and len(args) > 1 and _is_wide(result, args[1], step):
            self._start(result, args[0], args[1], args[2] if args[2:] else kwargs.get("bias"))
        elif function in _PRODUCTS and not kwargs and _is_wide(result, args[1], step):
            self._start(result, args[0], args[1].T, None)
        return result

    def _heads(self, *arguments: Any) -> list[_Head]:
        return [found.head for found in map(self._logits.get, tensors_in(arguments)) if found]

    def _start(self, result: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if bias is None or bias.shape == weight.shape[:1]:
            versions = [(t, t._version) for t in (hidden, weight, bias) if t is not None]
            head = _Head(
                weight, bias, result.dtype, torch.is_grad_enabled(), versions, current_run()
            )
            self._logits[result] = _Logits(head, hidden, result.ndim - 1, result._version)

    def _find(self, value: Any) -> _Logits | None:
        if not (self._logits and isinstance(value, Tensor) and (found := self._logits.get(value))):
            return None
        versions = [(value, found.version), *found.head.versions]
        is_changed = any(tensor._version != version for tensor, version in versions)
        # Gradients are off inside an `autograd.Function`, whose backward pass may be anything.
        is_hidden = torch.is_grad_enabled() != found.head.has_gradients
        return None if is_changed or is_hidden or found.head.is_used else found


def _is_wide(result: Any, weight: Any, step: Step) -> bool:
    return (
        type(result) is Tensor
        and weight.ndim == 2
        and result.ndim > 1
        and result.shape[-1] >= _FEWEST_CLASSES
        and result.numel() >= _FEWEST_LOGITS * step.batch_shards
        and result.dtype in (torch.float32, torch.bfloat16)
        and len(set(weight.shape)) == 2  # The classes' axis is found by its length.
    )


def _cross_entropy(
    step: Step, logits: _Logits, scores: Tensor, labels: Tensor, **given: Any
) -> Tensor:
    assert step.backend is not None
    head = logits.head
    fused = ChunkedCrossEntropy(
        head.dtype,
        logits.after,
        given["ignore_index"],
        given["label_smoothing"],
        given["reduction"],
        step.batch_shards,
        step.backend.barrier,
        # After the step, a hook could be put on the logits unseen.
        lambda: head.gradient_is_read or step.has_ended,
    )
    hidden = logits.hidden.movedim(logits.axis, -1)
    loss, predicted = fused(scores, labels, HeadInputs(hidden, head.weight, head.bias))
    logits.predicted[:] = [predicted]
    return loss if torch.is_autocast_enabled(scores.device.type) else loss.to(scores.dtype)


def _can_fuse(logits: _Logits, scores: Tensor, labels: Tensor, **given: Any) -> bool:
    """Whether the chunked loss can stand in. Faulty arguments are left for PyTorch to refuse."""
    return (
        logits.axis == 1
        and labels.dtype == torch.int64
        and labels.shape == (len(scores), *scores.shape[2:])
        and labels.numel() > 0
        and all(given[name] is None for name in ("weight", "size_average", "reduce"))
        and given["reduction"] in ("mean", "sum", "none")
        and 0 <= given["label_smoothing"] <= 1
        and not torch._C._are_functorch_transforms_active()
        # A second run must save the same tensors. That of `remat` knows only the heads that it
        # computes itself, and other hooks may run code again with no rewrites.
        and logits.head.run is current_run()
        and not has_foreign_hooks()
    )


def _argmax(
    logits: _Logits, scores: Tensor, dim: Any = None, keepdim: bool = False, **other: Any
) -> Any:
    if other or not logits.predicted or dim not in (logits.axis, logits.axis - scores.ndim):
        return None
    shape = list(scores.shape)
    shape[logits.axis : logits.axis + 1] = [1] * keepdim
    return logits.predicted[0].reshape(shape).clone()


def _follow(
    logits: _Logits, function: Any, args: Any, kwargs: dict[str, Any], result: Tensor
) -> _Logits | None:
    """How to recompute `result`, if `function` is a known cast, reshape or elementwise call."""
    source, *others = args
    classes, width = logits.head.weight.shape
    made = replace(logits, version=result._version)

    def then(step: Elementwise, keeps_order: bool = False) -> _Logits:
        predicted = logits.predicted if keeps_order else []
        return replace(made, after=(*logits.after, step), predicted=predicted)

    if result.dtype not in (torch.float32, torch.bfloat16) or result.device != source.device:
        return None
    dtype = result.dtype  # The steps must not hold the tensors.
    if function in _CASTS:
        if dtype == source.dtype:
            return made
        return then(lambda t: t.to(dtype), keeps_order=dtype == torch.float32)
    if function is pinned:
        return then(lambda t: pinned(t, *others), keeps_order=True)
    if function in _TANH and not kwargs:
        return then(lambda t: t.to(dtype).tanh())
    is_last = logits.axis == source.ndim - 1
    if function in _ARITHMETIC and not kwargs and len(others) == 1:
        (other,) = others
        if isinstance(other, Tensor):  # A fixed value for each class, as BART adds.
            is_by_class = other.shape[-1:] == (classes,) == (other.numel(),) and is_last
            if other.requires_grad or not is_by_class or result.shape != source.shape:
                return None
            other = other.reshape(classes).clone()
        return then(lambda t: function(t, other))
    if function in _RESHAPES and is_last and dtype == source.dtype:
        if result.shape[-1:] != (classes,):
            return None
        hidden = logits.hidden.reshape(*result.shape[:-1], width)
        return replace(made, hidden=hidden, axis=result.ndim - 1)
    if function in _REORDERS:
        if function is Tensor.__getitem__ and not _keeps_last_axis(others[0], source.ndim, is_last):
            return None
        hidden = function(logits.hidden, *others, **kwargs)
        axes = [i for i, size in enumerate(hidden.shape) if size != result.shape[i]]
        return replace(made, hidden=hidden, axis=axes[0], predicted=[])
    return None


def _keeps_last_axis(index: Any, dimensions: int, has_classes_last: bool) -> bool:
    """Whether an index of plain slices and integers picks tokens, and leaves the classes whole."""
    parts = index if isinstance(index, tuple) else (index,)
    if not has_classes_last or not all(type(p) in (int, slice, type(...)) for p in parts):
        return False
    reaches_last = ... in parts or len(parts) == dimensions
    return not reaches_last or parts[-1] in (..., slice(None))
