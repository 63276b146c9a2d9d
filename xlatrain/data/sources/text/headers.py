"""Tells a CSV's header from a title above it, and its examples from rows of units or totals."""

import csv
import re
from contextlib import suppress
from statistics import median_low
from typing import Any

# How many lines of a file tell where its header is.
LINES_NEEDED = 60
_MOST_ABOVE = 20
_MOST_SNIFFED = 1000
_LONE_NAMES = ("text", "prompt", "messages", "conversations")
_USUAL_NAMES = {
    *(*_LONE_NAMES, "target", "completion", "instruction", "input", "output", "chosen"),
    *("rejected", "question", "answer", "tokens", "tags", "id", "image", "file", "filename"),
    *("label", "labels", "class"),
}
_UNIT = re.compile(r"-*|[(\[].{1,10}[)\]]")
_TOTAL = re.compile(r"(?i)(grand |sub-?)?(totals?|sum):?")

# The keyword arguments of `csv.reader`.
Dialect = dict[str, Any]


def find_header(lines: list[str], separators: str) -> tuple[int, Dialect]:
    """The header's place among a file's first lines, and its dialect.

    It is the first line that is as wide as most of the rows below it. A title may have as many
    commas by chance, so a line of usual names that comes right after it goes first.
    """
    filled = [
        (place, _sniff(line, separators))
        for place, line in enumerate(lines)
        if line.strip(',; \t\n"') and not re.fullmatch(r"sep=.\s*", line)  # A hint for Excel.
    ][:_MOST_ABOVE]
    named = [(place, dialect) for place, dialect in filled if _is_usual(lines[place], dialect)]
    for number, line in enumerate(filled):
        if line in named or _spans_the_rows(lines[line[0] :], line[1]):
            return next((near for near in filled[number : number + 4] if near in named), line)
    return filled[0] if filled else (len(lines), {})


def row_warning(cells: list[str], is_first: bool, is_last: bool) -> str | None:
    """Why a row may be no example: spreadsheets have units under the header, and totals last."""
    cells = [cell.strip() for cell in cells]
    remedy = "Remove it, or if it is an example, move it among the others."
    if is_first and "" in cells and all(map(_UNIT.fullmatch, cells)):
        return f"this looks like a row of units. {remedy}"
    label, *sums = [cell for cell in cells if cell] or [""]
    has_words = any(map(str.isalpha, "".join(sums)))
    if is_last and cells[1:] and _TOTAL.fullmatch(label) and not has_words:
        return f"this looks like a row of totals. {remedy}"
    return None


def _sniff(line: str, separators: str) -> Dialect:
    """From one line alone: the punctuation in rows of text would mislead the Sniffer."""
    sniffer = csv.Sniffer()
    # The comma loses a tie, since a name may hold one, as "Price, EUR" does.
    sniffer.preferred = sorted("\t;,", key=line.count, reverse=True)
    with suppress(csv.Error):  # It has one column.
        found = sniffer.sniff(line[:_MOST_SNIFFED], separators)
        return {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}
    return {"delimiter": separators[0]}


def _is_usual(line: str, dialect: Dialect) -> bool:
    names = {cell.strip().lower() for cell in next(csv.reader([line], **dialect))}
    return len(names & _USUAL_NAMES) > 1 or line.strip('"\n') in _LONE_NAMES


def _spans_the_rows(lines: list[str], dialect: Dialect) -> bool:
    first, *rows = (row for row in csv.reader(lines, **dialect) if _width(row))
    if not rows or median_low(map(len, rows)) < 2:
        return False
    return _width(first) >= max(2, median_low(map(_width, rows)))


def _width(cells: list[str]) -> int:
    """Up to the last cell that is filled: a spreadsheet pads a title with empty ones."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)
