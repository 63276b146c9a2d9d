"""Operations that XLA gets wrong, lacks or lets pass in silence, put right while tracing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Distribution
from torch.nn.modules import transformer

from xlatrain.backends.xla.runtime import lowers_for_cpu
from xlatrain.compiled.operations import special
from xlatrain.compiled.operations.convolution import conv2d
from xlatrain.compiled.operations.devices import DeviceGuard
from xlatrain.errors import InputError

# What an index picks, and how many of those there are.
Range = tuple[str, int]

_DATA = (torch.Tensor.data.__get__, torch.Tensor.data.__set__)  # type: ignore[attr-defined]


class Corrections(DeviceGuard):
    def __init__(self) -> None:
        super().__init__(tracing=True)
        # XLA raises nothing for an index out of range. Each holds such an index, or else 0.
        self.bad_indices: dict[Range, torch.Tensor] = {}

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if function is torch.randperm and torch.device(kwargs.get("device") or "cpu").type == "xla":
            return _randperm(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor) and args[0].device.type == "xla":
            if isinstance(args[0], nn.Parameter) and function in _DATA:
                # Through `.data`, a change to a weight would be neither noticed nor kept.
                return args[0].detach().copy_(args[1]) if args[1:] else args[0].detach()
            if function in (F.cross_entropy, F.nll_loss):
                self._watch_labels(*args, **kwargs)
            elif function is F.embedding:
                self._watch(("embedding", len(args[1])), args[0])
                kwargs["sparse"] = False  # The optimizer moves only the rows that were used.
            elif function is F.scaled_dot_product_attention and torch.is_autocast_enabled("xla"):
                # XLA's autocast leaves it out, and rotary positions make q and k wider than v.
                args = (*(tensor.bfloat16() for tensor in args[:3]), *args[3:])
            elif function is F.conv2d and lowers_for_cpu():
                function = conv2d
            function = _REPLACEMENTS.get(function, function)
        return function(*args, **kwargs)

    def _watch_labels(self, scores: torch.Tensor, target: torch.Tensor, **options: Any) -> None:
        if not target.is_floating_point():
            labels = torch.where(target == options["ignore_index"], 0, target)
            self._watch(("label", scores.shape[min(1, scores.ndim - 1)]), labels)

    def _watch(self, what: Range, indices: torch.Tensor) -> None:
        if indices.numel() > 0:
            low, high = indices.min(), indices.max()
            stray = torch.where(low < 0, low, high * (high >= what[1])).int()
            earlier = self.bad_indices.get(what, stray)
            self.bad_indices[what] = torch.where(earlier != 0, earlier, stray)


@contextmanager
def corrected() -> Iterator[Corrections]:
    """Hold the generators' lock around this: it sets flags that the whole process sees."""
    # Each of these stops a check that reads tensors on the host.
    settings: list[tuple[Any, str, Any]] = [
        (Distribution, "_validate_args", False),
        (torch.backends.mha, "_is_fastpath_enabled", False),
        (transformer, "_detect_is_causal_mask", lambda _, is_causal=None, *__: bool(is_causal)),
    ]
    if "transformers" in sys.modules:
        # It would also drop a mask that happens to be all ones, for every replay.
        settings.append((torch.compiler, "_is_compiling_flag", True))
    before = [getattr(owner, name) for owner, name, _ in settings]
    for setting in settings:
        setattr(*setting)
    try:
        with Corrections() as corrections:
            yield corrections
    except AttributeError as error:
        if "'torch' has no attribute 'xla'" not in str(error):
            raise
        raise InputError(
            "torch.utils.checkpoint does not work on XLA. Turn gradient checkpointing off, and "
            "name the modules to recompute in the recipe's `remat`."
        ) from None
    finally:
        for (owner, name, _), value in zip(settings, before, strict=True):
            setattr(owner, name, value)


def _batch_norm(
    x: torch.Tensor, mean: torch.Tensor | None, variance: torch.Tensor | None, **options: Any
) -> torch.Tensor:
    """XLA tracks the biased variance, and PyTorch the unbiased one."""
    if variance is None or not options["training"]:
        return F.batch_norm(x, mean, variance, **options)
    biased = variance.clone()
    output = F.batch_norm(x, mean, biased, **options)
    added = biased - variance * (1 - options["momentum"])
    variance.copy_(biased + added / (x.numel() // x.shape[1] - 1))
    return output


def _weight_norm(direction: torch.Tensor, length: torch.Tensor, dim: int = 0) -> torch.Tensor:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    squares = direction.square().sum(others, keepdim=True) if others else direction.square()
    return direction * (length * squares.rsqrt())


def _randperm(n: int, *, device: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    """XLA's own ignores the seed."""
    return torch.randint(2**31 - 1, (n,), device=device).argsort().to(dtype or torch.int64)


_REPLACEMENTS: dict[Any, Any] = {
    F.batch_norm: _batch_norm,
    torch._weight_norm: _weight_norm,
    torch.vdot: lambda first, second: (first.conj() * second).sum(),
    **dict.fromkeys((torch.lgamma, torch.Tensor.lgamma, torch.special.gammaln), special.lgamma),
    **dict.fromkeys((torch.digamma, torch.Tensor.digamma, torch.special.digamma), special.digamma),
}
