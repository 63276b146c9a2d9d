"""A run's metrics.jsonl."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from xlatrain.errors import RunError
from xlatrain.runs import strict_json
from xlatrain.runs.folder import METRICS, RunFolder

UPLOAD_SECONDS = 5.0


class MetricsLog:
    """Appends on a disk. A store cannot append, so it gets the whole file every few seconds."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._published: str | None = None
        self._pending: list[str] = []
        self._next_upload = 0.0

    def reset(self, records: list[dict[str, Any]]) -> None:
        """Replace the file with a checkpoint's history."""
        self._publish(_lines(records))

    def append(self, records: list[dict[str, Any]]) -> None:
        if self._folder.is_local:
            self._append_in_place(_lines(records))
            return
        self._pending.append(_lines(records))
        if time.monotonic() >= self._next_upload:
            with suppress(RunError):  # Not worth a run: the next upload carries these lines too.
                self._upload()
            self._next_upload = time.monotonic() + UPLOAD_SECONDS

    def close(self) -> None:
        if self._pending:
            self._upload()

    def _append_in_place(self, text: str) -> None:
        path = Path(self._folder.locate(METRICS))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise self._folder.failure("write", METRICS, error) from error

    def _upload(self) -> None:
        if self._published is None:
            exists = self._folder.exists(METRICS)
            self._published = self._folder.read_text(METRICS) if exists else ""
        self._publish(self._published + "".join(self._pending))

    def _publish(self, text: str) -> None:
        self._folder.write_text(METRICS, text)
        self._published, self._pending = text, []


def _lines(records: list[dict[str, Any]]) -> str:
    return "".join(strict_json.dumps(record) + "\n" for record in records)
