"""Pre-training from raw text: T5's span corruption and BERT's masking, in one fixed shape.

Both draw from NumPy's global generator, which `Fetcher` seeds for each epoch and example.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from xlatrain.data.sources.text.tokens import IGNORED, Example, Packed
from xlatrain.errors import InputError

DEFAULT_SHARE, DEFAULT_SPAN_LENGTH = 0.15, 3.0
# Of the tokens that BERT must predict, these shares show the mask and a random token.
_MASKED, _REPLACED = 0.8, 0.1


@dataclass(frozen=True, eq=False)
class Corrupted(Dataset[dict[str, torch.Tensor]]):
    """Full rows of raw text, each corrupted anew when it is read."""

    rows: Packed
    corrupt: Callable[[np.ndarray], Example]

    def __len__(self) -> int:
        return self.rows.full_rows

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        example = self.corrupt(self.rows[index]["input_ids"])
        return {name: torch.from_numpy(ids).long() for name, ids in example.items()}


@dataclass(frozen=True)
class SpanSizes:
    """How many tokens of raw text make a row, how many are hidden, and in how many spans."""

    raw: int
    hidden: int
    spans: int

    @classmethod
    def filling(cls, length: int, share: float, span_length: float) -> "SpanSizes":
        """Those of the most raw text whose corrupted input has at most `length` tokens."""

        def of(raw: int) -> SpanSizes:
            hidden = min(max(round(raw * share), 1), raw - 1)
            return cls(raw, hidden, min(max(round(hidden / span_length), 1), hidden, raw - hidden))

        if of(2).inputs > length:
            raise InputError("data.max_length is too short for span corruption. Raise it.")
        raw = 2
        while of(raw + 1).inputs <= length:
            raw += 1
        return of(raw)

    @property
    def inputs(self) -> int:
        return self.raw - self.hidden + self.spans + 1

    @property
    def targets(self) -> int:
        return self.hidden + self.spans + 1


class SpanCorruption:
    """A sentinel stands for each hidden span, and the target lists the sentinels and spans."""

    def __init__(self, sizes: SpanSizes, lengths: dict[str, int], tokenizer: Any) -> None:
        self.raw_length, self._sizes, self._lengths = sizes.raw, sizes, lengths
        vocabulary, names = tokenizer.get_vocab(), [f"<extra_id_{i}>" for i in range(sizes.spans)]
        if names[-1] not in vocabulary or tokenizer.eos_token_id is None:
            raise InputError(
                f"Span corruption needs a tokenizer with an end token and the sentinels {names[0]} "
                f"to {names[-1]}, as T5's has. Add them, or raise data.span_length."
            )
        self._sentinels = [[vocabulary[name]] for name in names]
        self._end, self._padding = [tokenizer.eos_token_id], tokenizer.pad_token_id or 0
        self.highest_id = max(*self._sentinels, self._end)[0]

    def __call__(self, ids: np.ndarray) -> Example:
        raw, hidden, spans = self._sizes.raw, self._sizes.hidden, self._sizes.spans
        lengths = np.stack([_partition(raw - hidden, spans), _partition(hidden, spans)], axis=1)
        pieces = np.split(ids, lengths.cumsum()[:-1])
        inputs = [part for pair in zip(pieces[::2], self._sentinels, strict=True) for part in pair]
        labels = [part for pair in zip(self._sentinels, pieces[1::2], strict=True) for part in pair]
        spare = self._lengths["input_ids"] - self._sizes.inputs
        ignored = np.full(self._lengths["labels"] - self._sizes.targets, IGNORED)
        return {
            "input_ids": np.concatenate([*inputs, self._end, np.full(spare, self._padding)]),
            "attention_mask": np.arange(self._lengths["input_ids"]) < self._sizes.inputs,
            "labels": np.concatenate([*labels, self._end, ignored]),
        }


class Masking:
    """Picks a share of a row's ordinary tokens to be predicted, and masks most of them."""

    def __init__(self, length: int, share: float, tokenizer: Any) -> None:
        if tokenizer.mask_token_id is None:
            raise InputError("Masking needs a tokenizer with a mask token. Set data.tokenizer.")
        self._start, self._end = (
            np.array([] if token is None else [token], np.int64)
            for token in (tokenizer.cls_token_id, tokenizer.sep_token_id)
        )
        self.raw_length = length - len(self._start) - len(self._end)
        if self.raw_length < 1:
            raise InputError("data.max_length leaves no token to mask. Raise it.")
        self._share, self._mask = share, tokenizer.mask_token_id
        self._is_ordinary = np.ones(len(tokenizer), bool)
        self._is_ordinary[tokenizer.all_special_ids] = False
        self._ordinary = np.flatnonzero(self._is_ordinary)
        self.highest_id = len(tokenizer) - 1

    def __call__(self, ids: np.ndarray) -> Example:
        ids = np.concatenate([self._start, ids, self._end])
        candidates = np.flatnonzero(self._is_ordinary[ids])
        chosen = np.random.permutation(candidates)[: max(round(self._share * len(candidates)), 1)]
        labels = np.full_like(ids, IGNORED)
        labels[chosen] = ids[chosen]
        draws = np.random.random_sample(len(chosen))
        ids[chosen[draws < _MASKED]] = self._mask
        replaced = chosen[draws > 1 - _REPLACED]
        ids[replaced] = np.random.choice(self._ordinary, len(replaced))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}


def _partition(total: int, parts: int) -> np.ndarray:
    """Positive lengths that add up to `total`. Every such split is equally likely."""
    cuts = np.sort(np.random.permutation(total - 1)[: parts - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)
