"""Finds files of text, and reads their records however the files were saved."""

import csv
import io
import itertools
import json
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any, NoReturn

from xlatrain.data.io import stores
from xlatrain.data.io.stores import VALIDATION_NAMES, Files, open_file, suffix_of
from xlatrain.data.sources.text.arrow import without_added_nulls
from xlatrain.data.sources.text.headers import LINES_NEEDED, find_header, row_warning
from xlatrain.errors import InputError
from xlatrain.recipe.values import shown

MAX_LINE = 2**24
# An array is read whole, unlike the other forms.
MAX_ARRAY = 2**30
_LINE_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json")
_SUFFIXES = (*_LINE_SUFFIXES, ".csv", ".tsv", ".parquet")
_KINDS = "a .jsonl, .json, .txt, .csv, .tsv or .parquet file"
_ROWS_AT_ONCE = 1000
# What undecodable bytes and broken JSON escapes become, and the padding of a binary file.
_NOT_TEXT = re.compile("[\ud800-\udfff\0]")


@dataclass(frozen=True)
class Record:
    """One line or row of a file. A line of plain text has the one field `text`."""

    path: str
    number: int
    fields: dict[str, Any]
    unit: str = "line"
    # Why this row of a CSV may be no example.
    warning: str | None = None

    def text(self, field: str) -> str:
        value = self.value(field)
        if not isinstance(value, str):
            self.refuse(f"'{field}' must be text in quotes, not {shown(value)}.")
        if _NOT_TEXT.search(value):
            self.refuse(f"'{field}' has an escape that is not a character. Remove it.")
        return unicodedata.normalize("NFC", value)

    def optional_text(self, field: str) -> str:
        return "" if self.fields.get(field) is None else self.text(field)

    def label(self, field: str) -> int | str:
        value = self.value(field)
        if isinstance(value, str) and value.strip():
            name = self.text(field).strip()
            return int(name) if re.fullmatch(r"0|[1-9][0-9]{0,5}", name) else name
        if not isinstance(value, int | float) or not 0 <= value < 10**6 or value != int(value):
            self.refuse(f"'{field}' must be a class's name or number from 0, not {shown(value)}.")
        return int(value)

    def located(self, problem: str) -> str:
        return f"{stores.shown(self.path)}, {self.unit} {self.number}: {problem}"

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(self.located(problem))

    def spelled(self, field: str) -> str:
        """The record's own name for `field`. A spreadsheet's header often has capitals."""
        others = (name for name in self.fields if name.lower() == field)
        return field if field in self.fields else next(others, field)

    def value(self, field: str) -> Any:
        if field not in self.fields:
            found = ", ".join(map(shown, itertools.islice(self.fields, 10))) or "none"
            remedy = "Add it, or set data.fields."
            if suffix_of(self.path) in (".csv", ".tsv") and field in self.fields.values():
                remedy = "If this line is the header, remove the title above it."
            self.refuse(f"there is no field '{field}' (it has {found}). {remedy}")
        return self.fields[field]


def find_files(root: str) -> list[Files]:
    """The training files, followed by the validation files if there are any."""
    found, is_folder = stores.list_files(root)
    files = {name: version for name, version in found.items() if suffix_of(name) in _SUFFIXES}
    if not is_folder:
        if not files:
            raise InputError(f"data.root: {stores.shown(root)} must be {_KINDS}, or match some.")
        return stores.by_split(files)
    # A train.jsonl is the whole split, whatever else lies beside it.
    depth = stores.depth_in(root)
    top = {name: version for name, version in files.items() if name.count("/") == depth}
    for suffixes in (_LINE_SUFFIXES, _SUFFIXES):
        if train := _only(top, ["train"], suffixes):
            return list(filter(None, [train, _only(top, VALIDATION_NAMES, suffixes)]))
    splits = stores.by_split(files, root, needs_name=True)
    if not splits[0]:
        raise InputError(
            f"data.root: {stores.shown(root)} has no train.jsonl, nor other files named for "
            "training. Name the file itself, or a pattern such as 'folder/*.txt'."
        )
    return splits


def is_plain(path: str) -> bool:
    return suffix_of(path) == ".txt"


def read_records(file: str | Path) -> Iterator[Record]:
    """The file's records, of which there must be at least one."""
    path, is_empty = str(file), True
    read = {".parquet": _parquet, ".csv": _table, ".tsv": _table, ".json": _array_or_lines}
    try:
        with open_file(path) as content:
            for record in read.get(suffix_of(path), _lines)(path, content):
                is_empty = False
                yield record
    except UnicodeError:
        raise InputError(f"{stores.shown(path)} is not Unicode text. Save it as UTF-8.") from None
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{stores.shown(path)} is damaged ({error}). Replace it.") from None
    if is_empty:
        raise InputError(f"{stores.shown(path)} has no examples. Write one on each line.")


def _only(files: Files, stems: Sequence[str], suffixes: Sequence[str]) -> Files:
    names = {f"{stem}{suffix}" for stem in stems for suffix in suffixes}
    found = [file for file in files if PurePosixPath(file).name.lower() in names]
    if found[1:]:
        raise InputError(f"data.root has both {found[0]} and {Path(found[1]).name}. Keep one.")
    return {file: files[file] for file in found}


def _decoded(content: IO[bytes]) -> IO[str]:
    encoding = json.detect_encoding(content.read(4))
    content.seek(0)
    return io.TextIOWrapper(content, encoding, errors="surrogateescape")


def _checked_lines(path: str, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            Record(path, number, {}).refuse(f"a line may have {MAX_LINE:,} characters. Split it.")
        if _NOT_TEXT.search(line):
            Record(path, number, {}).refuse("this is not Unicode text. Save the file as UTF-8.")
        # Files that were joined keep their byte-order marks; DOS ends one with Ctrl-Z.
        yield line.lstrip("\ufeff").rstrip("\x1a")


def _lines(path: str, content: IO[bytes]) -> Iterator[Record]:
    is_text = is_plain(path)
    for number, line in enumerate(_checked_lines(path, _decoded(content)), 1):
        if line := line.rstrip().rstrip("\x1a"):
            yield Record(path, number, {"text": line} if is_text else _parse(path, number, line))


def _array_or_lines(path: str, content: IO[bytes]) -> Iterator[Record]:
    text = _decoded(content)
    start = text.read(4096)
    if not start.lstrip().startswith("["):
        content.seek(0)
        yield from _lines(path, content)
        return
    whole, name = start + text.read(MAX_ARRAY), stores.shown(path)
    if len(whole) > MAX_ARRAY:
        raise InputError(f"{name}: a JSON array may have {MAX_ARRAY:,} characters. Use .jsonl.")
    try:
        items = json.loads(whole.rstrip("\x1a"), strict=False)
    except json.JSONDecodeError as error:
        Record(path, error.lineno, {}).refuse(f"this is not JSON ({error.msg}).")
    except RecursionError:
        raise InputError(f"{name}: this JSON is nested too deeply.") from None
    for number, item in enumerate(items, 1):
        record = Record(path, number, item, "item")
        if not isinstance(item, dict):
            record.refuse(f'this is {shown(item)}, and not an object such as {{"text": "..."}}.')
        yield record


def _table(path: str, content: IO[bytes]) -> Iterator[Record]:
    """A CSV's rows. The first and the last get a `warning` if they do not look like examples."""
    rows = _rows(path, content)
    record, is_first = next(rows, None), True
    while record:
        following = next(rows, None)
        if is_first or not following:
            cells = list(record.fields.values())
            record = replace(record, warning=row_warning(cells, is_first, is_last=not following))
        yield record
        record, is_first = following, False


def _rows(path: str, content: IO[bytes]) -> Iterator[Record]:
    """Every cell stays text."""
    lines = _checked_lines(path, _decoded(content))
    first = list(itertools.islice(lines, LINES_NEEDED))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    above, dialect = find_header(first, "\t" if suffix_of(path) == ".tsv" else ",;\t")
    rows = csv.reader(itertools.chain(first[above:], lines), strict=True, **dialect)
    try:
        names = [name.strip() for name in next(rows, [])]
        for cells in rows:
            record = Record(path, above + rows.line_num, dict(zip(names, cells, strict=False)))
            if any(cells[len(names) :]):
                record.refuse(
                    f"there are {len(cells)} cells under {len(names)} names. Put text that holds "
                    f"a {rows.dialect.delimiter!r} in double quotes."
                )
            # Files that were joined repeat their header.
            is_header = len(names) > 1 and [cell.strip() for cell in cells] == names
            if any(map(str.strip, cells)) and not is_header:
                yield record
    except csv.Error as error:
        Record(path, above + rows.line_num, {}).refuse(
            f'{error}. Put text with quotes in it in quotes, and write each " twice.'
        )


def _parquet(path: str, content: IO[bytes]) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError("Parquet files need pyarrow: pip install 'xlatrain[data]'") from None
    file = pyarrow.parquet.ParquetFile(content, pre_buffer=False)
    nested = {c.name: c.type for c in file.schema_arrow if re.search("struct<|json", str(c.type))}
    batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        row |= {
            name: without_added_nulls(row[name], kind, is_decoded=False)
            for name, kind in nested.items()
        }
        yield Record(path, number, row, "row")


def _parse(path: str, number: int, line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line.strip(), strict=False)
        problem = f"this is {shown(fields)}"
    except json.JSONDecodeError as error:
        fields, problem = None, f"this is not JSON ({error.msg}: column {error.colno})"
    except (ValueError, RecursionError):
        fields, problem = None, "this JSON is nested too deeply, or has too long a number"
    if not isinstance(fields, dict):
        Record(path, number, {}).refuse(
            f'{problem}. Each line must be one whole object, such as {{"text": "..."}}.'
        )
    return fields
