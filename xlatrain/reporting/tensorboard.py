"""A run's records as TensorBoard's scalars."""

import io
import time
from typing import Any

from xlatrain.reporting.wording import is_metric
from xlatrain.runs.folder import TENSORBOARD, RunFolder
from xlatrain.runs.metrics_log import GrowingFile

_UPLOAD_SECONDS = 30.0


class TensorBoardLog(GrowingFile):
    """Writes a run's records as TensorBoard's event files.

    TensorBoard's own file writer would import TensorFlow where that is installed.
    """

    def __init__(self, folder: RunFolder) -> None:
        name = f"{TENSORBOARD}/events.out.tfevents.{int(time.time())}.xlatrain"
        super().__init__(folder, name, _UPLOAD_SECONDS)

    def reset(self, records: list[dict[str, Any]]) -> None:
        """Start from a checkpoint's history, without the steps that a killed run took after it."""
        for name in self._folder.files(TENSORBOARD):
            if name.endswith(".xlatrain"):
                self._folder.remove(name)
        self._published, self._pending = b"", bytearray()
        self.write(_encode([{"file_version": "brain.Event:2"}, *map(_scalars, records)]))

    def append(self, records: list[dict[str, Any]]) -> None:
        self.write(_encode([_scalars(record) for record in records]))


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
