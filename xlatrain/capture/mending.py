"""Operations that XLA gets wrong, lacks or lets pass in silence, put right while tracing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributions import Distribution

from xlatrain.capture import special
from xlatrain.capture.devices import DeviceGuard

# What an index picks, and how many of those there are.
Range = tuple[str, int]


class Mender(DeviceGuard):
    def __init__(self) -> None:
        super().__init__(tracing=True)
        # XLA raises nothing for an index out of range. Each holds such an index, or else 0.
        self.strays: dict[Range, torch.Tensor] = {}

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if function is torch.randperm and torch.device(kwargs.get("device") or "cpu").type == "xla":
            return _randperm(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor) and args[0].device.type == "xla":
            if function in (F.cross_entropy, F.nll_loss):
                self._watch_labels(*args, **kwargs)
            elif function is F.embedding:
                self._watch(("embedding", len(args[1])), args[0])
                kwargs["sparse"] = False  # The optimizer moves only the rows that were used.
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
            earlier = self.strays.get(what, stray)
            self.strays[what] = torch.where(earlier != 0, earlier, stray)


@contextmanager
def mended() -> Iterator[Mender]:
    """Hold the generators' lock around this: it sets flags that the whole process sees."""
    validating, compiling = Distribution._validate_args, torch.compiler._is_compiling_flag
    # Both stop checks that read tensors on the host. Without the second, transformers drops
    # an attention mask that happens to be all ones, and a replay would lack it for good.
    Distribution.set_default_validate_args(False)
    torch.compiler._is_compiling_flag = compiling or "transformers" in sys.modules
    try:
        with Mender() as mender:
            yield mender
    finally:
        Distribution.set_default_validate_args(validating)
        torch.compiler._is_compiling_flag = compiling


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


def _randperm(n: int, *, device: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    """XLA's own ignores the seed."""
    return torch.randint(2**31 - 1, (n,), device=device).argsort().to(dtype or torch.int64)


_REPLACEMENTS: dict[Any, Any] = {
    F.batch_norm: _batch_norm,
    **dict.fromkeys((torch.lgamma, torch.Tensor.lgamma, torch.special.gammaln), special.lgamma),
    **dict.fromkeys((torch.digamma, torch.Tensor.digamma, torch.special.digamma), special.digamma),
}
