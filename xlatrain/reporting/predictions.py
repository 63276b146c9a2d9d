"""A model's predictions: averaged over passes, and written as a table of ids and labels."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from torch.utils._pytree import tree_map

from xlatrain.errors import InputError
from xlatrain.recipe.schema import LabelType
from xlatrain.runs import durable
from xlatrain.trees import Tree, flatten, map_tensors


class PassAverage:
    """Adds up each batch's outputs over the passes, so that only one copy of them is held."""

    def __init__(self, passes: int) -> None:
        self._passes = passes
        self._sums: dict[int, Tree] = {}
        self._first_digests: dict[int, int] = {}
        self.passes_differ = False

    def add(self, batch: int, output: Tree) -> None:
        if self._passes > 1:
            tensors = flatten(output)[1]
            if not all(tensor.is_floating_point() for tensor in tensors):
                raise InputError("Passes are averaged, so the model's outputs must be floats.")
            digest = hash(tuple(tensor.numpy().tobytes() for tensor in tensors))
            self.passes_differ |= self._first_digests.setdefault(batch, digest) != digest
        if batch in self._sums:
            output = tree_map(lambda a, b: a if a is None else a + b, self._sums[batch], output)
        self._sums[batch] = output

    def mean(self) -> Tree:
        """All of the batches, joined in order."""
        if not self._sums:
            raise InputError("predict was given no examples.")
        batches = (self._sums[batch] for batch in range(len(self._sums)))
        try:
            sums = tree_map(lambda *p: torch.cat(p) if torch.is_tensor(p[0]) else p[0], *batches)
        except RuntimeError as error:
            raise InputError(
                "predict joins the batches' outputs, which differ in shape. Have the collate_fn "
                f"pad to one length. ({error})"
            ) from None
        return sums if self._passes == 1 else map_tensors(lambda t: t / self._passes, sums)


# What a spreadsheet would run as a formula. An id such as -0Xq3_Zk can call no function.
_FORMULA = re.compile(r"(?![\w.+\-@]+\Z)(\s*[=+\-@]|[\t\r])")


@dataclass(frozen=True)
class Labelling:
    """How a model's outputs become labels. `columns` are those of its training table, if any."""

    kind: LabelType
    classes: list[str] | None = None
    columns: list[str] | None = None

    def values(self, outputs: Any) -> np.ndarray:
        """Probabilities, or the numbers themselves: what several runs average."""
        if isinstance(outputs, dict):
            outputs = outputs.get("logits")
        if getattr(outputs, "ndim", 0) not in (1, 2):
            raise InputError(
                "A table needs a model that gives one row of numbers for each input. For other "
                "outputs, use Trainer.load(...).predict."
            )
        rows = outputs.double().reshape(len(outputs), -1)
        if not rows.isfinite().all():
            raise InputError("The model gave NaN or an infinite value. Use another checkpoint.")
        kind = self._kind(rows.shape[1])
        return {"class": rows.softmax(1), "classes": rows.sigmoid(), "number": rows}[kind].numpy()

    def table(self, ids: list[str], values: np.ndarray, probabilities: bool) -> Iterator[list[Any]]:
        """The header, and a row for each id."""
        width = values.shape[1]
        # A model may have more outputs than the data has classes.
        names = [*(self.classes or ()), *map(str, range(len(self.classes or ()), width))]
        header, label = self._label(names, width)
        if probabilities and self._kind(width) == "number":
            raise InputError("This model predicts numbers, which have no probabilities.")
        scored = names[-width:] if probabilities else []
        prefix = "p_" if set(scored) & set(header) else ""
        yield [*header, *(prefix + name for name in scored)]
        for name, row in zip(ids, values.astype(np.float32), strict=True):
            yield [name, *label(row), *row[: len(scored)]]

    def _kind(self, width: int) -> LabelType:
        return "number" if self.kind == "class" and width == 1 else self.kind

    def _label(self, names: list[str], width: int) -> tuple[list[str], Callable[[Any], Any]]:
        first, *others = self.columns or ["id"]
        one = [first, others[0] if len(others) == 1 else "label"]
        kind = self._kind(width)
        if kind == "class":
            return one, lambda row: [names[row.argmax()]]
        if kind == "number":
            return one if width == 1 else [first, *names[:width]], list
        if width == 1 and len(names) == 2:  # One output tells two classes apart.
            return one, lambda row: [names[int(row[0] > 0.5)]]
        if others == names or not self.classes:
            return [first, *names], lambda row: (row > 0.5).astype(int)
        separator = ";" if any(" " in name for name in names) else " "
        return one, lambda row: [separator.join(names[i] for i in np.flatnonzero(row > 0.5))]


def write_table(
    path: Path, rows: Iterator[list[Any]], notice: Callable[[str], None], quote_all: bool = False
) -> None:
    """Write a CSV, whole or not at all, in which no text can be run as a formula.

    Free text needs `quote_all`: a spreadsheet may split it at a semicolon or a carriage return.
    """
    guarded = []

    def cell(value: Any) -> str:
        if isinstance(value, str) and _FORMULA.match(value):
            guarded.append(value)
            return f"'{value}"
        return str(value)

    with _writing(path) as file:
        quoting: Any = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
        writer = csv.writer(file, lineterminator="\n", quoting=quoting)
        writer.writerows(map(cell, row) for row in rows)
    if guarded:
        notice(
            f"{len(guarded):,} cell(s) such as {guarded[0]!r} now start with an apostrophe, or a "
            "spreadsheet would run them as formulas."
        )


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write a line of JSON for each row, whole or not at all."""
    with _writing(path) as file:
        file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


@contextmanager
def _writing(path: Path) -> Iterator[TextIO]:
    try:
        with (
            durable.replacing(path) as draft,
            draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            yield file
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
