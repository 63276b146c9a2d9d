"""What a caller that drives a run asks of each worker. Every request gets one reply."""

import pickle
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

# For each parameter's name, its entry in a torch optimizer's `state`.
OptimizerState = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Beginning:
    """Where a driven run starts."""

    step: int = 0
    optimizer: OptimizerState = field(default_factory=dict)
    # The optimizer's `Setting`s that each `Train` gives a value for.
    settings: tuple[Any, ...] = ()
    # How many an epoch has, if that is known.
    examples: int | None = None


@dataclass(frozen=True)
class Collated:
    """One batch, and how many rows it has."""

    examples: Any
    rows: int


@dataclass(frozen=True)
class Train:
    """Launch a step on this worker's batches. The master replies with any new records."""

    batches: list[Collated]
    settings: list[float]
    epoch: int
    seed: int


@dataclass(frozen=True)
class Flush:
    """Wait for the steps so far. The master replies with their records."""


@dataclass(frozen=True)
class Idle:
    """Do nothing, while other workers have a batch."""


@dataclass(frozen=True)
class FindPadding:
    """Reply with the `Padding` for batches like the sample. With no options it is training's."""

    sample: Any
    # As for `Predict`.
    options: tuple[Any, ...] | None


@dataclass(frozen=True)
class Predict:
    """Reply with the objective's `predict(model, batch, *options)`."""

    batch: Collated
    options: tuple[Any, ...]
    padding: Any
    seed: int = 0


@dataclass(frozen=True)
class Generate:
    """Reply with the answers to a batch of `Prompts`, which is padded to so many rows."""

    prompts: Any
    settings: Any
    seeds: list[int]
    rows: int


@dataclass(frozen=True)
class Download:
    """The master replies with the trained weights and the buffers, or the optimizer's state."""

    of_optimizer: bool = False


@dataclass(frozen=True)
class Upload:
    """Replace some weights or buffers."""

    tensors: dict[str, Any]


@dataclass(frozen=True)
class Inspect:
    """Reply with the objective's `changes()`."""


@dataclass(frozen=True)
class Assign:
    """Call the objective's `assign`, unless a program is replayed. Reply whether it was called."""

    pickled: bytes


def send(connection: Connection, value: Any) -> None:
    """`Connection.send` would put each tensor in shared memory."""
    connection.send_bytes(pickle.dumps(value))


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())
