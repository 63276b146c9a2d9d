"""Finding the line of a user's code on which something happens."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from xlatrain.origins import is_users, quote


def first_line_where(happened: Callable[[], bool], run: Callable[[], object]) -> str | None:
    """Run line by line, and quote the line after which `happened()` first holds."""
    last: tuple[str, int] | None = None
    found = False

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal last, found
        found = found or happened()
        if found:
            return None
        # On a return, the rest of the calling line is still to come.
        running: FrameType | None = frame.f_back if event == "return" else frame
        while running and not is_users(running):
            running = running.f_back
        last = (running.f_code.co_filename, running.f_lineno) if running else None
        return on_line

    def on_call(frame: FrameType, *_: Any) -> Any:
        return None if found or not is_users(frame) else on_line

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        run()
    finally:
        sys.settrace(previous)
    return quote(*last) if found and last else None
