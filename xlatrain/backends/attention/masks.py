"""What is known of a boolean mask from how it was made. Its values are never guessed at."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


@dataclass(frozen=True)
class Structure:
    """A mask in a few vectors. A query sees a key where every condition holds.

    Each tensor broadcasts against the mask, as a column for the queries or a row for the keys.
    """

    # The key is not later than the query, and less than `window` earlier.
    is_causal: bool = False
    window: int | None = None
    # Their ids are equal.
    query_ids: Tensor | None = None
    key_ids: Tensor | None = None
    # Neither is padding.
    queries: Tensor | None = None
    keys: Tensor | None = None
    # Every query has the id of some key that it may see, as when both come from one tensor.
    ids_pair_up: bool = True

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    @property
    def may_hide_all_keys(self) -> bool:
        return self.queries is not None or self.keys is not None or not self.ids_pair_up

    def map(self, function: Callable[[Tensor], Tensor]) -> "Structure":
        changes: dict[str, Any] = {name: function(part) for name, part in self.tensors.items()}
        return replace(self, **changes)

    def both(self, other: "Structure") -> "Structure | None":
        """That of the two masks' `&`, if it has one."""
        if self.key_ids is not None and other.key_ids is not None:
            return None
        with_ids = other if self.key_ids is None else self
        return replace(
            with_ids,
            is_causal=self.is_causal or other.is_causal,
            window=min((w for w in (self.window, other.window) if w is not None), default=None),
            queries=_all(self.queries, other.queries),
            keys=_all(self.keys, other.keys),
        )

    def dense(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """The mask itself. XLA does not write it out where it is only reduced."""
        rows, columns = (torch.arange(n, device=device).int() for n in (queries, keys))
        distance = rows[:, None] - columns
        mask = distance >= 0 if self.is_causal else torch.ones_like(distance, dtype=torch.bool)
        near = None if self.window is None else distance < self.window
        ids = [part for part in (self.query_ids, self.key_ids) if part is not None]
        same = torch.eq(*ids) if ids else None
        found = _all(mask, near, same, self.queries, self.keys)
        assert found is not None
        return found


class Counting:
    """Of a tensor that holds 0, 1, 2 and so on, in order."""


CAUSAL, COUNTING = Structure(is_causal=True), Counting()
# A structure may also be that of ones and zeros in another type, on their way to being a mask.
Fact = Structure | Counting

# For each tensor: its version when the fact was noted, and that fact.
_known = WeakIdKeyDictionary()


def note(tensor: Tensor, fact: Fact) -> None:
    """It holds until `tensor` is changed in place."""
    _known[tensor] = tensor._version, fact


def noted(tensor: Tensor) -> Fact | None:
    version, fact = _known.get(tensor, (None, None))
    return fact if fact and version == tensor._version else None


def copy_with_note(tensor: Tensor) -> Tensor:
    """A detached copy, of which as much is known."""
    copy = tensor.detach().clone()
    if fact := noted(tensor):
        note(copy, fact)
    return copy


def structure_of(mask: Tensor) -> Structure | None:
    """A boolean mask's, if one was noted or its shape shows that it only marks padding."""
    if mask.dtype != torch.bool or mask.ndim == 0:
        return None
    if isinstance(fact := noted(mask), Structure):
        return fact
    if mask.ndim == 1 or mask.shape[-2] == 1:
        return Structure(keys=torch.atleast_2d(mask).clone())
    return Structure(queries=mask.clone()) if mask.shape[-1] == 1 else None


def _all(*conditions: Tensor | None) -> Tensor | None:
    given = [condition for condition in conditions if condition is not None]
    return reduce(torch.logical_and, given) if given else None
