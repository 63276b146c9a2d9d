"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# An error stops a run. A warning may slow one, or stop other code.
Status = Literal["ok", "warning", "error"]


class Verdict(NamedTuple):
    status: Status
    text: str

    def with_warnings(self, lines: list[str]) -> "Verdict":
        status = "warning" if lines and self.status == "ok" else self.status
        return Verdict(status, "\n".join([self.text, *lines]))


@dataclass(frozen=True)
class Check:
    topic: str
    status: Status
    text: str

    def __str__(self) -> str:
        return f"{self.status:<8}{self.topic:<12}{self.text}".replace("\n", "\n" + " " * 20)
