"""`compile_step`: a user's own step function, traced once and replayed in their own loop."""

import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import update_wrapper
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten

from xlatrain.backends import load_backend
from xlatrain.backends.interface import Backend, Graph, Program, is_on_device
from xlatrain.compiled.alarms import Alarms, sound
from xlatrain.compiled.live import LiveObjects, Places
from xlatrain.compiled.operations.corrections import corrected
from xlatrain.compiled.safety.checks import Unsafe, capture
from xlatrain.compiled.safety.python_state import PLAIN
from xlatrain.compiled.safety.snapshot import Snapshot
from xlatrain.compiled.settings import LiveSettings
from xlatrain.errors import InputError
from xlatrain.seeding import derive, keeping_generators
from xlatrain.trees import Skeleton, Tensors, Tree, flatten, map_tensors, shapes

P = ParamSpec("P")
R = TypeVar("R")

# After so many calls in a row that each needed a new graph for one value, it stops trying.
_MOST_CAPTURES_IN_A_ROW = 4
_MOST_GRAPHS = 64
# Reading a call's alarms waits for the device, so it is done for many calls at once.
_CALLS_BETWEEN_ALARMS = 32
_NO_BACKWARD = b"A compiled step's results have no graph. Call backward() inside the step."


def compile_step(
    function: Callable[P, R],
    *,
    modules: Iterable[nn.Module] = (),
    optimizers: Iterable[Optimizer] = (),
    capture: bool | Literal["auto"] = "auto",
    backend: Literal["auto", "torch_xla", "torch_tpu", "torch"] = "auto",
) -> Callable[P, R]:
    """Make `function`, a training or evaluation step, trace once and replay at later calls.

    `modules` and `optimizers` are those that it uses, already on the device. They stay live: each
    call updates them, and reads the optimizers' `param_groups` anew. A step that is unsafe to
    replay is traced at each call, with a note; `capture=True` makes that an error. `backend`
    is by default the runtime that this process has loaded, or else PyTorch's own CPU.
    """
    if not callable(function):
        raise InputError(f"compile_step takes a function, not {type(function).__name__}.")
    if capture not in (True, False, "auto"):
        raise InputError(f"capture must be True, False or 'auto', not {capture!r}.")
    roots = {
        "modules": _listed("modules", modules, nn.Module),
        "optimizers": _listed("optimizers", optimizers, Optimizer),
    }
    runtime = load_backend(_loaded_runtime() if backend == "auto" else backend)
    for module in roots["modules"]:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise InputError(
                "DistributedDataParallel cannot be replayed. Use the module inside it, and call "
                "torch.distributed.all_reduce on each gradient in the step."
            )
        for name, weight in module.named_parameters():
            if not is_on_device(weight, runtime):
                raise InputError(f"{name} is on the CPU. Move the model to the device first.")
    return _CompiledStep(function, roots, capture, runtime)


def _loaded_runtime() -> str:
    if "torch_xla" in sys.modules:
        return "torch_xla"
    return "torch_tpu" if hasattr(torch, "tpu") else "torch"


def _listed(name: str, given: Any, kind: type) -> list[Any]:
    is_one = isinstance(given, kind) or not isinstance(given, Iterable)
    items = [given] if is_one else list(given.values() if isinstance(given, dict) else given)
    for item in items:
        if not isinstance(item, kind):
            raise InputError(f"{name} must list {kind.__name__}s, not a {type(item).__name__}.")
    return items


@dataclass
class _Captured:
    """A graph of the step, with all that it was traced for."""

    graph: Graph
    # Held, as the graph's key has the ids of its objects.
    live: LiveObjects
    # Which of the result's tensors required a gradient.
    differentiable: list[bool]
    # The step clears the gradients before it makes new ones, so no call needs the last one's.
    clears_gradients: bool
    program: Program | None = None

    def replay(self, *inputs: Tree) -> Tree:
        """Call the graph on its inputs and, last, a seed."""
        effects, *rest = self.graph(*inputs[:-1], seed=inputs[-1])
        return effects.without_used_gradients() if self.clears_gradients else effects, *rest


class _CompiledStep(Generic[P, R]):
    def __init__(
        self, function: Callable[P, R], roots: dict[str, Any], mode: bool | str, backend: Backend
    ) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._mode, self._backend = function, mode, backend
        self._name = getattr(function, "__name__", type(function).__name__)
        self._roots = roots | {self._name: function}
        self._live: LiveObjects | None = None
        self._settings = LiveSettings(backend)
        self._objects: list[Any] = []
        self._by_state: dict[Hashable, dict[Hashable, _Captured]] = {}
        self._by_call: dict[Hashable, _Captured] = {}
        self._recent: deque[dict[str, Any]] = deque(maxlen=_MOST_CAPTURES_IN_A_ROW)
        self._is_retraced, self._has_collective = mode is False, False
        self._alarms: list[Alarms] = []
        self._calls = 0

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        backend = self._backend
        with backend.tracing_alone():  # Waits out another core's trial, which must hear no reads.
            seed = backend.get_seed()
        try:
            result, alarms = self._run((args, kwargs), derive(seed, 0))
        finally:
            backend.set_seed(derive(seed, 1))
        self._heed(alarms)
        return result

    def _run(self, arguments: Tree, seed: int) -> tuple[R, Alarms]:
        backend = self._backend
        found = None if self._is_retraced else self._find(arguments)
        if isinstance(found, Unsafe):
            self._give_up(found)
        if not isinstance(found, tuple):
            if self._has_collective:
                backend.agree_on(None)
            return self._retrace(arguments, seed)
        captured, live, inputs = found
        given = *inputs, backend.upload(torch.tensor(seed))
        captured.program = captured.program or backend.compile(captured.replay, *given)
        if captured.graph.has_collective and not backend.agree_on(captured.program):
            return self._retrace(arguments, seed)
        effects, result, alarms = captured.program(*given)
        live.apply(effects)
        return _without_graph(result, captured.differentiable), alarms

    def _find(self, arguments: Tree) -> tuple[_Captured, LiveObjects, Tree] | Unsafe:
        """The graph for this call and its inputs, or the reason why there can be none."""
        backend = self._backend
        skeleton, tensors = flatten(arguments)
        if any(tensor.requires_grad for tensor in tensors):
            return _DIFFERENTIABLE_ARGUMENT
        tensors = [t if is_on_device(t, backend) else backend.upload(t) for t in tensors]
        leaves = [leaf for leaf in tree_flatten(arguments)[0] if not torch.is_tensor(leaf)]
        objects = [leaf for leaf in leaves if not isinstance(leaf, PLAIN)]
        values = [repr(leaf) if isinstance(leaf, PLAIN) else id(leaf) for leaf in leaves]
        kind = backend.device().type
        modes = (
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(kind),
            torch.get_autocast_dtype(kind),
        )
        is_new = False
        while True:  # A capture may change what is live, which then needs one more.
            live = self._look(objects)
            places, gradients = live.gradients()
            settings_key, settings = self._settings.read(live.optimizers)
            inputs = list(live.tensors), places, gradients, settings, tensors
            backend.materialize([*live.tensors, *gradients, *tensors])
            key = str(skeleton.spec), *values, *shapes(tensors), modes, places, settings_key
            if key in self._by_call:
                break
            verdict = self._capture(live, skeleton, inputs)
            if isinstance(verdict, Unsafe):
                return verdict
            self._keep(key, verdict)
            is_new = True
        if not is_new:
            self._recent.clear()
        elif unsafe := self._changes_each_call(live, values, settings_key):
            return unsafe
        return self._by_call[key], live, inputs

    def _look(self, objects: list[Any]) -> LiveObjects:
        same_objects = list(map(id, objects)) == list(map(id, self._objects))
        if self._live is None or not same_objects or not self._live.is_current():
            self._objects = objects
            self._live = LiveObjects(self._roots | {"arguments": objects}, self._backend)
            self._by_call = self._by_state.setdefault(self._live.key, {})
        return self._live

    def _keep(self, key: Hashable, captured: _Captured) -> None:
        if sum(map(len, self._by_state.values())) >= _MOST_GRAPHS:
            self._by_call.clear()
            self._by_state = {captured.live.key: self._by_call}
        self._by_call[key] = captured
        self._has_collective |= captured.graph.has_collective

    def _capture(self, live: LiveObjects, skeleton: Skeleton, inputs: Tree) -> _Captured | Unsafe:
        backend, differentiable = self._backend, list[bool]()

        def pure(
            values: Tensors, places: Places, gradients: Tensors, settings: Tree, tensors: Tensors
        ) -> Tree:
            args, kwargs = skeleton.fill(tensors)
            torch.clear_autocast_cache()
            with ExitStack() as stack:
                stack.callback(torch.clear_autocast_cache)
                stack.enter_context(live.bound(values, places, gradients))
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                with corrected() as corrections, self._settings.bound(live.optimizers, settings):
                    result = self._function(*args, **kwargs)
                effects = live.take_effects(values, places, gradients)
                differentiable[:] = [tensor.requires_grad for tensor in flatten(result)[1]]
                result = map_tensors(lambda t: t.detach().to(backend.device(), copy=True), result)
                return effects, result, corrections.bad_indices

        has_gradients = torch.is_grad_enabled()
        with ExitStack() as stack:
            stack.enter_context(backend.tracing_alone())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(has_gradients))
            # Copies of a model and small constants share buffers, and a trace would mix them up.
            examples = backend.upload(backend.download(inputs))
            generators = stack.enter_context(ExitStack())
            generators.enter_context(keeping_generators())
            verdict = capture(backend, pure, examples, live.python_state(), is_alone=False)
            if isinstance(verdict, Unsafe):
                return verdict
            generators.pop_all()  # The step drew nothing, and a loader's draws must stand.
            clears = self._clears_gradients(pure, live, examples)
        if unsafe := _holds_objects(verdict):
            return replace(unsafe, has_collective=verdict.has_collective)
        return _Captured(verdict, live, differentiable, clears)

    def _clears_gradients(self, pure: Callable[..., Tree], live: LiveObjects, inputs: Tree) -> bool:
        """Trace once more with a gradient on every parameter, to see whether any is read."""
        backend, reads = self._backend, [True]
        if not live.optimizers:
            return False

        def probe(*arguments: Tree) -> None:
            reads[0] = backend.depends_on(flatten(pure(*arguments))[1], arguments[2])

        values, _, _, *rest = inputs
        gradients = [values[place] for place in live.trained]
        gradients = backend.upload(
            [torch.zeros((), dtype=t.dtype).expand(t.shape) for t in gradients]
        )
        snapshot = Snapshot(live.python_state())
        try:
            with backend.without_collectives():
                backend.trace(probe, values, live.trained, gradients, *rest)
        finally:
            snapshot.restore()
        return not reads[0]

    def _changes_each_call(
        self, live: LiveObjects, values: list[Any], settings: Hashable
    ) -> Unsafe | None:
        seen = live.summary | {"an argument": tuple(values), "an optimizer's setting": settings}
        self._recent.append(seen)
        for path in seen:
            if len({earlier.get(path) for earlier in self._recent}) == _MOST_CAPTURES_IN_A_ROW:
                cause = f"it depends on {path}, which changes at every call"
                return Unsafe(cause, "Pass that value as a tensor on the device.")
        return None

    def _give_up(self, unsafe: Unsafe) -> None:
        if self._mode is True:
            raise InputError(unsafe.refusal(self._name, "Or leave out capture=True."))
        self._notice(unsafe.note(self._name))
        self._is_retraced = True
        self._has_collective |= unsafe.has_collective
        self._by_state.clear()
        self._by_call.clear()

    def _retrace(self, arguments: Tree, seed: int) -> tuple[R, Alarms]:
        backend, (args, kwargs) = self._backend, arguments
        backend.set_seed(seed)
        with backend.uncompiled_collectives(), corrected() as corrections:
            result = self._function(*args, **kwargs)
        live = self._look([])
        results = [t for t in flatten((result, corrections.bad_indices))[1] if not t.is_cpu]
        backend.materialize([*live.tensors, *live.gradients()[1], *results])
        return result, corrections.bad_indices

    def _heed(self, alarms: Alarms) -> None:
        self._alarms.append(alarms)
        if self._calls % _CALLS_BETWEEN_ALARMS == 0:
            unread, self._alarms = self._alarms, []
            for found in self._backend.download(unread):
                sound(found, self._notice)
        self._calls += 1

    def _notice(self, text: str) -> None:
        self._backend.master_print(f"Note: {text}", sys.stdout)


_DIFFERENTIABLE_ARGUMENT = Unsafe(
    "an argument requires a gradient, which a replay would not give it",
    "Detach it, or compute it inside the step.",
)


def _holds_objects(graph: Graph) -> Unsafe | None:
    """An object that the step returns would be the one from its trace, at every call."""
    for leaf in tree_flatten(graph.result_placeholders()[1])[0]:
        if not isinstance(leaf, (torch.Tensor, torch.dtype, torch.device, *PLAIN)):
            fix = "Return tensors and numbers, alone or in tuples, lists and dicts."
            return Unsafe(f"it returns a {type(leaf).__name__}", fix)
    return None


def _without_graph(result: Tree, differentiable: list[bool]) -> Tree:
    """Make `backward()` on a result raise. Merely detached, it could be lost in a larger loss."""
    if not any(differentiable):
        return result
    skeleton, tensors = flatten(result)
    refuse = torch._C._functions.DelayedError
    pairs = zip(tensors, differentiable, strict=True)
    return skeleton.fill(
        [refuse(_NO_BACKWARD, 1)(t.requires_grad_()) if d else t for t, d in pairs]
    )
