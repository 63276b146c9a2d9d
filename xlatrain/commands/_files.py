"""The input and the output of the commands that go through a file."""

from pathlib import Path
from typing import Any

from xlatrain.errors import InputError


def output_file(name: str, source: Path) -> Path:
    output = Path(name).expanduser()
    if output.is_dir() or not output.parent.is_dir() or output.resolve() == source.resolve():
        raise InputError(f"--output: {output} must be a file of its own, in a folder that exists.")
    return output


def records_with_ids(source: Path, fields: list[str]) -> tuple[list[Any], list[Any]]:
    """Each row's id and record. An id is its `id` column, or else its number from 0."""
    from xlatrain.data.sources.text.textfiles import read_records

    if not source.is_file():
        raise InputError(f"{source} is not a file. This run takes a file of text.")
    records = list(read_records(source))
    column = next((n for n in records[0].fields if n.lower() == "id" and n not in fields), None)
    return [r.fields.get(column, "") if column else row for row, r in enumerate(records)], records
