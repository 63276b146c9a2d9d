"""How steps are grouped into executions: the recipe's `steps_per_execution` and `unroll`."""

import math
from functools import lru_cache

import torch

from xlatrain.backends.protocols import Graph, Uploader
from xlatrain.compiled.transforms.loops import LoopStyle
from xlatrain.recipe.schema import Recipe

# Each unrolled step adds to the time that compiling takes.
_UNROLLED_STEPS = 8
# Long enough to hide the host, and short enough to keep logs and Ctrl-C prompt.
_EXECUTION_SECONDS = 0.25


class ExecutionPolicy:
    """Decides how many steps one execution runs, and in what kind of loop."""

    def __init__(self, recipe: Recipe) -> None:
        self._unroll, wanted = recipe.unroll, recipe.steps_per_execution
        # None leaves the number to the size of the data and to the clock.
        self.fixed_steps: int | None = _UNROLLED_STEPS if recipe.unroll else None
        if isinstance(wanted, int):
            self.fixed_steps = wanted

    @property
    def follows_clock(self) -> bool:
        return self.fixed_steps is None

    @property
    def can_share_chunks(self) -> bool:
        """Whether a chunk may be longer than an execution. An unrolled one takes every row."""
        return not (self.follows_clock or self._unroll)

    def most_steps(self, steps_done: int, seconds: float) -> float:
        """The limit for the next execution, given how long the earlier steps took."""
        if not self.follows_clock:
            return math.inf
        fitting = int(_EXECUTION_SECONDS * steps_done / max(seconds, 1e-9))
        return max(1, min(fitting, 16 * steps_done))

    def unrolls(self, steps: int, rows: int) -> bool:
        return self._unroll and steps == rows

    def style(self, graph: Graph, unrolled: bool = False) -> LoopStyle:
        """The loop to compile `graph` in. `auto` uses none for a graph that a loop slows."""
        if self.fixed_steps == 1 or (self.follows_clock and graph.is_slow_in_a_loop):
            return LoopStyle.SINGLE
        return LoopStyle.UNROLLED if unrolled else LoopStyle.WHILE

    def describe(self, capacity: int) -> str:
        return f"{'up to ' * (self.follows_clock and capacity > 1)}{capacity}"


def loop_bounds(backend: Uploader, start: int, stop: int) -> torch.Tensor:
    """`[start, stop]` on this core's device."""
    return _uploaded_bounds(backend, backend.device(), start, stop)  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _uploaded_bounds(backend: Uploader, _: torch.device, start: int, stop: int) -> torch.Tensor:
    return backend.upload(torch.tensor([start, stop], dtype=torch.int32))
