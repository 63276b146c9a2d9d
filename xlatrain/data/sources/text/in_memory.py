"""Text that is given from Python, as a `datasets.Dataset` or a list, and read as a file's lines."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from xlatrain.data.sources.streams.huggingface import is_a
from xlatrain.data.sources.text.arrow import without_added_nulls
from xlatrain.data.sources.text.textfiles import Record
from xlatrain.errors import InputError

_TEXT = ("messages", "conversations", "prompt", "instruction", "chosen", "text")


@dataclass(frozen=True, eq=False)
class Table:
    """One split's rows. `name` stands where an error would name a file."""

    name: str
    rows: Any

    def records(self) -> Iterator[Record]:
        rows, kinds = self.rows, {}
        if is_a(rows, "Dataset"):
            kinds = {field.name: field.type for field in rows.features.arrow_schema}
            rows = rows if rows.format["type"] == "custom" else rows.with_format(None)
        if not len(rows):
            raise InputError(f"{self.name} has no examples.")
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                Record(self.name, number, {}, "row").refuse("this is not a dict, as row 0 is.")
            fields = {name: without_added_nulls(v, kinds.get(name)) for name, v in row.items()}
            yield Record(self.name, number, fields, "row")

    def digest(self) -> str:
        digest = hashlib.sha256()
        for record in self.records():
            digest.update(json.dumps(record.fields, default=lambda v: type(v).__name__).encode())
        return digest.hexdigest()


def holds_text(split: Any, fields: list[str]) -> bool:
    """Whether its rows are text that is yet to be tokenised."""
    if is_a(split, "IterableDataset"):  # Reading it would take long, and may use it up.
        names = split.column_names or []
    elif (is_a(split, "Dataset") or isinstance(split, list)) and len(split):
        names = list(split[0]) if isinstance(split[0], Mapping) else []
    else:
        return False
    is_named = any(name in fields or str(name).lower() in _TEXT for name in names)
    return is_named and not {"input_ids", "inputs_embeds"} & set(names)


def tables(splits: list[Any]) -> list[Table]:
    if any(is_a(split, "IterableDataset") for split in splits):
        raise InputError(
            "data: a stream of text is not tokenised. Give a datasets.Dataset or files, or map "
            "the stream to input_ids and labels of one length."
        )
    names = ("The training data", "The validation data")
    return [Table(name, split) for name, split in zip(names, splits, strict=False)]
