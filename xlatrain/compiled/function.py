"""A function of the state that runs users' Python: replayed if that is safe, else retraced."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves_with_path

from xlatrain.backends.protocols import Graph, Program
from xlatrain.compiled.cache import GraphCache
from xlatrain.compiled.capture.checks import Unsafe, capture
from xlatrain.compiled.capture.python_state import PythonState
from xlatrain.compiled.state import NamedState, PackedState, Packing, TrainState
from xlatrain.compiled.transforms.attention.choosing import Attention, retracing
from xlatrain.compiled.transforms.stacks import Stacks
from xlatrain.errors import InputError
from xlatrain.seeding import seeded
from xlatrain.sharding.shards import LocalShard
from xlatrain.trees import Signature, Tree, flatten

# (state, *arguments) -> (the groups of the state that it changed, a result).
StateFunction = Callable[..., tuple[NamedState, Any]]

_FEW_SHAPES = 4
_LEAST_ROLLED = 0.25
_WAY_OUT = "Or set capture: auto, to trace it at every step."


class Monitor(Protocol):
    """Shows notes to the user, and times compiling and retracing. The trainer's is a `Worker`."""

    leads_host: bool

    def notice(self, text: str) -> None: ...

    def long_phase(self, name: str) -> AbstractContextManager[None]: ...

    def retracing(self) -> AbstractContextManager[None]: ...

    def in_lockstep(self, value: str | None) -> list[str | None]: ...


class CompiledFunction(GraphCache[Graph]):
    """A function of the `TrainState`, with a graph for each signature of its arguments.

    Once it is retraced, so is every function that uses the Python state `taints`: a step that
    branches on values may change that state later, though it did not in its trial.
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
        super().__init__(name, mode, _WAY_OUT, monitor.notice, attention)
        self._python_state, self._stacks = python_state, packing.placement.stacks
        self._function = _on_stacks(function, self._stacks) if self._stacks else function
        self._packing, self._backend = packing, packing.placement.backend
        self._monitor, self._taints = monitor, taints
        # Only a caller that makes all cores run the same graph may turn this on.
        self.allows_collectives = False
        self._signatures: list[Hashable] = []

    @property
    def is_retraced(self) -> bool:
        return self._gave_up or self._python_state.may_change

    def graph(
        self, signature: Hashable, state: PackedState, arguments: Callable[[], Tree]
    ) -> Graph | None:
        """The graph for `signature`, or None once any signature has proved unsafe."""

        def capture_graph() -> Graph | Unsafe:
            with self._monitor.long_phase("compiling"):
                verdict = self._capture((self._packing.separate(state), *arguments()))
            if verdict.has_collective and not self.allows_collectives:
                raise InputError(
                    f"{self.name} runs a collective of its own, which would hang when the cores' "
                    "batches differ. Remove it: xlatrain reduces the gradients and the metrics, "
                    "and gives the whole batch to a loss that needs it."
                )
            return verdict

        self._count_shapes(signature)
        return self.find_graph(signature, capture_graph)

    def give_up(self, unsafe: Unsafe) -> None:
        super().give_up(unsafe)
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
        self._count_shapes(signature)
        program = self.find_program(signature, partial(self._compile, signature, state, arguments))
        if not self.cores_agree(state, program) or program is None:
            return self._retrace(seed, state, arguments, if_retraced)
        return program(state, self._backend.upload(torch.tensor(seed)), *arguments)

    def cores_agree(self, state: PackedState, program: Program | None) -> bool:
        """Whether the cores that gather `state` all have this program, or all have none.

        Each program gathers in its own order. If they differ, all must retrace, which has one.
        """
        if not (self._packing.placement.gathering and any(map(LocalShard.is_one, chain(*state)))):
            return True
        fingerprints = set(self._monitor.in_lockstep(program.fingerprint if program else None))
        if len(fingerprints) > 1:
            self._monitor.notice(
                f"{self.name} differs among the cores, so under fsdp each traces it every time, "
                "and gathers the whole model. Look for code in it that depends on the core."
            )
        return len(fingerprints) == 1

    def _compile(self, signature: Hashable, state: PackedState, arguments: Tree) -> Program | None:
        if (graph := self.graph(signature, state, lambda: arguments)) is None:
            return None

        def replay(state: PackedState, seed: torch.Tensor, *arguments: Tree) -> Tree:
            changes, result = graph(self._packing.unpack(state), *arguments, seed=seed)
            return self._packing.pack(changes), result

        given = (state, self._backend.upload(torch.tensor(0)), *arguments)
        with self._monitor.long_phase("compiling"):
            return self._backend.compile(replay, *given)

    def _capture(self, examples: Tree) -> Graph | Unsafe:
        with self._backend.tracing_alone(), seeded(0):
            verdict = capture(self._backend, self._function, examples, self._python_state)
        return verdict if isinstance(verdict, Unsafe) else self._rolled(verdict, examples)

    def _rolled(self, graph: Graph, examples: Tree) -> Graph:
        """Under `scan_layers`, turn the graph's repeated layers into loops."""
        if not self._stacks:
            return graph
        names = (path[-1] for path, t in tree_leaves_with_path(examples) if torch.is_tensor(t))
        is_stack = [bool(self._stacks.names_in(str(getattr(n, "key", "")))) for n in names]
        roll = self._backend.roll
        graph, share = roll(graph, is_stack) if roll else (graph, 0.0)
        if share < _LEAST_ROLLED and not self._stacks.is_automatic:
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

    def _count_shapes(self, signature: Hashable) -> None:
        if signature not in self._signatures:
            self._signatures.append(signature)
            if len(self._signatures) == _FEW_SHAPES + 1:
                self._warn_of_shapes()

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
    """Wrap `function` to take and give stacked layers, while it sees each parameter by name."""

    def stacked(state: NamedState, *arguments: Tree, **options: Any) -> tuple[NamedState, Any]:
        changes, result = function(TrainState(*map(stacks.unstack, state)), *arguments, **options)
        return TrainState(*map(stacks.stack, changes)), result

    return stacked
