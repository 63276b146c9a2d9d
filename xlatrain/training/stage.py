"""A part of a step that runs users' Python: replayed where that is safe, else traced each time."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from xlatrain.backends.xla import runtime
from xlatrain.backends.xla.graph import Graph
from xlatrain.backends.xla.program import Program, compute, seed_lazy_operations
from xlatrain.backends.xla.transfer import READING, upload
from xlatrain.compiled.safety.checks import Unsafe, capture
from xlatrain.compiled.safety.python_state import PythonState
from xlatrain.errors import InputError
from xlatrain.seeding import seeded
from xlatrain.training.layout import Groups, Layout, State
from xlatrain.trees import Signature, Tree, flatten
from xlatrain.worker.identity import Worker

# (groups, *arguments) -> (the groups that it changed, a result). It runs no collective.
Part = Callable[..., tuple[Groups, Tree]]

_FEW_SHAPES = 4


class Stage:
    """`mode` is the recipe's `capture`. A `form` stands for the shapes of the arguments.

    When a stage that `leads` is traced, so are all that share its Python state: a step that
    branches on values may change that state later, though it did not when it was tried out.
    """

    def __init__(
        self,
        name: str,
        part: Part,
        python_state: PythonState,
        layout: Layout,
        worker: Worker,
        mode: bool | str,
        leads: bool = False,
    ) -> None:
        self._name, self._part, self._python_state = name, part, python_state
        self._layout, self._worker, self._mode, self._leads = layout, worker, mode, leads
        self.graphs: dict[Hashable, Graph] = {}
        self._programs: dict[Hashable, Program] = {}
        self._forms: list[Any] = []
        self._gave_up = mode is False

    @property
    def is_retraced(self) -> bool:
        return self._gave_up or self._python_state.may_change

    def graph(self, form: Hashable, state: State, arguments: Callable[[], Tree]) -> Graph | None:
        """None once any form has proved unsafe: a replay would miss what tracing then changes."""
        if form not in self._forms:
            self._forms.append(form)
            if len(self._forms) == _FEW_SHAPES + 1 and isinstance(form, Signature):
                self._warn_of_shapes()
        if not self.is_retraced and form not in self.graphs:
            with self._worker.long_phase("compiling"):
                examples = (self._layout.spread(state), *arguments())
                verdict = capture(self._part, examples, self._python_state)
            if isinstance(verdict, Unsafe):
                self.give_up(verdict)
            elif verdict.has_collective:
                raise InputError(
                    f"{self._name} runs a collective of its own, which would hang when the cores' "
                    "batches differ. Remove it: xlatrain reduces the gradients and the metrics."
                )
            else:
                self.graphs[form] = verdict
        return None if self.is_retraced else self.graphs[form]

    def _warn_of_shapes(self) -> None:
        if not self._worker.leads_host:
            return
        seen: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        for form in self._forms:
            for name, shape, _ in form.tensors:
                seen[name].add(shape)
        name = max(seen, key=lambda name: len(seen[name]))
        shapes = ", ".join(str(list(shape)) for shape in sorted(seen[name]))
        name = name.replace("['examples']", "batch", 1)
        self._worker.notice(
            f"{self._name} is compiled again for each new shape, and {name} has had {shapes}. "
            "Pad it to one length, or to a few."
        )

    def give_up(self, unsafe: Unsafe) -> None:
        where = f"\n  at {unsafe.line}\n" if unsafe.line else " "
        why = f"{self._name} cannot be replayed: {unsafe.cause}.{where}"
        if self._mode is True:
            raise InputError(f"{why}{unsafe.fix} Or set capture: auto, to trace it at every step.")
        self._worker.notice(
            f"{why}It is traced at every step, which is right but costs the host ten times as much "
            f"or more. {unsafe.fix}"
        )
        self._gave_up = True
        self._python_state.may_change |= unsafe.changes_state or self._leads

    def __call__(
        self, form: Hashable, seed: int, state: State, *arguments: Tree, **if_traced: Any
    ) -> tuple[State, Tree]:
        """Run by itself. Tensors among `arguments` are on the device."""
        graph = self.graph(form, state, lambda: arguments)
        if graph is None:
            return self._trace_and_run(seed, state, arguments, if_traced)

        def replay(state: State, seed: torch.Tensor, *arguments: Tree) -> tuple[State, Tree]:
            changed, result = graph(self._layout.unpack(state), *arguments, seed=seed)
            return self._layout.pack(changed), result

        given = (state, upload(torch.tensor(seed)), *arguments)
        if form not in self._programs:
            with self._worker.long_phase("compiling"):
                self._programs[form] = Program(replay, *given)
        return self._programs[form](*given)

    def _trace_and_run(
        self, seed: int, state: State, arguments: Tree, options: dict[str, Any]
    ) -> tuple[State, Tree]:
        _, compiling_before = runtime.compiles()
        with self._worker.patiently("tracing"):
            with READING, seeded(seed):
                seed_lazy_operations(seed)
                changed, result = self._part(self._layout.unpack(state), *arguments, **options)
                outcome = self._layout.pack(changed), result
                # Left lazy, a tensor that the user's code keeps would grow the next step's graph.
                kept = self._python_state.device_tensors()
            compute([*flatten(outcome)[1], *kept])
        self._worker.clock.credit("compiling", runtime.compiles()[1] - compiling_before)
        return outcome
