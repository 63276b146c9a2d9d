"""Telling users' code from libraries', to point at the line that matters."""

import linecache
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType

_OURS = str(Path(__file__).parent) + "/"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"
_FRAMEWORKS = ("torch", "torch_xla", "torch_tpu", "numpy", "cloudpickle")


@cache
def is_framework(filename: str) -> bool:
    """Whether a file belongs to Python, PyTorch or xlatrain."""
    for folder in ("/site-packages/", "/dist-packages/"):
        if folder in filename:
            package = filename.rsplit(folder, 1)[1].split("/")[0]
            return package in _FRAMEWORKS or filename.startswith(_OURS)
    return filename.startswith((_OURS, _STANDARD_LIBRARY, "<frozen", "<eval_with_key>"))


def is_users(frame: FrameType) -> bool:
    """Code that a library generates, as `make_fx` does, has no file but is not the user's."""
    if frame.f_code.co_filename == "<string>":
        return frame.f_globals.get("__name__") == "__main__"
    return not is_framework(frame.f_code.co_filename)


def is_installed(filename: str) -> bool:
    return is_framework(filename) or "-packages/" in filename


def is_users_own(thing: type | ModuleType) -> bool:
    """Whether a class or a module is the user's, and no library's."""
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    if name == "__main__" or name not in sys.modules:  # Sent from a script or a notebook.
        return True
    filename = getattr(sys.modules[name], "__file__", None)
    return filename is not None and not is_installed(filename)


def is_users_code(value: object) -> bool:
    """Whether it is a function, a method or a callable object of the user's, or a partial one."""
    function = getattr(value, "__func__", None) or getattr(value, "func", value)
    if isinstance(function, FunctionType):
        return not is_installed(function.__code__.co_filename)
    return callable(function) and is_users_own(type(function))


def quote(filename: str, line: int) -> str:
    return f"{filename}:{line}\n    {linecache.getline(filename, line).strip()}".rstrip()


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """Quote the first of `frames`, given innermost first, that is outside the frameworks."""
    for frame, line in frames:
        if is_users(frame):
            return quote(frame.f_code.co_filename, line)
    return None


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it names. Unlike its instructions, alike in every Python."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
