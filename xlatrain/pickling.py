"""Sending users' objects to another process of the same Python."""

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    """cloudpickle's pickler, except that code keeps its file name."""

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the file names of code from scripts and cells, which tracebacks need.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """`pickle.loads` reads it back."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()
