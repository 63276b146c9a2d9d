"""What is particular to each trainer class. To add one, subclass `Support` and list it here."""

from typing import Any

from xlatrain.bridge.arguments import is_library
from xlatrain.bridge.trainers.base import Support
from xlatrain.bridge.trainers.grpo import GRPO
from xlatrain.bridge.trainers.seq2seq import Seq2Seq
from xlatrain.bridge.trainers.trl import DPO, SFT
from xlatrain.errors import InputError

SUPPORTED: dict[str, Support] = {
    "Trainer": Support(),
    "Seq2SeqTrainer": Seq2Seq(),
    "SFTTrainer": SFT(),
    "DPOTrainer": DPO(),
    "GRPOTrainer": GRPO(),
}


def support_for(trainer: Any) -> Support:
    """That of the library's class which the trainer is, or is a subclass of."""
    name = next(filter(is_library, type(trainer).__mro__)).__name__
    if name not in SUPPORTED:
        raise InputError(
            f"patch_transformers cannot run a {name}. It runs {', '.join(SUPPORTED)}, and "
            "subclasses of them."
        )
    return SUPPORTED[name]
