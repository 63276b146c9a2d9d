"""Which fields of a record are read, and whether they are a chat. The first record decides."""

from xlatrain.data.sources.text import marks, preferences, tagging
from xlatrain.data.sources.text.messages import history_of, holds_messages
from xlatrain.data.sources.text.special_tokens import SpecialTokens
from xlatrain.data.sources.text.textfiles import Record
from xlatrain.errors import InputError
from xlatrain.hf.models import CAUSAL_LM, CLASSIFIER, MASKED_LM, SEQ2SEQ, TOKEN_CLASSIFIER
from xlatrain.recipe.schema import Data
from xlatrain.recipe.values import shown

_ALPACA = ["instruction", "input", "output"]
_COMPLETIONS = ["prompt", "completion"]
_CHATS = ("messages", "conversations")
# How many fields each task takes, and what they hold.
FIELDS = {
    SEQ2SEQ: ((2, 3), "a text and a target"),
    CAUSAL_LM: ((1, 2, 3), "a text, or a prompt and a target"),
    CLASSIFIER: ((2, 3), "one or two texts and a label"),
    MASKED_LM: ((1,), "one text"),
    TOKEN_CLASSIFIER: ((2,), "words and their tags"),
}


def is_corrupted(section: Data, task: str) -> bool:
    return task == MASKED_LM or section.corruption is not None


def fields_of(section: Data, task: str, first: Record) -> list[str]:
    for key in ("chat", "preferences"):
        if getattr(section, key) and task != CAUSAL_LM:
            raise InputError(f"data.{key} is for causal models. Remove it.")
    fields = section.fields or [*map(first.spelled, _usual_fields(section, task, first))]
    counts, wanted = FIELDS[MASKED_LM if is_corrupted(section, task) else task]
    if len(fields) not in counts:
        raise InputError(f"data.fields: this model needs {wanted}, not {fields}.")
    return fields


def holds_chats(section: Data, fields: list[str], first: Record) -> bool:
    if fields == ["text"] and not section.chat:
        return False
    has_messages = any(holds_messages(first.fields.get(field)) for field in fields)
    if section.chat and fields == ["text"] and not has_messages:
        first.refuse(
            "data.chat needs 'messages', or a prompt and its answer, but this has "
            f"{', '.join(map(shown, list(first.fields)[:10])) or 'no field'}. Name theirs in "
            "data.fields, or for plain text set data.chat to false."
        )
    return section.chat or has_messages or (not section.fields and fields[0].lower() in _CHATS)


def is_formatted(fields: list[str], record: Record, special: SpecialTokens) -> bool:
    """Whether the prompt is text that has been through the chat template already."""
    values = [value for field in fields if (value := record.fields.get(field))]
    is_text = all(isinstance(value, str) and not holds_messages(value) for value in values)
    return bool(values) and is_text and special.is_chat(values[0])


def passed_over(record: Record, fields: list[str], task: str, is_chat: bool) -> str | None:
    """What is wrong, if these usual fields leave out a part of the record that matters."""
    if problem := marks.ignored_mark(record, fields, is_chat):
        return problem
    on_purpose = f"To leave it out, set data.fields to {fields}."
    if len(fields) == 1 and not is_chat and record.fields.get(record.spelled("target")):
        return f"this has a 'target', and the first record has none. Give each one. {on_purpose}"
    if len(fields) > 1 and not is_chat:
        has_system = record.fields.get(record.spelled("system"))
        if name := "history" if history_of(record, fields) else has_system and "system":
            remedy = "Set data.chat: true" if task == CAUSAL_LM else f"Put it in '{fields[0]}'"
            return f"its '{name}' would be left out. {remedy}. {on_purpose}"
    return None


def _usual_fields(section: Data, task: str, first: Record) -> list[str]:
    if task == CLASSIFIER:
        return ["text", "label"]
    if task == TOKEN_CLASSIFIER:
        return tagging.usual_fields(first)
    if is_corrupted(section, task):
        return ["text"]
    if section.preferences:
        return preferences.FIELDS
    # Arrow gives a record a null for each field that only others have.
    names = {name.lower() for name, value in first.fields.items() if value is not None}
    chats = [name for name in _CHATS if name in names]
    if first.fields.get("text") is None or section.chat:
        if names >= {"instruction", "output"} and not (section.chat and chats):
            return _ALPACA
        if chats and task == CAUSAL_LM:
            return chats[:1]
        if names >= set(_COMPLETIONS):
            return _COMPLETIONS
        if names >= {"chosen", "rejected"}:
            first.refuse("this is a preference pair. Train on it with the dpo recipe.")
    return ["text", "target"] if task == SEQ2SEQ or "target" in names else ["text"]
