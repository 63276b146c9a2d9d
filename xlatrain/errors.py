"""The errors that xlatrain raises. Each message names the cause, and the fix where one is known."""

from collections.abc import Callable, Sequence

# The exit status of a worker process that could not open its device.
RUNTIME_DID_NOT_START = 69


class InputError(ValueError):
    """A bad recipe, data set or environment. Shown without a traceback; exit status 2."""


class RunError(RuntimeError):
    """A run that started and failed; exit status 1."""


class StrictWarning(str):
    """A notice that going on would be a guess at what the user meant, with the way out."""


def strict_notice(notice: Callable[[str], None], is_new: bool) -> Callable[[str], None]:
    """Wrap `notice`, so that a `StrictWarning` raises InputError if the run `is_new`.

    A stored run must still open and resume, so it is only told.
    """

    def report(text: str) -> None:
        if is_new and isinstance(text, StrictWarning):
            raise InputError(str(text))
        notice(str(text))

    return report


def first_line(error: BaseException) -> str:
    """The start of another library's error, to quote in a message."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def first_few(items: Sequence[str], most: int, separator: str = ", ") -> str:
    """Join at most `most` items for a message, and count the rest: "a, b and 3 more"."""
    more = f"{separator.removeprefix(',')}and {len(items) - most} more" if items[most:] else ""
    return separator.join(items[:most]) + more
