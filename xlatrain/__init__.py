"""Train PyTorch models on every core of a TPU."""

from xlatrain.errors import InputError, RunError
from xlatrain.trainer import Result, Trainer

__all__ = ["InputError", "Result", "RunError", "Trainer"]
