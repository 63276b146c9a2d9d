"""A user's step as a graph over its live objects: capturing one, and replaying it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from xlatrain.backends.protocols import Backend, Graph, Profiler, Program, Untraceable
from xlatrain.compiled.asserts import Asserts
from xlatrain.compiled.capture.checks import Unsafe, capture, with_advice_for_updates
from xlatrain.compiled.capture.large_values import MOST_BYTES_WATCHED, Large
from xlatrain.compiled.capture.python_state import PLAIN, Slot, changes
from xlatrain.compiled.capture.snapshot import Snapshot
from xlatrain.compiled.context import step_context
from xlatrain.compiled.live import donation
from xlatrain.compiled.live.arguments import Arguments
from xlatrain.compiled.live.objects import Effects, LiveObjects, Places
from xlatrain.compiled.ops.grad_scaler import live_scalers
from xlatrain.compiled.transforms.attention.choosing import Attention
from xlatrain.compiled.transforms.optimizer_settings import LiveSettings
from xlatrain.seeding import keeping_generators
from xlatrain.trees import Tensors, flatten, map_tensors

_RESULTS = (torch.Tensor, torch.dtype, torch.device, *PLAIN)
_NO_BACKWARD = b"A compiled step's results have no graph. Call backward() inside the step."
_READS_ALIAS = Unsafe(
    "it changes a tensor, and reads another that shares its memory",
    "Use the tensor itself, or take its view or its `state_dict()` inside the step.",
)


class Inputs(NamedTuple):
    """All that a replay reads, but for its seed."""

    live: Tensors
    # Which of those have a `grad`, and those gradients.
    with_gradient: Places
    gradients: Tensors
    settings: torch.Tensor | None
    arguments: Tensors


class _Outputs(NamedTuple):
    effects: Effects
    # The new values of arguments that were changed in place, by their place.
    arguments: dict[int, torch.Tensor]
    result: Any
    asserts: Asserts


class LiveGraph:
    """One trace of `function`, valid while `live` and the arguments keep their keys."""

    graph: Graph

    def __init__(
        self,
        function: Callable[..., Any],
        live: LiveObjects,
        settings: LiveSettings,
        backend: Backend,
        attention: Attention,
        donate: bool,
    ) -> None:
        # `live` is held, as the graph's key has the ids of its objects.
        self._function, self._live, self._settings = function, live, settings
        self._backend, self._attention = backend, attention
        self._donates = donate and backend.device().type != "cpu"
        # Only a trace of lazy tensors shows a write in the tensor's aliases.
        self._aliases = [] if backend.lazy else live.aliases()
        # What tracing finds: which live tensors change; which results required a gradient; the
        # plain values that every call sets, as `model.eval()` does; and the parameters whose
        # optimizer took a step.
        self._changed: list[int] = []
        self._unchanged: list[int] = []
        self._differentiable: list[bool] = []
        self._assignments: dict[str, tuple[Slot, Any]] = {}
        self._updated: set[int] = set()
        self._changes_arguments = self._clears_gradients = self._reads_alias = False
        self._returned_object: str | None = None
        self._large: list[Large] = []

    def capture(self, arguments: Arguments, inputs: Inputs) -> "LiveGraph | Unsafe":
        """Trace and check the step. Give this object, or the reason why it may not be replayed."""
        backend, has_gradients = self._backend, torch.is_grad_enabled()
        if are_sharded(inputs.live, backend):
            fix = "`Trainer` replays a sharded model, with parallel: spmd or fsdp."
            return Unsafe("its model is sharded, which a replay would not keep", fix)

        def step(*traced: Any) -> _Outputs:
            return self._trace(arguments, Inputs(*traced))

        with ExitStack() as stack:
            stack.enter_context(backend.tracing_alone())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(has_gradients))
            examples = self._examples(inputs)
            generators = stack.enter_context(ExitStack())
            generators.enter_context(keeping_generators())
            state = self._live.python_state()
            verdict = capture(backend, step, examples, state, is_alone=False)
            if isinstance(verdict, Unsafe):
                return with_advice_for_updates(verdict, self._live.optimizers)
            if backend.device().type != "cpu":  # There the trial has seeded the host's generator.
                generators.pop_all()  # The step drew nothing, and a loader's draws must stand.
            self.graph, self._large = verdict, state.large
            self._changed = list(verdict.result_placeholders().effects.changed)
            self._unchanged = sorted(set(range(len(inputs.live))).difference(self._changed))
            self._clears_gradients = bool(self._updated) and not self._reads_gradients(
                step, examples
            )
        if self._reads_alias:
            return _READS_ALIAS
        return self._escapes() or self._too_large() or self

    def outdated_by(self) -> list[str]:
        """The large values on the host that it holds as constants, and that have changed since."""
        return [large.path for large in self._large if large.changed()]

    def compile(self, inputs: Inputs, seed: torch.Tensor | None) -> Program:
        """Compile the graph, with the tensors that the step changes as the program's state."""
        # Gradients are a quarter of a replay's cost, and no later call needs these.
        unneeded = self._updated if self._clears_gradients else set()

        def replay(changed: Tensors, unchanged: Tensors, *rest: Any) -> _Outputs:
            by_place = dict(zip(self._changed + self._unchanged, changed + unchanged, strict=True))
            live = [by_place[place] for place in sorted(by_place)]
            outputs: _Outputs = self.graph(live, *rest[:-1], seed=rest[-1])
            effects = outputs.effects.without_gradients(unneeded, inputs.with_gradient)
            return outputs._replace(effects=effects)

        return self._backend.compile(replay, *self._operands(inputs), seed, donate=self._donates)

    def replay(
        self, program: Program, live: LiveObjects, inputs: Inputs, seed: Any, given: Tensors
    ) -> tuple[Any, Asserts]:
        """Run `program`. Leave the live objects and the `given` arguments as the step would."""
        changed, *rest, arguments = self._operands(inputs)
        state = changed
        if self._donates:
            state, arguments = donation.prepare(changed, arguments, self._backend)
        outputs: _Outputs = program(state, *rest, arguments, seed)
        live.apply(outputs.effects)
        if self._donates:
            donation.note_replayed(changed)
        for place, value in outputs.arguments.items():
            self._backend.assign([given[place]], [value.to(given[place].device)])
        for slot, value in self._assignments.values():
            slot.set(value)
        return _without_graph(outputs.result, self._differentiable), outputs.asserts

    def _examples(self, inputs: Inputs) -> Inputs:
        """Inputs that share no buffer, as a model's copies do. A trace would mix those up."""
        backend = self._backend
        if not self._donates:
            return backend.upload(backend.download(inputs))
        donation.unshare(inputs.live, backend)
        others = backend.upload(backend.download(inputs._replace(live=[])))
        return others._replace(live=[t.detach().clone() for t in inputs.live])  # Takes no memory.

    def _operands(self, inputs: Inputs) -> tuple[Any, ...]:
        parts = ([inputs.live[i] for i in part] for part in (self._changed, self._unchanged))
        return *parts, *inputs[1:]

    def _trace(self, like: Arguments, inputs: Inputs) -> _Outputs:
        backend, live = self._backend, self._live
        arguments, state = like.holding([t.clone() for t in inputs.arguments]), live.python_state()
        torch.clear_autocast_cache()
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(live.bound(inputs.live, inputs.with_gradient, inputs.gradients))
            with (
                live.noting_updates(self._updated),
                self._settings.bound(live.optimizers, inputs.settings),
            ):
                before = state.look()
                with live_scalers(), step_context(backend, self._attention) as step:
                    result = self._function(*arguments.given[0], **arguments.given[1])
                effects = live.take_effects(inputs.live, inputs.with_gradient, inputs.gradients)
                changed = [(slot, slot.get()) for slot in changes(before, state.look())]
            self._assignments |= {s.path: (s, v) for s, v in changed if isinstance(v, PLAIN)}
            self._changes_arguments |= arguments.were_changed()
            if objects := [leaf for leaf in tree_leaves(result) if not isinstance(leaf, _RESULTS)]:
                # It is left out of the graph, as describing it would read the tensors in it.
                self._returned_object, result = type(objects[0]).__name__, None
            self._differentiable = [tensor.requires_grad for tensor in flatten(result)[1]]
            now = [tensor.detach().clone() for tensor in arguments.tensors]
            kept = backend.is_unchanged(now, inputs.arguments)
            written = {place: now[place] for place, is_kept in enumerate(kept) if not is_kept}
            result = map_tensors(lambda t: t.detach().to(backend.device(), copy=True), result)
            outputs = _Outputs(effects, written, result, step.asserts)
            if outdated := [inputs.live[j] for i, j in self._aliases if i in effects.changed]:
                self._reads_alias |= backend.depends_on(flatten(outputs)[1], outdated)
            return outputs

    def _reads_gradients(self, step: Callable[..., _Outputs], examples: Inputs) -> bool:
        """Trace once more with a gradient on every parameter, to see whether any is read."""
        backend, trained, reads = self._backend, self._live.trained, [True]

        def probe(*traced: Any) -> None:
            reads[0] = backend.depends_on(flatten(step(*traced))[1], Inputs(*traced).gradients)

        like = (examples.live[place] for place in trained)
        zeros = backend.upload([torch.zeros((), dtype=t.dtype).expand(t.shape) for t in like])
        snapshot = Snapshot(self._live.python_state())
        try:
            with backend.without_collectives(), suppress(Untraceable):
                backend.trace(probe, *examples._replace(with_gradient=trained, gradients=zeros))
        finally:
            snapshot.restore()
        return reads[0]

    def _escapes(self) -> Unsafe | None:
        """Refuse a step that hands back Python objects: every replay would give its trace's."""
        if self._changes_arguments:
            fix = "Change a copy, and return whatever the caller needs of it."
            return Unsafe("it changes a list, dict or record that it is given", fix)
        if self._returned_object:
            fix = "Return tensors and numbers, alone or in tuples, lists and dicts."
            return Unsafe(f"it returns a {self._returned_object}", fix)
        return None

    def _too_large(self) -> Unsafe | None:
        for large in self._large:
            if not large.is_watched:
                return Unsafe(
                    f"it uses {large.path}, which is over {MOST_BYTES_WATCHED >> 20} MiB on the "
                    "host, where a change to it would go unseen",
                    "Move it to the device once, outside the step.",
                )
        return None


def are_sharded(tensors: Tensors, backend: Profiler) -> bool:
    return backend.bytes_on_core(tensors) != sum(tensor.nbytes for tensor in tensors)


def _without_graph(result: Any, differentiable: list[bool]) -> Any:
    """Make `backward()` on a result raise. Merely detached, it could be lost in a larger loss."""
    if not any(differentiable):
        return result
    skeleton, tensors = flatten(result)
    refuse = torch._C._functions.DelayedError
    pairs = zip(tensors, differentiable, strict=True)
    return skeleton.fill(
        [refuse(_NO_BACKWARD, 1)(t.requires_grad_()) if d else t for t, d in pairs]
    )
