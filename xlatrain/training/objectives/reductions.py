"""How the losses of several batches add up to the loss of one large batch.

A mean adds up if each batch is weighed by its own denominator: for a cross entropy, the labels that
are not ignored. `DenominatorWatcher` finds that denominator while the loss runs. Whether the loss
adds up at all is decided by `whole_batch.trial`, which gives a `Reduction`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from xlatrain.compiled.asserts import UNEVEN_LABELS
from xlatrain.errors import InputError
from xlatrain.training.objectives.metrics import Denominator, Denominators, Mean, Scores, Sum
from xlatrain.trees import tensors_in

# By a module's name and the structure of its arguments: which of their tensors have rows.
RowwiseCalls = dict[tuple[str, str], tuple[bool, ...]]


@dataclass(frozen=True)
class Reduction:
    """What a trial has shown of a loss.

    | kind | The loss of one large batch is |
    |---|---|
    | `examples` | the mean of its parts' losses, weighed by their examples |
    | `denominator` | the same, weighed by the denominator that the loss was seen to have |
    | `sum` | the sum of its parts' losses |
    | `whole` | none of these, so it is computed on the whole batch |
    | `untried` | taken to be a mean |
    | `unknown` | not known, as the loss failed on the host |
    """

    kind: Literal["examples", "denominator", "sum", "whole", "untried", "unknown"] = "untried"
    # For `examples`: an example's count of labels, in each cross entropy among other terms.
    labels_per_example: tuple[float, ...] = ()
    # For `whole`: the calls of modules that can run on a few rows at a time.
    rowwise_calls: RowwiseCalls = field(default_factory=dict)
    # For `whole`: of how many examples the host can hold the outputs, and compute their loss.
    most_scored_examples: int = 0
    # For `unknown`.
    failure: str = ""

    def weigh_loss(self, scores: Scores, examples: int, batches: int) -> Scores:
        """Say what the loss is a mean over, or that it is a sum. `batches` make one step."""
        loss, found = scores.loss, scores.denominators
        if scores.normalizer is not None or not isinstance(loss, torch.Tensor):
            return scores
        if self.kind == "unknown" and batches > 1:
            raise InputError(
                "The loss failed when it was tried on a few examples on the CPU, to see whether "
                f"it adds up over batches:\n  {self.failure}\nIf it works only on one core's "
                "batch, have it take its sizes from that batch and run no collective. Or, to take "
                "the mean of the batches' own losses, set whole_batch_loss: false."
            )
        if self.kind == "sum":
            return replace(scores, loss=Sum(loss))
        if found is None or self.kind == "whole":
            return scores
        if self.kind == "examples":
            return replace(scores, asserts=self._require_even_labels(found, examples))
        if self.kind == "denominator" or found.is_alone:
            return replace(scores, loss=Mean(loss, found.last.count))
        return scores

    def _require_even_labels(self, found: Denominators, examples: int) -> dict[Any, torch.Tensor]:
        counts = [d.count for d in found.by_key.values() if d.ignore_index is not None]
        if not (counts and self.labels_per_example):
            return {}
        matches = [torch.stack(counts) == round(n * examples) for n in self.labels_per_example]
        return {UNEVEN_LABELS: (~torch.stack(matches).any(0)).any().int()}


UNTRIED = Reduction()


def _functions(*names: str) -> set[Any]:
    return {
        getattr(owner, n) for n in names for owner in (torch, torch.Tensor) if hasattr(owner, n)
    }


_TOTALS, _MEANS = _functions("sum", "count_nonzero"), _functions("mean")
_ADDS = _functions("add", "add_", "sub", "sub_", "__add__", "__radd__", "__iadd__", "__sub__")
_MULTIPLIES = _functions("mul", "mul_", "__mul__", "__rmul__", "__imul__", "neg", "__neg__")
_DIVIDES = _functions("div", "div_", "true_divide", "__truediv__", "__itruediv__", "__div__")
_INVERTS = _functions("reciprocal", "__rtruediv__", "__rdiv__")
_CASTS = _functions("float", "to", "type_as", "clone", "detach", "squeeze", "view", "reshape")
_FLOORS = _functions("clamp", "clamp_min", "max", "maximum")


@dataclass(frozen=True)
class _Total:
    """A sum or a mean over the batch of what has no gradient, such as a mask."""

    # Before anything kept it from zero.
    value: torch.Tensor
    # What turns a mean into a sum.
    scale: int


class DenominatorWatcher(TorchFunctionMode):
    """Follows means whose denominator depends on the data, up to the loss.

    Those are `F.cross_entropy(logits, labels)` and `F.nll_loss`, and `x / mask.sum()` written out.
    """

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self._batch_size = batch_size
        # By `id`, with the tensor and its arguments, so that no other can take their ids.
        self._seen: dict[int, tuple[Any, Denominators | _Total]] = {}
        # That of the first cross entropy or NLL loss that was called.
        self.ignore_index: int | None = None

    def denominators(self, loss: Any) -> Denominators | None:
        found = self._known(loss)
        return found if isinstance(found, Denominators) else None

    def scores(self, result: Any, source: str = "An objective") -> Scores:
        """`Scores.of(result)`, with the denominators of its loss."""
        scores = Scores.of(result, source)
        return replace(scores, denominators=self.denominators(scores.loss))

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        made = args[0] if function is torch.Tensor.__setitem__ else result
        if isinstance(made, torch.Tensor):
            means = self._divided(function, args, kwargs) or self._combined(function, args)
            if found := means or self._total(function, args, made):
                self._seen[id(made)] = (made, args), found
            else:
                self._seen.pop(id(made), None)
        return result

    def _known(self, value: Any) -> Denominators | _Total | None:
        return self._seen[id(value)][1] if id(value) in self._seen else None

    def _total(self, function: Any, args: Any, result: torch.Tensor) -> _Total | None:
        if result.ndim or result.requires_grad or not args:
            return None
        if isinstance(known := self._known(args[0]), _Total):
            # A denominator may be kept from zero.
            return known if function in _CASTS | _FLOORS | _ADDS | _MULTIPLIES else None
        if function in _TOTALS | _MEANS and args[0].numel() % self._batch_size == 0:
            return _Total(result, args[0].numel() if function in _MEANS else 1)
        return None

    def _divided(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Denominators | None:
        """The denominators of a call's result, if the call divides by a count."""
        if function in (F.cross_entropy, F.nll_loss):
            labels, ignored, weights = args[1], kwargs["ignore_index"], kwargs["weight"]
            self.ignore_index = ignored if self.ignore_index is None else self.ignore_index
            is_mean = kwargs["reduction"] == "mean" and kwargs["size_average"] is not False
            if labels.is_floating_point() or not is_mean:
                return None
            count = label_normalizer(labels, ignored, weights)
            own = Denominator(count, ignored if weights is None else None)
            return self._with(own, (id(labels), ignored, id(weights)), args[0])
        if function in _INVERTS or (function in _DIVIDES and len(args) > 1):
            top, bottom = (None, args[0]) if function in _INVERTS else args[:2]
            if isinstance(total := self._known(bottom), _Total):
                count = torch.where(total.value != 0, bottom.abs() * total.scale, 0)
                return self._with(Denominator(count, None), id(bottom), top)
        return None

    def _with(self, own: Denominator, key: Hashable, numerator: Any) -> Denominators:
        inner = self.denominators(numerator)
        return Denominators((inner.by_key if inner else {}) | {key: own}, is_alone=not inner)

    def _combined(self, function: Any, args: Any) -> Denominators | None:
        """The denominators of a call's result, if its arguments have some."""
        tensors = tensors_in(args) if self._seen else []
        parts = [found for tensor in tensors if (found := self.denominators(tensor))]
        if not parts:
            return None
        if function in _CASTS | _TOTALS | _MEANS:
            return self.denominators(args[0])
        by_key = {key: one for part in parts for key, one in part.by_key.items()}
        is_alike = len(parts) == len(tensors) and function in _ADDS | {torch.stack}
        # If the factor is a statistic of the batch, the trial shows that.
        is_scaled = len(parts) == 1 and function in _MULTIPLIES | _DIVIDES
        is_linear = is_alike or (is_scaled and all(t.numel() == 1 for t in tensors))
        is_alone = is_linear and len(by_key) == 1 and all(part.is_alone for part in parts)
        return Denominators(by_key, is_alone)


def label_normalizer(labels: torch.Tensor, ignored: int, weights: Any) -> torch.Tensor:
    """What PyTorch divides a cross entropy by: the count, or the weight, of the labels used."""
    counted = (labels != ignored).float()
    if isinstance(weights, torch.Tensor):
        counted = weights[labels.clamp(0, len(weights) - 1).reshape(-1)] * counted.reshape(-1)
    return counted.sum()
