"""Preference pairs: a prompt with the answer that was chosen, and one that was rejected."""

from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np
import torch

from xlatrain.data.sources.text.cache import Columns
from xlatrain.data.sources.text.chat import ChatEncoder
from xlatrain.data.sources.text.encoding import Encoder
from xlatrain.data.sources.text.messages import read_pair
from xlatrain.data.sources.text.textfiles import Record
from xlatrain.data.sources.text.tokens import IGNORED, Bucket, Rows, Tokens
from xlatrain.data.splits import Bucketed
from xlatrain.hf.models import CAUSAL_LM

FIELDS = ["prompt", "chosen", "rejected"]


class PairEncoder:
    """Turns each record into two examples, the chosen one first. `cut` counts pairs."""

    def __init__(self, tokenizer: Any, fields: list[str], longest: Bucket, is_chat: bool) -> None:
        self._chats = ChatEncoder(tokenizer, [], {}) if is_chat else None
        self._plain = Encoder(CAUSAL_LM, tokenizer, ["prompt", "answer"], {})
        self._fields, self._longest = fields, longest["input_ids"]
        self.cut = 0

    @property
    def warning(self) -> str | None:
        return (self._chats or self._plain).warning

    def __call__(self, records: list[Record]) -> Columns:
        if self._chats:
            columns = self._chats.encode([c for r in records for c in read_pair(r, self._fields)])
        else:
            columns = self._encode_plain(records)
        most, ids, labels = self._longest, columns["input_ids"], columns["labels"]
        for at in range(0, len(ids), 2):
            self.cut += max(len(ids[at]), len(ids[at + 1])) > most
            if ids[at][:most] == ids[at + 1][:most]:  # Nothing is left to tell them apart.
                labels[at] = labels[at + 1] = [IGNORED] * min(len(ids[at]), most)
        return {name: [row[:most] for row in rows] for name, rows in columns.items()}

    def _encode_plain(self, records: list[Record]) -> Columns:
        field, *sides = self._fields
        examples = []
        for record in records:
            answers = [record.text(side) for side in sides]
            if record.fields.get(field) is not None or not (shared := _shared_words(*answers)):
                prompt = record.text(field)
            else:
                prompt, answers = shared, [answer.removeprefix(shared) for answer in answers]
            examples += [replace(record, fields={"prompt": prompt, "answer": a}) for a in answers]
        return self._plain(examples)


def _shared_words(first: str, second: str) -> str:
    """What both texts start with, up to a space: a tokenizer joins that to the next word."""
    shared = commonprefix([first, second])  # noqa: RUF071 - these are not paths
    return shared.rpartition(" ")[0] or shared


class Pairs(Bucketed):
    """Some of the pairs among `examples`. Each input is [pairs, 2, tokens], the chosen first."""

    def __init__(self, examples: Tokens, rows: Rows) -> None:
        self._examples, self._rows = examples, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        chosen, rejected = (self._examples[2 * self._rows[index] + side] for side in (0, 1))
        return {name: torch.stack([chosen[name], rejected[name]]) for name in chosen}

    @cached_property
    def bucket_numbers(self) -> np.ndarray | None:
        if (numbers := self._examples.bucket_numbers) is None:
            return None
        return numbers.reshape(-1, 2).max(1)[np.asarray(self._rows, np.int64)]

    def padded(self, indices: torch.Tensor, among: torch.Tensor) -> dict[str, torch.Tensor]:
        batch = self._examples.padded(self._sides(indices), self._sides(among))
        return {name: rows.unflatten(0, (-1, 2)) for name, rows in batch.items()}

    def _sides(self, indices: torch.Tensor) -> torch.Tensor:
        rows = (int(self._rows[index]) for index in indices.flatten().tolist())
        return torch.tensor([2 * row + side for row in rows for side in (0, 1)])
