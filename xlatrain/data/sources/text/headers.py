"""Finds the header of a CSV, below any title, and the separator that it uses."""

import csv
import re
from statistics import median_low

# How many lines of a file tell where its header is.
LINES_NEEDED = 60
_MOST_ABOVE = 20
_LONE_NAMES = ("text", "messages", "conversations")
_USUAL_NAMES = {
    *(*_LONE_NAMES, "target", "prompt", "completion", "instruction", "input", "output", "chosen"),
    *("rejected", "question", "answer", "tokens", "tags", "id", "image", "file", "filename"),
    *("label", "labels", "class"),
}


def find_header(lines: list[str], separators: str) -> tuple[int, str]:
    """The header's place among a file's first lines, and its separator.

    It is the first line that is as wide as most of the rows below it. A title may have as many
    commas by chance, so a line of usual names that comes right after it goes first.
    """
    filled = [
        (place, max(separators, key=line.count))
        for place, line in enumerate(lines)
        if line.strip(',; \t\n"') and not re.fullmatch(r"sep=.\s*", line)  # A hint for Excel.
    ][:_MOST_ABOVE]
    for number, (place, separator) in enumerate(filled):
        if _has_usual_names(lines[place], separator):
            return place, separator
        if _spans_the_rows(lines[place:], separator):
            below = (
                f for f in filled[number + 1 : number + 4] if _has_usual_names(lines[f[0]], f[1])
            )
            return next(below, (place, separator))
    return filled[0] if filled else (len(lines), separators[0])


def _has_usual_names(line: str, separator: str) -> bool:
    names = {cell.strip().lower() for cell in next(csv.reader([line], delimiter=separator))} - {""}
    return len(names & _USUAL_NAMES) > 1 or line.strip('"\n') in _LONE_NAMES


def _spans_the_rows(lines: list[str], separator: str) -> bool:
    first, *rows = (row for row in csv.reader(lines, delimiter=separator) if _width(row))
    if not rows or median_low(map(len, rows)) < 2:
        return False
    return _width(first) >= max(2, median_low(map(_width, rows)))


def _width(cells: list[str]) -> int:
    """Up to the last cell that is filled: a spreadsheet pads a title with empty ones."""
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)
