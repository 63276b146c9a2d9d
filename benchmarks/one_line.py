"""The row for `patch_transformers`: a whole script, with the line and without it."""

from benchmarks.rows import Bar, Row
from benchmarks.turns import Calls, Entry


def one_line_rows(quick: bool) -> dict[str, Row]:
    steps = 4 if quick else 128
    entries: dict[str, Entry] = {
        name: Calls("one_line", "seconds_to_train", {"is_patched": is_patched, "steps": steps})
        for name, is_patched in (("with the line", True), ("without it", False))
    }
    title = f"A transformers script's epoch of ragged text, {steps} steps, compiling included"
    return {"one-line": Row(title, "s", entries, [Bar("without it", ("with the line",), 5)])}
