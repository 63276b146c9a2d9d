"""Compiles functions of a worker's state, with the recipe's `capture` and loop settings."""

from collections.abc import Callable
from typing import Any

from xlatrain.backends.protocols import Program
from xlatrain.compiled.capture.python_state import PythonState
from xlatrain.compiled.function import CompiledFunction, StateFunction
from xlatrain.compiled.state import Packing
from xlatrain.recipe.schema import Recipe
from xlatrain.training.step.executions import ExecutionPolicy
from xlatrain.training.step.forward import Forward
from xlatrain.trees import Tree
from xlatrain.worker.identity import Worker


class StepCompiler:
    """All that it compiles takes the state as `packing` lays it out, and loops by `executions`."""

    def __init__(
        self,
        worker: Worker,
        recipe: Recipe,
        forward: Forward,
        packing: Packing,
        function_type: Callable[..., CompiledFunction],
    ) -> None:
        self.packing, self.executions = packing, ExecutionPolicy(recipe)
        self._worker, self._forward = worker, forward
        self._capture, self._function_type = recipe.capture, function_type

    def function(
        self,
        name: str,
        function: StateFunction,
        python_state: PythonState | None = None,
        **options: Any,
    ) -> CompiledFunction:
        """Wrap a function that runs users' Python. `python_state` is by default the model's."""
        reaches, attention = python_state or self._forward.python_state, self._forward.attention
        options.setdefault("mode", self._capture)
        return self._function_type(
            name, function, reaches, self.packing, self._worker, attention, **options
        )

    def program(
        self, function: Callable[..., Tree], *examples: Tree, donate: bool = False
    ) -> Program:
        """Compile a function that runs no Python of the user's, and so needs no safety check."""
        with self._worker.long_phase("compiling"):
            return self._worker.backend.compile(function, *examples, donate=donate)
