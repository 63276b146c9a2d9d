"""Train PyTorch models on every core of a TPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from xlatrain.errors import InputError, RunError

__all__ = ["InputError", "Result", "RunError", "Trainer", "compile_step"]

if TYPE_CHECKING:
    from xlatrain.compiled.live.compile_step import compile_step
    from xlatrain.trainer import Result, Trainer
else:
    # Imported at first use, so that `xlatrain --help` does not wait for them.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'xlatrain' has no attribute {name!r}")
        home = (
            "xlatrain.compiled.live.compile_step" if name == "compile_step" else "xlatrain.trainer"
        )
        return getattr(import_module(home), name)

    def __dir__() -> list[str]:
        return __all__
