"""Following the calls by which a model builds a mask, to learn its structure."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xlatrain.backends.attention.masks import (
    CAUSAL,
    COUNTING,
    Fact,
    Structure,
    note,
    noted,
    structure_of,
)

_INDEX_TYPES = (torch.int32, torch.int64)


def track(function: Callable[..., Any], result: Tensor, args: Any, kwargs: dict[str, Any]) -> None:
    """Note what is known of the result of one of the `RULES`."""
    if "out" in kwargs or result.requires_grad or not args:
        return
    if (fact := RULES[function](result, *args, **kwargs)) is not None:
        note(result, fact)


def _ones(result: Tensor, *_: Any, **__: Any) -> Fact:
    return Structure()


def _arange(result: Tensor, *bounds: Any, **options: Any) -> Fact | None:
    is_plain = all(isinstance(bound, int) for bound in bounds) and bounds[:-1] in ((), (0,))
    counts = is_plain and not options.keys() & {"end", "step"} and result.dtype in _INDEX_TYPES
    return COUNTING if counts else None


def _converted(result: Tensor, source: Tensor, *_: Any, **__: Any) -> Fact | None:
    fact = noted(source)
    return None if fact is COUNTING and result.dtype not in _INDEX_TYPES else fact


def _expanded(result: Tensor, source: Tensor, *_: Any, **__: Any) -> Fact | None:
    return structure_of(source)


def _reshaped(result: Tensor, source: Tensor, *_: Any, **__: Any) -> Fact | None:
    fact = noted(source)
    if result.numel() != source.numel() or result.dtype != source.dtype:
        return None
    if not isinstance(fact, Structure):
        return fact
    if source.ndim < 2 or result.shape[-2:] != source.shape[-2:]:
        return None
    before, after = source.shape[:-2], result.shape[:-2]
    return fact.map(lambda t: t.expand(*before, -1, -1).reshape(*after, *t.shape[-2:]))


def _indexed(result: Tensor, source: Tensor, index: Any) -> Fact | None:
    """A slice that keeps every value moves none."""
    items = index if isinstance(index, tuple) else (index,)
    is_plain = all(item is None or item is ... or isinstance(item, slice) for item in items)
    return _reshaped(result, source) if is_plain else None


def _lower_triangle(result: Tensor, source: Tensor, diagonal: Any = 0) -> Fact | None:
    fact = structure_of(source) if source.dtype == torch.bool else noted(source)
    is_causal = isinstance(diagonal, int) and diagonal == 0 and _is_square(result)
    return fact.both(CAUSAL) if is_causal and isinstance(fact, Structure) else None


def _both(result: Tensor, first: Any, other: Any) -> Fact | None:
    are_tensors = isinstance(first, Tensor) and isinstance(other, Tensor)
    if not are_tensors or result.ndim < 2 or 1 in result.shape[-2:]:
        return None
    one, two = structure_of(first), structure_of(other)
    return one and two and one.both(two)


def _equal(result: Tensor, first: Tensor, other: Any) -> Fact | None:
    column, row = (first, other) if _are_crossed(first, other) else (other, first)
    if not _are_crossed(column, row) or column.dtype != row.dtype:
        return None
    if row.is_floating_point() or row.is_complex():
        return None
    # The kernel's ids are small and not negative, so each becomes the place of its first key.
    row, keys = torch.atleast_2d(row), row.shape[-1]
    places = torch.arange(keys, device=row.device).int()
    query_ids, key_ids = (
        torch.where(ids == row, places, keys).amin(-1, keepdim=True) for ids in (column, row.mT)
    )
    return Structure(query_ids=query_ids, key_ids=key_ids.mT, ids_pair_up=False)


def _at_least(result: Tensor, first: Any, other: Any) -> Fact | None:
    if not (_are_crossed(first, other) and _is_square(result)):
        return None
    are_places = all(noted(t) is COUNTING and t.numel() == result.shape[-1] for t in (first, other))
    return CAUSAL if are_places else None


def _at_most(result: Tensor, first: Any, other: Any) -> Fact | None:
    return _at_least(result, other, first)


def _is_square(mask: Tensor) -> bool:
    """One of a single value might later be broadcast."""
    return mask.ndim > 1 and mask.shape[-2] == mask.shape[-1] > 1


def _are_crossed(column: Any, row: Any) -> bool:
    """Whether one runs along the queries only, and the other along the keys."""
    if not (isinstance(column, Tensor) and isinstance(row, Tensor) and column.ndim > 1):
        return False
    is_row = row.ndim > 0 and row.shape[-1] > 1 and row.shape[-2:-1] in ((), (1,))
    return is_row and column.shape[-2] > 1 and column.shape[-1] == 1


_BY_NAME: dict[Callable[..., Fact | None], str] = {
    _ones: "ones ones_like new_ones",
    _arange: "arange",
    _converted: "bool to clone contiguous detach",
    _expanded: "expand",
    _reshaped: "view reshape unsqueeze",
    _indexed: "__getitem__",
    _lower_triangle: "tril",
    _both: "__and__ logical_and bitwise_and",
    _equal: "__eq__ eq",
    _at_least: "__ge__ ge",
    _at_most: "__le__ le",
}
RULES = {
    function: rule
    for rule, names in _BY_NAME.items()
    for name in names.split()
    for owner in (torch, Tensor)
    if callable(function := getattr(owner, name, None))
}
