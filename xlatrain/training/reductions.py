"""Finding out what a user's loss is a mean over, or that it is a sum.

Cores, rounds of accumulation and validation batches add up to one large batch only if each is
weighed by the denominator of its own mean: for a cross entropy, the labels that are not ignored.
"""

import math
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from xlatrain.compiled.alarms import SUMMED_LOSS, UNEVEN_LOSS
from xlatrain.seeding import keeping_generators
from xlatrain.training.metrics import Mean, Scores, Sum
from xlatrain.trees import Tree, flatten, map_tensors


def _functions(*names: str) -> set[Any]:
    return {
        getattr(owner, n) for n in names for owner in (torch, torch.Tensor) if hasattr(owner, n)
    }


_SUMS = _functions("sum")
_ADDS = _functions("add", "add_", "sub", "sub_", "__add__", "__radd__", "__iadd__", "__sub__")
_MULTIPLIES = _functions("mul", "mul_", "__mul__", "__rmul__", "__imul__", "neg", "__neg__")
_DIVIDES = _functions("div", "div_", "true_divide", "__truediv__", "__itruediv__", "__div__")
_KEEPS = _functions("float", "to", "type_as", "clone", "mean", "squeeze", "view", "reshape")
_FLOORS = _functions("clamp", "clamp_min")


@dataclass(frozen=True)
class _Term:
    """How a scalar was made from the batch.

    A "sum" is a loss with `reduction="sum"`. A "total" is any tensor's `.sum()`, which need not be
    over the examples.
    """

    kind: Literal["mean", "sum", "total", "mixed"]
    # A mean's normalizer; or a total's own value, before anything kept it from zero.
    count: torch.Tensor | None = None
    # Means with one key have one normalizer.
    key: Hashable = None
    # That of the tensor that was added up.
    shape: torch.Size = field(default_factory=torch.Size)
    # True, on the device, where weighing it by the examples would be wrong.
    is_uneven: torch.Tensor | None = None
    # Part of it seems to grow with the batch.
    holds_sum: bool = False


class ReductionWatcher(TorchFunctionMode):
    """Follows the scalars that reductions give, up to the loss."""

    def __init__(self, batch_size: int, dataset_size: int | None = None) -> None:
        super().__init__()
        self._batch_size, self._dataset_size = batch_size, dataset_size
        # By `id`, with the tensor and its arguments, so that no other can take their ids.
        self._terms: dict[int, tuple[Any, _Term]] = {}
        # That of the first loss over labels.
        self.ignore_index: int | None = None
        self.saw_a_sum = False

    def weigh_loss(self, scores: Scores, is_sum: bool | None = None) -> Scores:
        """Give the loss the normalizer that it was seen to have, unless it was given one.

        `is_sum` is what a trial has shown, if anything.
        """
        loss, term = scores.loss, self._term(scores.loss)
        if scores.normalizer is not None or not isinstance(loss, torch.Tensor):
            return scores
        if is_sum or (is_sum is None and term and term.kind == "sum"):
            return replace(scores, loss=Sum(loss))
        if term and term.kind == "mean" and term.count is not None:
            return replace(scores, loss=Mean(loss, term.count))
        # A loss that could not be followed may hold any mean that can be differentiated.
        suspects = [term] if term else [t for (m, _), t in self._terms.values() if m.requires_grad]
        alarms = {}
        if (is_uneven := _any_uneven(suspects)) is not None:
            alarms[UNEVEN_LOSS] = is_uneven.int()
        if is_sum is None and term and term.holds_sum:
            alarms[SUMMED_LOSS] = torch.ones_like(loss, dtype=torch.int32)
        return replace(scores, alarms=alarms)

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.numel() == 1:
            terms = [term for value in args if (term := self._term(value))]
            if terms:
                term = self._combined(function, args, terms)
            else:  # One that keeps an axis has a value for each example, of which there is one.
                term = None if result.ndim else self._reduced(function, args, kwargs, result)
            if term:
                self._terms[id(result)] = (result, args), term
            else:
                self._terms.pop(id(result), None)
        return result

    def _term(self, value: Any) -> _Term | None:
        return self._terms[id(value)][1] if id(value) in self._terms else None

    def _reduced(
        self, function: Any, args: Any, kwargs: dict[str, Any], result: torch.Tensor
    ) -> _Term | None:
        is_over_labels = function in (F.cross_entropy, F.nll_loss)
        if is_over_labels and self.ignore_index is None:
            self.ignore_index = kwargs["ignore_index"]
        if kwargs.get("reduction") == "sum" or kwargs.get("size_average") is False:
            self.saw_a_sum = True
            return _Term("sum", shape=args[0].shape, holds_sum=True)
        if function in _SUMS and args:
            self.saw_a_sum = True
            is_of_batch = result.requires_grad and args[0].shape[:1] == (self._batch_size,)
            return _Term("total", result, shape=args[0].shape, holds_sum=is_of_batch)
        if not is_over_labels or args[1].is_floating_point() or kwargs["reduction"] != "mean":
            return None
        labels, ignored, weights = args[1], kwargs["ignore_index"], kwargs["weight"]
        count, key = label_normalizer(labels, ignored, weights), (id(labels), ignored, id(weights))
        return _Term("mean", count, key, is_uneven=count != labels.numel())

    def _combined(self, function: Any, args: Any, terms: list[_Term]) -> _Term | None:
        first, others = terms[0], [a for a in args if torch.is_tensor(a) and not self._term(a)]
        is_alone = len(terms) == 1 and not others
        if function in _KEEPS or function in _SUMS:
            return self._term(args[0])
        if function in _DIVIDES and len(args) > 1 and torch.is_tensor(args[1]):
            return _masked_mean(*args[:2], *terms) if len(terms) == 2 else _mixed(terms, False)
        if function in _MULTIPLIES | _DIVIDES and is_alone:
            number = args[1] if args[1:] else 1
            is_mean = first.kind != "mean" and self._undoes_batch(function, number, first.shape)
            return _mixed(terms, False) if is_mean else first
        if first.kind == "total" and is_alone and function in _ADDS | _FLOORS:
            return first  # A denominator may be kept from zero.
        is_alike = len({(term.kind, term.key) for term in terms}) == 1 and not others
        if function in _ADDS and is_alike and first.kind in ("mean", "sum"):
            return first
        return _mixed(terms, function in _ADDS | _MULTIPLIES and any(t.holds_sum for t in terms))

    def _undoes_batch(self, function: Any, number: Any, shape: torch.Size) -> bool:
        """Whether a sum becomes a mean, as in `/ len(x)` or `* (dataset_size / len(x))`."""
        size = self._batch_size
        if not isinstance(number, int | float) or not number:
            return False
        if function in _DIVIDES and number % size == 0:
            return True
        factor = abs(1 / number if function in _DIVIDES else number)
        counts = {size, *accumulate(shape, operator.mul)}
        wholes = 1, *[0.5] * (size > 2), self._dataset_size or 1
        return any(math.isclose(factor * count, whole) for count in counts for whole in wholes)


def _masked_mean(top: torch.Tensor, bottom: torch.Tensor, total: _Term, mask: _Term) -> _Term:
    """A sum over a count, written out. Any other quotient has no normalizer that is known."""
    is_count = mask.kind == "total" and not bottom.requires_grad
    if total.kind not in ("sum", "total") or not is_count or mask.count is None:
        return _mixed([total, mask], False)
    is_uneven = mask.count != mask.shape.numel() if top.requires_grad else None
    count = torch.where(mask.count != 0, bottom.abs(), 0)
    return _Term("mean", count, id(bottom), is_uneven=is_uneven)


def _mixed(terms: list[_Term], holds_sum: bool) -> _Term:
    return _Term("mixed", is_uneven=_any_uneven(terms), holds_sum=holds_sum)


def _any_uneven(terms: list[_Term]) -> torch.Tensor | None:
    flags = [term.is_uneven for term in terms if term.is_uneven is not None]
    return torch.stack(flags).any() if flags else None


def label_normalizer(labels: torch.Tensor, ignored: int, weights: Any) -> torch.Tensor:
    """What PyTorch divides a cross entropy by: the count, or the weight, of the labels used."""
    counted = (labels != ignored).float()
    if isinstance(weights, torch.Tensor):
        counted = weights[labels.clamp(0, len(weights) - 1).reshape(-1)] * counted.reshape(-1)
    return counted.sum()


def grows_with_the_batch(
    loss: Callable[[Any, Any], Any], output: Tree, target: Tree
) -> bool | None:
    """Whether a loss on the CPU doubles when its examples are repeated; None if it cannot be told.

    Only this tells `0.5 * errors.sum()` from `errors.sum() / len(errors)`.
    """

    def made_up(tree: Tree, low: float, high: float, repeats: int) -> Tree:
        def like(tensor: torch.Tensor) -> torch.Tensor:
            has_rows = tensor.ndim > 0 and tensor.shape[:1] == flatten(target)[1][0].shape[:1]
            shape = torch.Size([2, *tensor.shape[1:]]) if has_rows else tensor.shape
            values = torch.ones(shape, dtype=tensor.dtype)
            if tensor.is_floating_point():
                values = torch.linspace(low, high, shape.numel()).view(shape)
            return torch.cat([values] * repeats) if has_rows else values

        return map_tensors(like, tree)

    def value(repeats: int) -> float:
        found = loss(made_up(output, 0.1, 0.9, repeats), made_up(target, 0.8, 0.3, repeats))
        return float(found["loss"] if isinstance(found, dict) else found)

    try:
        with keeping_generators(), torch.no_grad():
            ratio = value(2) / value(1)
    except Exception:  # Made-up values may be outside what the loss accepts.
        return None
    return True if abs(ratio - 2) < 0.01 else False if abs(ratio - 1) < 0.01 else None
