"""The runtimes that can run a step, behind one interface."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xlatrain.backends.interface import Backend


def load_backend() -> "Backend":
    """Import the runtime. This opens no device."""
    from xlatrain.backends.xla import backend

    return backend
