"""A run's records as TensorBoard's scalars."""

import io
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from xlatrain.errors import RunError
from xlatrain.reporting.wording import is_metric
from xlatrain.runs.folder import TENSORBOARD, RunFolder

_UPLOAD_SECONDS = 30.0


class TensorBoardLog:
    """Writes a run's records as TensorBoard's event files.

    TensorBoard's own file writer would import TensorFlow where that is installed.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._name = f"{TENSORBOARD}/events.out.tfevents.{int(time.time())}.xlatrain"
        # For a store, which cannot append.
        self._whole = bytearray()
        self._next_upload = 0.0

    def reset(self, records: list[dict[str, Any]]) -> None:
        """Start from a checkpoint's history, without the steps that a killed run took after it."""
        for name in self._folder.files(TENSORBOARD):
            if name.endswith(".xlatrain"):
                self._folder.remove(name)
        self._whole.clear()
        self._write(_encode([{"file_version": "brain.Event:2"}, *map(_scalars, records)]))

    def append(self, records: list[dict[str, Any]]) -> None:
        self._write(_encode([_scalars(record) for record in records]))

    def upload(self) -> None:
        if self._whole:
            with self._folder.writing(self._name) as draft:
                draft.write_bytes(self._whole)

    def _write(self, data: bytes) -> None:
        if self._folder.is_local:
            path = Path(self._folder.locate(self._name))
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(data)
            return
        self._whole += data
        if time.monotonic() >= self._next_upload:
            with suppress(RunError):  # The next upload carries these events too.
                self.upload()
            self._next_upload = time.monotonic() + _UPLOAD_SECONDS


def _scalars(record: dict[str, Any]) -> dict[str, Any]:
    values = [
        {"tag": name.replace("_", "/", 1) if is_metric(name) else f"run/{name}", "simple_value": v}
        for name, v in record.items()
        if name != "step" and isinstance(v, int | float)
    ]
    return {"step": record["step"], "summary": {"value": values}}


def _encode(events: list[dict[str, Any]]) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for fields in events:
        writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
    return buffer.getvalue()
