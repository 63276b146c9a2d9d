"""`compile_step`: a user's own step function, traced once and replayed in their own loop."""

import atexit
import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Generic, Literal, NamedTuple, ParamSpec, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from xlatrain.backends import load_backend, loaded_runtime
from xlatrain.backends.protocols import Backend, Device, Program, is_on_device
from xlatrain.compiled.asserts import Asserts, raise_if_failed
from xlatrain.compiled.cache import GraphCache
from xlatrain.compiled.capture.checks import Unsafe
from xlatrain.compiled.capture.python_state import Wrapper
from xlatrain.compiled.context import step_context
from xlatrain.compiled.live.arguments import Arguments
from xlatrain.compiled.live.graph import Inputs, LiveGraph, are_sharded
from xlatrain.compiled.live.objects import LiveObjects
from xlatrain.compiled.ops.flags import is_tracing
from xlatrain.compiled.ops.grad_scaler import NotYet, live_scalers
from xlatrain.compiled.transforms.attention.choosing import Attention, retracing
from xlatrain.compiled.transforms.optimizer_settings import LiveSettings
from xlatrain.errors import InputError
from xlatrain.seeding import derive
from xlatrain.trees import Tree, flatten

P = ParamSpec("P")
R = TypeVar("R")

# It stops replaying once one value has needed so many graphs within so many calls.
_MOST_VALUES, _WITHIN_CALLS = 4, 16
_MOST_GRAPHS = 64
_WAY_OUT = "Or leave out capture=True."
# Reading a call's device-side asserts waits for the device, so it is done for many calls at once.
_CALLS_BETWEEN_CHECKS = 32

_DIFFERENTIABLE_ARGUMENT = Unsafe(
    "an argument requires a gradient, which a replay would not give it",
    "Detach it, or compute it inside the step.",
)
_UNSETTLED = Unsafe("each trace of it leaves new objects behind", "Return what it computes.")


def compile_step(
    function: Callable[P, R],
    *,
    modules: Iterable[nn.Module] = (),
    optimizers: Iterable[Optimizer] = (),
    capture: bool | Literal["auto"] = "auto",
    backend: Literal["auto", "torch_xla", "torch_tpu", "torch"] = "auto",
    donate: bool = False,
) -> Callable[P, R]:
    """Make `function`, a training or evaluation step, trace once and replay at later calls.

    `modules` and `optimizers` are those that it uses, already on the device. They stay live: each
    call updates them, and reads the optimizers' `param_groups` anew. A step that is unsafe to
    replay is traced at each call, with a note; `capture=True` makes that an error. `backend`
    is by default the runtime that this process has loaded, or else PyTorch's own CPU. With
    `donate`, a replay writes the new state over the old, so that it is held only once.
    """
    if not callable(function):
        raise InputError(f"compile_step takes a function, not {type(function).__name__}.")
    if capture not in (True, False, "auto"):
        raise InputError(f"capture must be True, False or 'auto', not {capture!r}.")
    roots = {
        "modules": _listed("modules", modules, nn.Module),
        "optimizers": _listed("optimizers", optimizers, Optimizer),
    }
    runtime = load_backend(loaded_runtime() if backend == "auto" else backend)
    for module in roots["modules"]:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise InputError(
                "DistributedDataParallel cannot be replayed. Use the module inside it, and call "
                "torch.distributed.all_reduce on each gradient in the step."
            )
        for name, weight in module.named_parameters():
            if not is_on_device(weight, runtime):
                raise InputError(f"{name} is on the CPU. Move the model to the device first.")
    return _LiveStep(function, roots, capture, runtime, donate)


def _listed(name: str, given: Any, kind: type) -> list[Any]:
    is_one = isinstance(given, kind) or not isinstance(given, Iterable)
    items = [given] if is_one else list(given.values() if isinstance(given, dict) else given)
    for item in items:
        if not isinstance(item, kind):
            raise InputError(f"{name} must list {kind.__name__}s, not a {type(item).__name__}.")
    return items


def _check_unread(unread: list[Asserts], backend: Device) -> None:
    found = backend.download(unread)
    unread.clear()
    for asserts in found:
        raise_if_failed(asserts)


@contextmanager
def _outside_inference_mode(arguments: Tree) -> Iterator[Tree]:
    """Swap inference mode for `no_grad`, and clone its tensors: they skip the fixed kernels."""
    if not torch.is_inference_mode_enabled():
        yield arguments
        return
    skeleton, given = flatten(arguments)
    with torch.inference_mode(False), torch.no_grad():
        copies = {id(t): t.clone() for t in given if t.is_inference()}
        yield skeleton.fill([copies.get(id(t), t) for t in given])
    for tensor in given:
        if id(tensor) in copies and copies[id(tensor)]._version:
            tensor.copy_(copies[id(tensor)])


class _Replay(NamedTuple):
    traced: LiveGraph
    program: Program


def _compile(
    find_graph: Callable[[], LiveGraph | None], inputs: Inputs, seed: torch.Tensor | None
) -> _Replay | None:
    traced = find_graph()
    return _Replay(traced, traced.compile(inputs, seed)) if traced else None


class _LiveStep(Wrapper, Generic[P, R]):
    """What `compile_step` returns. It keeps a graph for each state of the Python it reaches."""

    def __init__(
        self,
        function: Callable[P, R],
        roots: dict[str, Any],
        mode: bool | str,
        backend: Backend,
        donate: bool,
    ) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._roots, self._mode, self._backend = function, roots, mode, backend
        self._donate = donate
        self._name = getattr(function, "__name__", type(function).__name__)
        self._live: LiveObjects | None = None
        self._settings = LiveSettings(backend)
        self._objects: list[Any] = []
        # The key of `_live`, which is long. In a frozenset it is hashed only once.
        self._state: frozenset[Hashable] = frozenset()
        # The last calls that needed a new graph, with the values that each saw.
        self._recent: deque[tuple[int, dict[str, Any]]] = deque(maxlen=_MOST_VALUES)
        # How often each large value on the host has been written to.
        self._writes: Counter[str] = Counter()
        self._asserts: list[Asserts] = []
        atexit.register(_check_unread, self._asserts, backend)  # Those of a loop's last calls.
        self._calls = 0
        self._attention = Attention("auto", self._notice)
        self._cache = GraphCache[LiveGraph](
            self._name, mode, _WAY_OUT, self._notice, self._attention, _MOST_GRAPHS
        )

    def __get__(self, owner: Any, _: Any = None) -> Any:
        """As a method's decorator, give each instance a step of its own."""
        if owner is None:
            return self
        method = MethodType(self._function, owner)
        bound = _LiveStep(method, self._roots, self._mode, self._backend, self._donate)
        return vars(owner).setdefault(self._name, bound)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_tracing():  # It is part of a larger step.
            return self._function(*args, **kwargs)
        with self._seeding() as seed:
            result, asserts = self._run(Arguments(args, kwargs), seed)
        self._check_asserts(asserts)
        return result

    @contextmanager
    def _seeding(self) -> Iterator[int | None]:
        """This call's seed. None on the CPU, whose generator a replay moves as the step would."""
        backend = self._backend
        if backend.device().type == "cpu":
            yield None
            return
        with backend.tracing_alone():  # Waits out another core's trial, which must hear no reads.
            seed = backend.get_seed()
        try:
            yield derive(seed, 0)
        finally:
            backend.set_seed(derive(seed, 1))

    def _run(self, arguments: Arguments, seed: int | None) -> tuple[R, Asserts]:
        backend = self._backend
        on_device = None if seed is None else backend.upload(torch.tensor(seed))
        try:
            found = None if self._cache.is_retraced else self._find(arguments, on_device)
        except NotYet:
            found = None
        if found:
            (traced, program), live, inputs = found
            threads = backend.threaded_cores if traced.graph.has_collective else None
            if threads is None or threads.agree_on(program):
                return traced.replay(program, live, inputs, on_device, arguments.tensors)
        return self._retrace(arguments, seed)

    def _find(
        self, arguments: Arguments, seed: torch.Tensor | None
    ) -> tuple[_Replay, LiveObjects, Inputs] | None:
        """The program for this call and its inputs. None if the step proves unsafe to replay."""
        backend, cache, kind = self._backend, self._cache, self._backend.device().type
        if any(tensor.requires_grad for tensor in arguments.tensors):
            cache.give_up(_DIFFERENTIABLE_ARGUMENT)
            return None
        tensors = [t if is_on_device(t, backend) else backend.upload(t) for t in arguments.tensors]
        autocast = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        for captures in range(3):  # A capture may change what is live, which then needs another.
            live = self._look(arguments.objects)
            settings_key, settings = self._settings.read(live.optimizers)
            inputs = Inputs(list(live.tensors), *live.gradients(), settings, tensors)
            if backend.lazy:
                backend.lazy.materialize([*live.tensors, *inputs.gradients, *tensors])
            grad_mode = torch.is_grad_enabled(), autocast
            key = (
                self._state,
                arguments.key,
                inputs.with_gradient,
                settings_key,
                grad_mode,
                self._writes.total(),
            )
            replay = cache.programs.get(key)
            traced = replay.traced if replay else cache.graphs.get(key)
            if not captures and traced and (written := traced.outdated_by()):
                self._writes.update(written)
                return self._find(arguments, seed)
            if not captures and replay:
                return replay, live, inputs
            find_graph = partial(
                cache.find_graph, key, partial(self._capture, live, arguments, inputs)
            )
            if key in cache.graphs:
                seen: dict[str, Any] = {
                    "an argument": arguments.values,
                    "an optimizer's setting": settings_key,
                }
                seen |= {f"the contents of {path}": n for path, n in self._writes.items()}
                if captures and (unsafe := self._changes_too_often(live.summary | seen)):
                    cache.give_up(unsafe)
                replay = cache.find_program(key, partial(_compile, find_graph, inputs, seed))
                return (replay, live, inputs) if replay else None
            if cache.or_without_kernels(find_graph) is None:
                return None
        cache.give_up(_UNSETTLED)
        return None

    def _capture(
        self, live: LiveObjects, arguments: Arguments, inputs: Inputs
    ) -> LiveGraph | Unsafe:
        traced = LiveGraph(
            self._function, live, self._settings, self._backend, self._attention, self._donate
        )
        return traced.capture(arguments, inputs)

    def _look(self, objects: list[Any]) -> LiveObjects:
        same_objects = list(map(id, objects)) == list(map(id, self._objects))
        if self._live is None or not same_objects or not self._live.is_current():
            roots = self._roots | {self._name: self._function, "arguments": objects}
            self._objects, self._live = objects, LiveObjects(roots, self._function, self._backend)
            # An equal one in the cache is taken instead, so that each call compares by identity.
            state = frozenset([self._live.key])
            known = (key[0] for key in self._cache.graphs)
            self._state = next((other for other in known if other == state), state)
        return self._live

    def _changes_too_often(self, seen: dict[str, Any]) -> Unsafe | None:
        self._recent.append((self._calls, seen))
        recent = [values for call, values in self._recent if call > self._calls - _WITHIN_CALLS]
        for path in seen:
            if len({values.get(path) for values in recent}) == _MOST_VALUES:
                return Unsafe(
                    f"it can reach {path}, which keeps changing between calls",
                    "If the step branches on it, pass the outcome instead, as in "
                    "update=(i + 1) % 4 == 0. If it computes with it, pass it as a tensor. If it "
                    "sets the learning rate from it, do that before the call.",
                )
        return None

    def _retrace(self, arguments: Arguments, seed: int | None) -> tuple[R, Asserts]:
        backend, threads = self._backend, self._backend.threaded_cores
        if seed is not None:
            backend.set_seed(seed)
        # Chunks of a sharded model's tokens would cut across its shards, and move them all.
        is_sharded = are_sharded((self._live or self._look(arguments.objects)).tensors, backend)
        without = ["chunked_loss"] if is_sharded else []
        with (
            _outside_inference_mode(arguments.given) as (args, kwargs),
            threads.uncompiled_collectives() if threads else nullcontext(),
            retracing(),
            live_scalers(),
            step_context(backend, self._attention, without=without) as step,
        ):
            result = self._function(*args, **kwargs)
        live = self._look(arguments.objects)
        results = flatten((result, step.asserts, arguments.tensors))[1]
        on_device = [tensor for tensor in results if is_on_device(tensor, backend)]
        if backend.lazy:
            backend.lazy.materialize([*live.tensors, *live.gradients()[1], *on_device])
        return result, step.asserts

    def _check_asserts(self, asserts: Asserts) -> None:
        self._asserts.append(asserts)
        if self._calls % _CALLS_BETWEEN_CHECKS == 0:
            _check_unread(self._asserts, self._backend)
        self._calls += 1

    def _notice(self, text: str) -> None:
        self._backend.master_print(f"Note: {text}", sys.stdout)
