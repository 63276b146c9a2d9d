"""Finds labels that would become classes by mistake."""

import re
import unicodedata
from collections.abc import Sequence

from xlatrain.data.io.files import Report
from xlatrain.errors import StrictWarning
from xlatrain.recipe.values import shown

# A missing value, a spreadsheet's error, or a whole number in another spelling.
_NO_CLASS = re.compile(r"(?i)#?n/?a|nan|null|#[a-z/0]+[!?]|[0-9]+[.,]0+")


def check_classes(classes: Sequence[str], notice: Report) -> None:
    """Warn of a class that is another's misspelling, or a stray cell among numbers."""
    seen: dict[str, str] = {}
    for name in classes:
        bare = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;")
        # Letters and other short codes may differ in case alone.
        if len(bare) > 2 and (other := seen.setdefault(bare, name)) != name:
            both = f"The labels {shown(other)} and {shown(name)} would be two classes."
            notice(StrictWarning(f"{both} Spell them alike, or give them names that differ more."))
            return
    words = [name for name in classes if not re.fullmatch("-?[0-9]+", name)]
    if not 0 < len(words) < len(classes):
        return
    if stray := next(filter(_NO_CLASS.fullmatch, words), None):
        problem = f"Among numbered labels, {shown(stray)} would be a class of its own."
        notice(StrictWarning(f"{problem} Write a class's number there, or remove those examples."))
    else:
        notice(f"Labels mix numbers with names, such as {shown(words[0])}. Each is a class.")
