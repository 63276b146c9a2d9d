"""Train PyTorch models on every core of a TPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from xlatrain.errors import InputError, RunError

__all__ = [
    "InputError",
    "Result",
    "RunError",
    "Trainer",
    "compile_step",
    "generate",
    "patch_transformers",
    "preload",
]

if TYPE_CHECKING:
    from xlatrain.bridge.patching import patch_transformers
    from xlatrain.compiled.live.compile_step import compile_step
    from xlatrain.generation.generate import generate
    from xlatrain.launching.starting import preload
    from xlatrain.trainer import Result, Trainer
else:
    _HOMES = {
        "compile_step": "xlatrain.compiled.live.compile_step",
        "generate": "xlatrain.generation.generate",
        "patch_transformers": "xlatrain.bridge.patching",
        "preload": "xlatrain.launching.starting",
    }

    # Imported at first use, so that `xlatrain --help` does not wait for them.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'xlatrain' has no attribute {name!r}")
        return getattr(import_module(_HOMES.get(name, "xlatrain.trainer")), name)

    def __dir__() -> list[str]:
        return __all__
