"""The events that a run's processes send to the caller."""

from dataclasses import dataclass
from typing import Any

from xlatrain.errors import InputError, RunError

# A line of metrics.jsonl.
Record = dict[str, Any]


class Event:
    """A message to the caller. Any but `Output` tells its watchdog that the run is alive."""


@dataclass(frozen=True)
class Connected(Event):
    """A core has started, in this process and thread."""

    core: int
    pid: int
    thread: int


@dataclass(frozen=True)
class Listening(Event):
    """A worker of a driven job waits at this address for the caller's requests."""

    ordinal: int
    address: str
    key: bytes


@dataclass(frozen=True)
class Heartbeat(Event):
    """Work goes on."""


@dataclass(frozen=True)
class Phase(Event):
    """A core begins work that may be silent for minutes, or with no `name` ends it."""

    # Among the cores of its host.
    core: int
    name: str | None


@dataclass(frozen=True)
class Loading(Event):
    """What is being downloaded or read just now."""

    text: str


@dataclass(frozen=True)
class Line(Event):
    """A line of the run's log."""

    text: str


@dataclass(frozen=True)
class Notice(Event):
    """Something that the user should know. Each text is shown once, and kept in the summary."""

    text: str


@dataclass(frozen=True)
class Output(Event):
    """A line that some process of the run printed."""

    text: str


@dataclass(frozen=True)
class TakeFolder(Event):
    """On a pod, the master asks its own caller to lock the run's folder and write to it."""


@dataclass(frozen=True)
class WriteSummary(Event):
    """On a pod, the master asks its own caller to finish the run's files before any host ends."""

    outcome: dict[str, Any]


@dataclass(frozen=True)
class Started(Event):
    """Training begins, with facts for the summary and a resumed run's earlier records."""

    facts: dict[str, Any]
    records: list[Record]


@dataclass(frozen=True)
class Stepped(Event):
    """Training has reached `step`. If asked, the caller answers whether a callback stops it."""

    step: int
    records: list[Record]
    # Its one record replaces the last, to which it adds the validation scores.
    amends: bool = False


@dataclass(frozen=True)
class Evaluated(Event):
    """A validation's record so far, and its pickled state dict. The caller answers with metrics."""

    record: Record
    weights: bytes


@dataclass(frozen=True)
class Answered(Event):
    """The answers to `eval.prompts` at a few evaluations, each as its `step` and `answers`."""

    rounds: list[dict[str, Any]]


@dataclass(frozen=True)
class Sampled(Event):
    """GRPO's completions, as the pickled arguments of a reward. The caller answers `Rewarded`."""

    columns: bytes
    group_size: int
    step: int


@dataclass(frozen=True)
class Rewarded:
    """By name: each reward's values, and what the rewards logged. Or else what one did wrong."""

    rewards: dict[str, list[float | None]]
    metrics: dict[str, list[float]]
    fault: str | None = None


@dataclass(frozen=True)
class Completed(Event):
    """A few of GRPO's latest completions: their `step`, and `rows` to show."""

    shown: dict[str, Any]


@dataclass(frozen=True)
class Measured(Event):
    """The run's times and counts so far, for the summary."""

    totals: dict[str, Any]


@dataclass(frozen=True)
class Predicted(Event):
    """The model's pickled output for the batch of this number."""

    number: int
    output: bytes


@dataclass(frozen=True)
class Generated(Event):
    """A core has answered this many more prompts."""

    count: int


@dataclass(frozen=True)
class Done(Event):
    """All cores have finished the job, with this outcome."""

    outcome: dict[str, Any]


@dataclass(frozen=True)
class Failed(Event):
    """An exception ended the job. `is_input` blames the recipe, the data or the environment."""

    text: str
    is_input: bool = False

    def as_error(self) -> InputError | RunError:
        return (InputError if self.is_input else RunError)(self.text)


@dataclass(frozen=True)
class Died(Event):
    """A worker's process has ended with this exit code, which is negative for a signal."""

    code: int
