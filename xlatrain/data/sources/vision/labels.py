"""The labels of a flat folder of images, from a table of ids and labels."""

import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xlatrain.data.classes import check_classes
from xlatrain.data.io.files import Report
from xlatrain.data.sources.text.textfiles import Record, read_records
from xlatrain.data.sources.vision.listing import (
    Listing,
    images_in,
    training_images_in,
    without_suffix,
)
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data, LabelType
from xlatrain.recipe.values import shown

_MOST_NAMED = 5
# As pandas writes a column of whole numbers that once had a gap.
_WHOLE = re.compile(r"(-?[0-9]+)[.,]0{1,2}")
_DECIMAL = re.compile(r"-?[0-9]*[.,]?[0-9]+")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
_NO_VALUE = ("", "n/a", "#n/a", "nan", "null")


@dataclass(frozen=True)
class Labelled:
    """What a table of labels says, in the order of its rows."""

    listing: Listing
    # The name of each of the model's outputs.
    classes: list[str]
    ids: np.ndarray
    # The id's column, then the label's.
    columns: list[str]


def read_labels(section: Data, kind: LabelType, progress: Report, notice: Report) -> Labelled:
    """Read `data.labels`, and find each row's image under `data.root`."""
    assert section.labels
    root = Path(section.root).expanduser().absolute()
    if not root.is_dir():
        raise InputError(f"data.root: {root} is not a folder. Name the one that holds the images.")
    folder = training_images_in(root)
    files = _Files(images_in(folder, progress))
    records = list(read_records(section.labels))
    columns = _columns(records, section.fields, files, kind)
    ids = [_cell(record, columns[0]) for record in records]
    names = _matched(records, ids, files, folder)
    if unused := sorted(set(files.names) - set(names)):
        notice(
            f"{len(unused):,} image(s) in {folder} have no row in {section.labels}, and are left "
            f"out: {_listed(unused)}."
        )
    read = {"class": _one_class, "classes": _several_classes, "number": _numbers}[kind]
    classes, labels = read(records, columns[1:])
    check_classes(classes, notice)
    listing = Listing(folder, np.array([os.fsencode(name) for name in names]), labels)
    return Labelled(listing, classes, np.array(ids), columns)


class _Files:
    """Finds the images that an id may name, by the most exact of its spellings that names any."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._by_spelling: dict[tuple[int, str], list[str]] = defaultdict(list)
        for name in names:
            for spelling in enumerate(_spellings(name)):
                self._by_spelling[spelling].append(name)

    def named(self, given: str) -> list[str]:
        given = given.replace("\\", "/").removeprefix("./")
        spellings = (
            each for g in (given, _plain_number(given)) for each in enumerate(_spellings(g))
        )
        found = next(filter(None, map(self._by_spelling.get, spellings)), [])
        return [name for name in found if _folders_agree(given, name)]


def _folders_agree(first: str, second: str) -> bool:
    """Whether one path's folders end with the other's, as train/cat/ does with cat/."""
    paths = (unicodedata.normalize("NFC", path).casefold() for path in (first, second))
    return all(a == b for a, b in zip(*(path.split("/")[-2::-1] for path in paths), strict=False))


def _spellings(name: str) -> list[str]:
    name = unicodedata.normalize("NFC", name)
    path = without_suffix(name)
    stem = path.rpartition("/")[2].casefold()
    # A spreadsheet drops leading zeros.
    return [name, path, stem, stem.lstrip("0") if stem.isdecimal() else stem]


def _columns(records: list[Record], fields: list[str], files: _Files, kind: LabelType) -> list[str]:
    first = records[0]
    # pandas writes its index as a first column with no name.
    names = [name for name in first.fields if name not in ("", "Unnamed: 0")]
    if fields:
        by_lower_case = {name.casefold(): name for name in names}
        return [f if f in names else by_lower_case.get(f.casefold(), f) for f in fields]
    if len(names) < 2:
        raise InputError(
            f"{first.path} must start with a header that names an id and a label, but its first "
            f"line has only {_listed(names)}."
        )
    if files.named(names[0]):
        raise InputError(
            f"{first.path} has no header: it starts with the image {shown(names[0])}. Add a first "
            "line such as id,label."
        )
    # The second column alone would be one of several targets, or one class of a one-hot table.
    cells = (str(r.fields.get(name)).strip().casefold() for r in records for name in names[1:3])
    if names[2:] and (kind != "class" or all(_plain_number(cell) in _FLAGS for cell in cells)):
        raise InputError(
            f"{first.path} has the columns {_listed(names)}. Set data.fields to the id's, followed "
            "by each that holds a label."
        )
    if not names[2:] and _are_ids(records, names[1], files) > _are_ids(records, names[0], files):
        return names[::-1]
    return names[:2]


def _are_ids(records: list[Record], column: str, files: _Files) -> bool:
    """Whether the column's first cells each name another image."""
    found = [tuple(files.named(str(r.fields.get(column)).strip())) for r in records[:100]]
    return all(found) and len(set(found)) == len(found)


def _cell(record: Record, column: str) -> str:
    value = record.fields.get(column)
    is_number = isinstance(value, int | float)
    return str(value) if is_number else record.text(column).strip()


def _matched(records: list[Record], ids: list[str], files: _Files, folder: Path) -> list[str]:
    """Each row's image."""
    lines: dict[str, int] = {}
    missing, repeated = [], []
    for record, given in zip(records, ids, strict=True):
        if not given:
            record.refuse("the id is empty. Fill it in, or remove the row.")
        if not (found := files.named(given)):
            missing.append(f"{shown(given)} ({record.unit} {record.number})")
        elif found[1:]:
            record.refuse(f"{shown(given)} could be {found[0]} or {found[1]}. Write its path.")
        elif (line := lines.setdefault(found[0], record.number)) != record.number:
            repeated.append(f"{shown(given)} ({record.unit}s {line} and {record.number})")
    path, problems = records[0].path, []
    if missing:
        remedy = "Add them, or remove their rows" if lines else "Check data.root and data.fields"
        problems.append(
            f"{len(missing):,} id(s) in {path} have no image in {folder}: {_listed(missing)}. "
            f"{remedy}."
        )
    if repeated:
        problems.append(
            f"{len(repeated):,} id(s) in {path} are repeated: {_listed(repeated)}. Keep one row "
            "for each image."
        )
    if problems:
        raise InputError("\n".join(problems))
    return list(lines)


def _one_class(records: list[Record], columns: list[str]) -> tuple[list[str], np.ndarray]:
    if columns[1:]:  # A column for each class, with one 1 in a row.
        flags = _flags(records, columns)
        for row in np.flatnonzero(flags.sum(1) != 1):
            records[row].refuse(
                f"{flags[row].sum():g} classes are marked, not one. For several, set loss: "
                "bce_with_logits."
            )
        return columns, flags.argmax(1)
    names = [_plain_number(_cell(record, columns[0])) for record in records]
    for record, name in zip(records, names, strict=True):
        if name.casefold() in _NO_VALUE:
            record.refuse(f"the label is {shown(name)}. Fill it in, or remove the row.")
    classes = _in_order(names)
    if len(classes) < 2:
        raise InputError(f"{records[0].path} has one class, {shown(names[0])}. Check data.fields.")
    if all(map(_DECIMAL.fullmatch, classes)) and any(re.search("[.,]", c) for c in classes):
        raise InputError(
            f"{records[0].path} has fractions as labels ({_listed(classes)}). To predict a "
            "number, set loss: mse, or with a loss of your own, data.label_type: number."
        )
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, np.array([numbers[name] for name in names])


def _several_classes(records: list[Record], columns: list[str]) -> tuple[list[str], np.ndarray]:
    cells = [_cell(record, columns[0]) for record in records]
    if columns[1:] or all(_plain_number(cell).casefold() in _FLAGS for cell in cells):
        return columns, _flags(records, columns)
    # Spaces part the names only if nothing else does.
    separator = r"[,;|]" if any(re.search(r"[,;|]", cell) for cell in cells) else r"\s"
    parts = (re.split(separator, cell.strip("[]")) for cell in cells)
    rows = [{_plain_number(name.strip(" '\"")) for name in names} - {""} for names in parts]
    classes = _in_order(name for row in rows for name in row)
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.zeros((len(rows), len(classes)), np.float32)
    for label, row in zip(labels, rows, strict=True):
        label[[numbers[name] for name in row]] = 1
    return classes, labels


def _flags(records: list[Record], columns: list[str]) -> np.ndarray:
    def flag(record: Record, column: str) -> int:
        cell = _plain_number(_cell(record, column))
        if cell.casefold() not in _FLAGS:
            record.refuse(f"'{column}' must be 0 or 1, not {shown(cell)}.")
        return _FLAGS[cell.casefold()]

    return np.array([[flag(record, c) for c in columns] for record in records], np.float32)


def _numbers(records: list[Record], columns: list[str]) -> tuple[list[str], np.ndarray]:
    return columns, np.array([_column_of_numbers(records, c) for c in columns], np.float32).T.copy()


def _column_of_numbers(records: list[Record], column: str) -> list[float]:
    cells = [_cell(record, column).replace("\N{MINUS SIGN}", "-") for record in records]
    # 1,234 alone could be either. Another cell, such as 0,5, settles it.
    has_decimal_comma = not any("." in cell for cell in cells) and any(
        "," in cell and not _MAY_BE_THOUSANDS.fullmatch(cell) for cell in cells
    )

    def number(record: Record, cell: str) -> float:
        try:
            value = float(cell.replace(",", ".") if has_decimal_comma else cell)
        except ValueError:
            value = math.nan
        if not abs(value) <= np.finfo(np.float32).max.item():
            record.refuse(f"'{column}' must be a plain number such as 1234.5, not {shown(cell)}.")
        return value

    return list(map(number, records, cells))


def _plain_number(text: str) -> str:
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _in_order(names: Iterable[str]) -> list[str]:
    """The distinct names. Whole numbers go by value, so that grades keep their order."""
    distinct = sorted(set(names))
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in distinct)
    return sorted(distinct, key=int) if are_numbers else distinct


def _listed(items: list[str]) -> str:
    more = ", ..." if items[_MOST_NAMED:] else ""
    return ", ".join(item[:100] for item in items[:_MOST_NAMED]) + more
