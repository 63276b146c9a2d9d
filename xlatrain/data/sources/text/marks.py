"""The marks by which the common formats say that a turn or a record is not to be learned."""

from typing import Any

from xlatrain.data.sources.text.textfiles import Record
from xlatrain.recipe.values import shown

# The value of each key of a message that says "do not learn this", and who writes it.
_OF_TURNS = {
    "weight": False,  # OpenAI, Mistral, ShareGPT
    "train": False,  # axolotl
    "training": False,
    "trainable": False,
    "loss": False,  # ms-swift, XTuner
    "loss_weight": False,  # LLaMA-Factory
    "loss_mask": False,
    "step_loss_mask": False,  # slime
    "masked": True,  # torchtune
}
# axolotl's marks for ranges of a message's characters.
_DETAILS = ("train_detail", "training_detail")
# TRL's marks for the tokens of a record that it has tokenised.
_TOKEN_MASKS = ("completion_mask", "assistant_masks")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# In KTO's data, these answers have a `label` that says whether they are good.
_RATED = ("completion", "messages", "conversations", "output")


def is_learned(message: dict[str, Any]) -> bool:
    return not any(_flag(message.get(key)) is no for key, no in _OF_TURNS.items())


def unusable_mark(message: dict[str, Any]) -> str | None:
    """What is wrong, if the message asks for more than to be learned whole or not at all."""
    for key in _OF_TURNS:
        if message.get(key) is not None and _flag(message[key]) is None:
            return f"has the {key} {shown(message[key])}. Use 0 or 1."
    for key in _DETAILS:
        parts = message.get(key)
        if isinstance(parts, list) and not all(is_learned(p) for p in parts if isinstance(p, dict)):
            return (
                "is marked to be learned in part, but a turn is learned whole or not at all. "
                'Remove the marks of its parts, or give it "weight": 0.'
            )
    return None


def is_left_out(record: Record, fields: list[str]) -> bool:
    """Whether a record with an answer is marked as a bad example, as in KTO's data."""
    marks = _marks_of(record, fields)
    is_bad = fields[-1].lower() in _RATED and str(marks.get("label")).strip().lower() == "false"
    return is_bad or any(_flag(marks.get(key)) is False for key in ("kto_tag", "weight"))


def ignored_mark(record: Record, fields: list[str], is_chat: bool) -> str | None:
    """What is wrong, if reading these usual fields would pass over a mark in another."""
    marks = _marks_of(record, fields)
    if fields[-1].lower() in _RATED and _flag(marks.get("label")) is False:
        return (
            "its label of 0 may be a class, or mark a bad answer as in KTO's data. Write false to "
            f"leave it out, or set data.fields to {fields} to train on it."
        )
    if is_chat:
        return None
    for key in _TOKEN_MASKS:
        if isinstance(mask := marks.get(key), list) and not all(mask):
            return (
                f"its {key} marks tokens, but the text is tokenised anew. Give 'messages', or a "
                "'prompt' and a 'completion', or give the tokenised data set itself as data."
            )
    for key in ("messages", "conversations"):
        turns = marks[key] if isinstance(marks.get(key), list) else []
        if not all(is_learned(turn) for turn in turns if isinstance(turn, dict)):
            return f"its '{key}' mark turns as not to be learned. Set data.chat: true to read them."
    return None


def _marks_of(record: Record, fields: list[str]) -> dict[str, Any]:
    return {name.lower(): value for name, value in record.fields.items() if name not in fields}


def _flag(value: Any) -> bool | None:
    """A table's cell holds it as text."""
    return None if value is None else _FLAGS.get(str(value).strip().lower())
