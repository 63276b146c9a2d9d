"""A run's metrics.jsonl, and appending to a file on a disk or in an object store."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from xlatrain.errors import RunError
from xlatrain.runs import strict_json
from xlatrain.runs.folder import METRICS, RunFolder

UPLOAD_SECONDS = 5.0


class GrowingFile:
    """Appends on a disk. A store cannot append, so it gets the whole file every few seconds."""

    def __init__(self, folder: RunFolder, name: str, upload_seconds: float) -> None:
        self._folder, self._name, self._upload_seconds = folder, name, upload_seconds
        self._published: bytes | None = None
        self._pending = bytearray()
        self._next_upload = 0.0

    def replace(self, content: bytes) -> None:
        self._folder.write_bytes(self._name, content)
        self._published, self._pending = content, bytearray()

    def write(self, content: bytes) -> None:
        if self._folder.is_local:
            self._append_in_place(content)
            return
        self._pending += content
        if time.monotonic() >= self._next_upload:
            with suppress(RunError):  # Not worth a run: the next upload carries this too.
                self.flush()
            self._next_upload = time.monotonic() + self._upload_seconds

    def flush(self) -> None:
        if not self._pending:
            return
        if self._published is None:
            exists = self._folder.exists(self._name)
            self._published = self._folder.read_bytes(self._name) if exists else b""
        self.replace(self._published + self._pending)

    def _append_in_place(self, content: bytes) -> None:
        path = Path(self._folder.locate(self._name))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(content)
        except OSError as error:
            raise self._folder.failure("write", self._name, error) from error


class MetricsLog(GrowingFile):
    """Writes each record as a line of JSON."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder, METRICS, UPLOAD_SECONDS)

    def reset(self, records: list[dict[str, Any]]) -> None:
        """Replace the file with a checkpoint's history."""
        self.replace(_lines(records))

    def append(self, records: list[dict[str, Any]]) -> None:
        self.write(_lines(records))


def _lines(records: list[dict[str, Any]]) -> bytes:
    return "".join(strict_json.dumps(record) + "\n" for record in records).encode()
