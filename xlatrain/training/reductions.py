"""Finding out what a user's loss is a mean over, or that it is a sum.

Cores, rounds of accumulation and validation batches add up to one large batch only if each is
weighed by the denominator of its own mean: for a cross entropy, the labels that are not ignored.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from xlatrain.compiled.alarms import MIXED_LOSS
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

    A "total" is any tensor's `.sum()`, which need not be over the examples. A "sum" is a loss with
    `reduction="sum"`.
    """

    kind: Literal["mean", "sum", "total", "mixed"]
    normalizer: torch.Tensor | None = None
    # Means with one key have one normalizer.
    key: Hashable = None
    # True, on the device, where weighing it by the examples would be wrong.
    is_uneven: torch.Tensor | None = None


class ReductionWatcher(TorchFunctionMode):
    """Follows the scalars that reductions give, up to the loss."""

    def __init__(self) -> None:
        super().__init__()
        # By `id`, with the tensor, so that no other can take its id.
        self._terms: dict[int, tuple[Any, _Term]] = {}
        # That of the first loss over labels.
        self.ignore_index: int | None = None
        self.saw_a_sum = False

    def weigh_loss(self, scores: Scores, is_sum: bool | None = None) -> Scores:
        """Give the loss the normalizer that it was seen to have, unless it was given one."""
        loss, term = scores.loss, self._term(scores.loss)
        if scores.normalizer is not None or not isinstance(loss, torch.Tensor):
            return scores
        if is_sum or (is_sum is None and term and term.kind == "sum"):
            return replace(scores, loss=Sum(loss))
        if term and term.kind == "mean" and term.normalizer is not None:
            return replace(scores, loss=Mean(loss, term.normalizer))
        # A loss that could not be followed may hold any mean that can be differentiated.
        suspects = [term] if term else [t for (m, _), t in self._terms.values() if m.requires_grad]
        if flags := [found.is_uneven for found in suspects if found.is_uneven is not None]:
            return replace(scores, alarms={MIXED_LOSS: torch.stack(flags).any().int()})
        return scores

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.numel() == 1:
            if term := self._made_by(function, args, kwargs):
                self._terms[id(result)] = (result, args), term
            else:
                self._terms.pop(id(result), None)
        return result

    def _term(self, value: Any) -> _Term | None:
        return self._terms[id(value)][1] if id(value) in self._terms else None

    def _made_by(self, function: Any, args: Any, kwargs: dict[str, Any]) -> _Term | None:
        is_over_labels = function in (F.cross_entropy, F.nll_loss)
        if is_over_labels and self.ignore_index is None:
            self.ignore_index = kwargs["ignore_index"]
        if kwargs.get("reduction") == "sum" or kwargs.get("size_average") is False:
            self.saw_a_sum = True
            return _Term("sum")
        if kwargs.get("reduction") == "none":  # Of a single example.
            return None
        if is_over_labels and not args[1].is_floating_point():
            return _mean_over_labels(args[1], kwargs["ignore_index"], kwargs["weight"])
        if function in _SUMS and not self._term(args[0]):
            self.saw_a_sum = True
            return _Term("total")
        terms = [term for value in args if (term := self._term(value))]
        return self._combined(function, args, terms) if terms else None

    def _combined(self, function: Any, args: Any, terms: list[_Term]) -> _Term | None:
        first, others = terms[0], [a for a in args if torch.is_tensor(a) and not self._term(a)]
        kinds, is_alone = {term.kind for term in terms}, len(terms) == 1 and not others
        if function in _KEEPS or function in _SUMS:
            return self._term(args[0])
        if function in _DIVIDES and len(terms) == 2 and "mean" not in kinds:
            is_ratio = kinds <= {"sum", "total"} and terms[1].kind == "total"
            if is_ratio and not args[1].requires_grad:  # A masked mean, written out.
                return _Term("mean", args[1], id(args[1]))
        if kinds == {"total"}:  # A denominator may be kept from zero.
            return first if is_alone and function in _ADDS | _FLOORS else None
        if function in _MULTIPLIES | _DIVIDES and "sum" in kinds:
            return None  # As in `loss / len(batch)`, which makes it a mean.
        if function in _MULTIPLIES | _DIVIDES and is_alone and self._term(args[0]):
            return first
        is_alike = len({(term.kind, term.key) for term in terms}) == 1 and not others
        if function in _ADDS and is_alike and first.kind != "mixed":
            return first
        flags = [term.is_uneven for term in terms if term.is_uneven is not None]
        if "sum" in kinds:
            flags.append(torch.ones((), dtype=torch.bool, device=_device_of(args)))
        return _Term("mixed", is_uneven=torch.stack(flags).any() if flags else None)


def _device_of(args: Any) -> torch.device:
    return next(value.device for value in args if torch.is_tensor(value))


def _mean_over_labels(labels: torch.Tensor, ignored: int, weights: torch.Tensor | None) -> _Term:
    normalizer = label_normalizer(labels, ignored, weights)
    return _Term(
        "mean", normalizer, (id(labels), ignored, id(weights)), normalizer != labels.numel()
    )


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
