"""A function of the state that runs users' Python: replayed if that is safe, else retraced."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch.utils._pytree import tree_leaves_with_path

from xlatrain.backends.protocols import Graph, Program
from xlatrain.compiled.capture.checks import Unsafe, capture
from xlatrain.compiled.capture.python_state import PythonState
from xlatrain.compiled.state import NamedState, PackedState, Packing, TrainState
from xlatrain.compiled.transforms.attention.choosing import Attention, retracing
from xlatrain.compiled.transforms.stacks import Stacks
from xlatrain.errors import InputError
from xlatrain.seeding import seeded
from xlatrain.trees import Signature, Tree, flatten

T = TypeVar("T")
# (state, *arguments) -> (the groups of the state that it changed, a result).
StateFunction = Callable[..., tuple[NamedState, Any]]

_FEW_SHAPES = 4
_LEAST_ROLLED = 0.25


class Monitor(Protocol):
    """Whoever is told what a function's compiling costs, and what the user should know."""

    leads_host: bool

    def notice(self, text: str) -> None: ...

    def long_phase(self, name: str) -> AbstractContextManager[None]: ...

    def retracing(self) -> AbstractContextManager[None]: ...


class CompiledFunction:
    """Keeps a graph of `function` for each signature of its arguments.

    `mode` is true to refuse an unsafe function, false to retrace any, or "auto". Once this one is
    retraced, so are all that use the Python state `taints`: a step that branches on values may
    change that state later, though it did not in its trial.
    """

    def __init__(
        self,
        name: str,
        function: StateFunction,
        python_state: PythonState,
        packing: Packing,
        monitor: Monitor,
        attention: Attention,
        mode: bool | str,
        taints: PythonState | None = None,
    ) -> None:
        self.name, self._python_state, self._stacks = name, python_state, packing.placement.stacks
        self._function = _on_stacks(function, self._stacks) if self._stacks else function
        self._packing, self._backend = packing, packing.placement.backend
        self._monitor, self._mode, self._taints = monitor, mode, taints
        self._attention = attention
        self.graphs: dict[Hashable, Graph] = {}
        # Only a caller that makes all cores run the same graph may turn this on.
        self.allows_collectives = False
        # What to do about an unsafe function when `mode` is true.
        self.way_out = "Or set capture: auto, to trace it at every step."
        self._programs: dict[Hashable, Program] = {}
        self._signatures: list[Hashable] = []
        self._gave_up = mode is False

    @property
    def is_retraced(self) -> bool:
        return self._gave_up or self._python_state.may_change

    def graph(
        self, signature: Hashable, state: PackedState, arguments: Callable[[], Tree]
    ) -> Graph | None:
        """The graph for `signature`, or None once any signature has proved unsafe."""
        if signature not in self._signatures:
            self._signatures.append(signature)
            if len(self._signatures) == _FEW_SHAPES + 1:
                self._warn_of_shapes()
        if not self.is_retraced and signature not in self.graphs:
            with self._monitor.long_phase("compiling"):
                verdict = self._capture((self._packing.separate(state), *arguments()))
            if verdict.has_collective and not self.allows_collectives:
                raise InputError(
                    f"{self.name} runs a collective of its own, which would hang when the cores' "
                    "batches differ. Remove it: xlatrain reduces the gradients and the metrics, "
                    "and gives the whole batch to a loss that needs it."
                )
            if isinstance(verdict, Unsafe):
                self.give_up(verdict)
            else:
                self.graphs[signature] = verdict
        return None if self.is_retraced else self.graphs[signature]

    def forget(self) -> None:
        """Trace the function anew for each signature."""
        self.graphs.clear()
        self._programs.clear()

    def or_without_kernels(self, build: Callable[[], T]) -> T:
        """Call `build`, which compiles a graph of this; again with no kernel if it is refused."""
        return self._attention.or_without_kernels(build, self.forget)

    def give_up(self, unsafe: Unsafe) -> None:
        """Retrace from now on, or raise if that is not allowed."""
        if self._mode is True:
            raise InputError(unsafe.refusal(self.name, self.way_out))
        self._monitor.notice(unsafe.note(self.name))
        self._gave_up = True
        self._python_state.may_change |= unsafe.changes_state
        if self._taints is not None:
            self._taints.may_change = True

    def __call__(
        self,
        signature: Hashable,
        seed: int,
        state: PackedState,
        *arguments: Tree,
        **if_retraced: Any,
    ) -> tuple[PackedState, Any]:
        """Run it as a program of its own. Tensors among `arguments` are on the device."""
        build = partial(self._program, signature, state, arguments)
        is_settled = self.is_retraced or signature in self._programs
        if (program := build() if is_settled else self.or_without_kernels(build)) is None:
            return self._retrace(seed, state, arguments, if_retraced)
        return program(state, self._backend.upload(torch.tensor(seed)), *arguments)

    def _program(self, signature: Hashable, state: PackedState, arguments: Tree) -> Program | None:
        if (graph := self.graph(signature, state, lambda: arguments)) is None:
            return None

        def replay(state: PackedState, seed: torch.Tensor, *arguments: Tree) -> Tree:
            changes, result = graph(self._packing.unpack(state), *arguments, seed=seed)
            return self._packing.pack(changes), result

        if signature not in self._programs:
            given = (state, self._backend.upload(torch.tensor(0)), *arguments)
            with self._monitor.long_phase("compiling"):
                self._programs[signature] = self._backend.compile(replay, *given)
        return self._programs[signature]

    def _capture(self, examples: Tree) -> Graph | Unsafe:
        with self._backend.tracing_alone(), seeded(0):
            verdict = capture(self._backend, self._function, examples, self._python_state)
        return verdict if isinstance(verdict, Unsafe) else self._rolled(verdict, examples)

    def _rolled(self, graph: Graph, examples: Tree) -> Graph:
        """With its layers as loops, under `scan_layers`."""
        if not self._stacks:
            return graph
        names = (path[-1] for path, t in tree_leaves_with_path(examples) if torch.is_tensor(t))
        is_stack = [bool(self._stacks.names_in(str(getattr(n, "key", "")))) for n in names]
        roll = self._backend.roll
        graph, share = roll(graph, is_stack) if roll else (graph, 0.0)
        if share < _LEAST_ROLLED:
            self._monitor.notice(
                f"{self.name} gains little from scan_layers: {share:.0%} of it is in loops."
            )
        return graph

    def _retrace(
        self, seed: int, state: PackedState, arguments: Tree, options: dict[str, Any]
    ) -> tuple[PackedState, Any]:
        backend = self._backend
        with self._monitor.retracing(), retracing():
            with backend.tracing_alone(), seeded(seed):
                backend.set_seed(seed)
                changes, result = self._function(self._packing.unpack(state), *arguments, **options)
                outcome = self._packing.pack(changes), result
                # Left lazy, a tensor that the user's code keeps would grow the next step's graph.
                kept = self._python_state.device_tensors(backend)
            if backend.lazy:
                backend.lazy.materialize([*flatten(outcome)[1], *kept])
        return outcome

    def _warn_of_shapes(self) -> None:
        seen: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        for signature in self._signatures:
            for name, shape, _ in signature.tensors if isinstance(signature, Signature) else ():
                seen[name].add(shape)
        if seen and self._monitor.leads_host:  # Each core has seen other shapes.
            name = max(seen, key=lambda name: len(seen[name]))
            shapes = ", ".join(str(list(shape)) for shape in sorted(seen[name]))
            name = name.replace("['examples']", "batch", 1)
            self._monitor.notice(
                f"{self.name} is compiled again for each new shape, and {name} has had {shapes}. "
                "Pad it to one length, or to a few.",
            )


def _on_stacks(function: StateFunction, stacks: Stacks) -> StateFunction:
    """Give a function that knows only parameters' own names a state that is stacked."""

    def stacked(state: NamedState, *arguments: Tree, **options: Any) -> tuple[NamedState, Any]:
        changes, result = function(TrainState(*map(stacks.unstack, state)), *arguments, **options)
        return TrainState(*map(stacks.stack, changes)), result

    return stacked
