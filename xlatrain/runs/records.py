"""A run's older records, in blocks that all its checkpoints share.

A manifest holds only the newest records and the blocks' names, so a save costs the same however
long the run has been. A block is named by its contents, and is never changed.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from xlatrain.runs.folder import RunFolder

RECORDS = "records"
BLOCK = 256

Record = dict[str, Any]


class RecordBlocks:
    """Writes the blocks of one growing list of records."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._names: list[str] = []

    def write(self, records: list[Record]) -> tuple[list[str], list[Record]]:
        """Gives the names of the full blocks, and the records after them.

        The last record is never in a block, as an evaluation may yet add to it.
        """
        count = max(len(records) - 1, 0) // BLOCK
        # An earlier process has written most of those that this one has not met.
        found = set(self._folder.children(RECORDS)) if count > len(self._names) + 1 else set()
        for number in range(len(self._names), count):
            text = json.dumps(records[number * BLOCK : (number + 1) * BLOCK])
            if (name := _name(number, text.encode())) not in found:
                self._folder.write_text(f"{RECORDS}/{name}", text)
            self._names.append(name)
        return self._names[:count], records[count * BLOCK :]


def read_blocks(folder: RunFolder, names: list[str], warn: Callable[[str], None]) -> list[Record]:
    """The records in these blocks. A missing or damaged block is skipped, with a warning."""
    records, lost = [], []
    for name in names:
        try:
            content = folder.read_bytes(f"{RECORDS}/{name}")
        except FileNotFoundError:
            content = b""
        if name == _name(int(name.split("-")[1]), content):
            records += json.loads(content)
        else:
            lost.append(name)
    if lost:
        warn(
            f"{folder.locate(RECORDS)}/{lost[0]} is missing or damaged. The run goes on without "
            f"{len(lost) * BLOCK:,} of its earlier records."
        )
    return records


def _name(number: int, content: bytes) -> str:
    return f"block-{number:06}-{hashlib.sha256(content).hexdigest()[:16]}.json"
