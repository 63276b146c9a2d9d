"""`remat`: a module's activations are dropped, and computed again for its backward pass.

torch.utils.checkpoint does the bookkeeping. Alone it would save nothing, as XLA merges equal
computations, and it cannot rewind the device's random numbers.
"""

import inspect
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from xlatrain.backends.attention.masks import copy_with_note, noted
from xlatrain.backends.products import product_keeper
from xlatrain.backends.protocols import Compiler, is_on_device
from xlatrain.compiled.capture.rewinding import Moment
from xlatrain.compiled.rewrite import current_step
from xlatrain.compiled.transforms.layers import runs_of_layers, wrapping_forward
from xlatrain.errors import InputError
from xlatrain.patterns import matching
from xlatrain.trees import Tensors, Tree, flatten, shapes, tensors_in

# Without the wrapper through which `checkpointing.py` takes over the public function.
TORCH_CHECKPOINT = inspect.unwrap(checkpoint)

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.convolution, _aten.convolution_overrideable)
_BATCHED_PRODUCTS = (_aten.bmm, _aten.baddbmm)


@dataclass
class Run:
    """The first or the second run of a recomputed module's `forward`."""

    # The saved-tensor hooks that `checkpoint` set for it.
    hooks: Any
    # What `in_both_runs` has answered in the first run. The second takes them off the front.
    choices: list[bool]
    is_first: bool


_run: ContextVar[Run | None] = ContextVar("run", default=None)


def current_run() -> Run | None:
    return _run.get()


def in_both_runs(is_possible: bool) -> bool:
    """For a rewrite that changes what autograd saves: a second run chooses as the first did.

    Left to itself it might not, as most modes that an objective enters watch only the first.
    """
    if (run := _run.get()) is None:
        return is_possible
    if run.is_first:
        run.choices.append(is_possible)
        return is_possible
    return bool(run.choices) and run.choices.pop(0) and is_possible


def has_foreign_hooks() -> bool:
    """Whether saved tensors go to hooks other than `remat`'s, such as those of `save_on_cpu`."""
    run = _run.get()
    return _saved_tensor_hooks() not in (None, run and run.hooks)


def _saved_tensor_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def modules_to_recompute(model: nn.Module, patterns: list[str] | bool) -> list[nn.Module]:
    """The outermost modules that match and can be called, which a ModuleList cannot."""
    modules = {name: module for name, module in model.named_modules() if name}
    if isinstance(patterns, bool):
        patterns = _every_layer(model) if patterns else []
    chosen: list[str] = []
    for name in matching(modules, patterns, "remat", "module"):
        is_inside = any(name.startswith(f"{outer}.") for outer in chosen)
        if not is_inside and type(modules[name]).forward is not nn.Module.forward:
            chosen.append(name)
    return [modules[name] for name in chosen]


def _every_layer(model: nn.Module) -> list[str]:
    names = [name for run in runs_of_layers(model, lambda _, m: type(m), 2) for name in run]
    if not names:
        raise InputError(
            "remat: true finds no layers, as no ModuleList or Sequential of the model repeats a "
            "class. Name the modules to recompute."
        )
    return names


@contextmanager
def recomputing(modules: list[nn.Module], keeps_products: bool = False) -> Iterator[None]:
    """Inside `step_context`: run `modules` again in the backward pass, under the same rewrites."""

    def wrap(module: nn.Module, forward: Callable[..., Tree]) -> Callable[..., Tree]:
        return lambda *args, **kwargs: recomputed(module, forward, (args, kwargs), keeps_products)

    with wrapping_forward(modules, wrap):
        yield


def recomputed(
    module: nn.Module,
    forward: Callable[..., Tree],
    arguments: Tree,
    keeps_products: bool = False,
    copies_buffers: bool = True,
) -> Tree:
    """Call `forward`, which runs `module`, on `(args, kwargs)`, and again in the backward pass.

    With `copies_buffers`, BatchNorm's statistics move once. PyTorch's checkpoint moves them twice.
    """
    if not torch.is_grad_enabled():
        return forward(*arguments[0], **arguments[1])
    call = _Call(module, forward, arguments, keeps_products, copies_buffers)
    # Stopping early could cut a runtime's BatchNorm short of moving its statistics.
    with nullcontext() if copies_buffers else set_checkpoint_early_stop(False):
        result = TORCH_CHECKPOINT(call, use_reentrant=False, preserve_rng_state=False)
    skeleton, outputs = flatten(result)
    live = [output for output in outputs if output.requires_grad]
    gated = iter(_Gate.apply(call, *live) if live else ())
    return skeleton.fill([next(gated) if output.requires_grad else output for output in outputs])


class _Call:
    """One call of a module. Its second run gets copies of the first's inputs and weights."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Tree],
        arguments: Tree,
        keeps_products: bool,
        copies_buffers: bool,
    ) -> None:
        step = current_step.get()
        assert step.backend is not None
        self._forward, self._arguments = forward, arguments
        # No mode is active in a backward pass. One that changes results must ask to be entered.
        self._modes = [
            m for m in _get_current_function_mode_stack() if hasattr(m, "for_second_run")
        ]
        self._barrier, kind = partial(_barrier, step.backend), step.backend.device().type
        self._skeleton, inputs = flatten(arguments)
        self._places = [
            (holder, key)
            for part in module.modules()
            for holder in (part._parameters, part._buffers if copies_buffers else {})
            for key, tensor in holder.items()
            if tensor is not None
        ]
        self._first: Tensors = [*(holder[key] for holder, key in self._places), *inputs]  # type: ignore[list-item]
        self._needs_gradient = [tensor.requires_grad for tensor in self._first]
        self._kept = [copy_with_note(tensor) for tensor in self._first]
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._start = Moment(module)
        self._draws: _Draws | None = None
        self._choices: list[bool] = []
        self._products = _Products(self._barrier) if keeps_products else None

    def wait_for(self, gradients: Tensors) -> Tensors:
        """Tie the second run's inputs to `gradients` with a barrier, so that it runs after them."""
        # A barrier would write out an attention mask whose structure is known, and hide that.
        places = [place for place, tensor in enumerate(self._kept) if not noted(tensor)]
        tied = self._barrier([*(self._kept[place] for place in places), *gradients])
        for place, tensor in zip(places, tied, strict=False):
            self._kept[place] = tensor
        if self._products:
            self._products.after = tied[len(places) :][:1]
        return tied[len(places) :]

    def __call__(self) -> Tree:
        if self._draws is None:
            self._draws, (args, kwargs) = _Draws(self._barrier), self._arguments
            with self._draws, self._running(is_first=True):
                return self._forward(*args, **kwargs)
        distinct: dict[int, torch.Tensor] = {}  # Attention asks whether `query is key`.
        copies = [
            distinct.setdefault(id(first), _fresh(tensor, needs))
            for first, tensor, needs in zip(
                self._first, self._kept, self._needs_gradient, strict=True
            )
        ]
        args, kwargs = self._skeleton.fill(copies[len(self._places) :])
        current = [holder[key] for holder, key in self._places]
        try:
            self._put(copies)
            autocast, running = torch.autocast(*self._autocast), self._running(is_first=False)
            with self._start.again(), self._in_modes(), autocast, self._draws.again(), running:
                return self._forward(*args, **kwargs)
        finally:
            self._put(current)

    @contextmanager
    def _in_modes(self) -> Iterator[None]:
        with ExitStack() as stack:
            for mode in self._modes:
                stack.enter_context(mode.for_second_run())
            yield

    @contextmanager
    def _running(self, is_first: bool) -> Iterator[None]:
        choices = self._choices if is_first else list(self._choices)
        token = _run.set(Run(_saved_tensor_hooks(), choices, is_first))
        try:
            with self._products.running(is_first) if self._products else nullcontext():
                yield
        finally:
            _run.reset(token)

    def _put(self, tensors: list[Any]) -> None:
        for (holder, key), tensor in zip(self._places, tensors, strict=False):
            holder[key] = tensor


def _barrier(backend: Compiler, tensors: Tensors) -> Tensors:
    """The back end's barrier, which tensors on the CPU go around."""
    on_device = [tensor for tensor in tensors if is_on_device(tensor, backend)]
    tied = iter(backend.barrier(on_device) if on_device else ())
    return [next(tied) if is_on_device(t, backend) else t.detach().clone() for t in tensors]


def _fresh(tensor: torch.Tensor, needs_gradient: bool) -> torch.Tensor:
    return tensor.detach().requires_grad_().clone() if needs_gradient else copy_with_note(tensor)


class _Gate(torch.autograd.Function):
    """The identity on a module's outputs. Its backward pass calls `_Call.wait_for`."""

    @staticmethod
    def forward(context: Any, call: _Call, *outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.call = call
        context.set_materialize_grads(False)
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # These will be differentiated, which a barrier would stop.
            return None, *gradients
        skeleton, given = flatten(gradients)
        return None, *skeleton.fill(context.call.wait_for(given))


class _Draws(TorchDispatchMode):
    """Keeps what random operations gave, for a second run. A dropout mask takes a byte a value."""

    def __init__(self, barrier: Callable[[Tensors], Tensors]) -> None:
        super().__init__()
        self._barrier = barrier
        self._kept: list[Tensors] = []
        self._to_repeat: Iterator[Tensors] | None = None

    def again(self) -> "_Draws":
        self._to_repeat = iter(self._kept)
        return self

    def __torch_dispatch__(
        self, operation: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return result
        skeleton, drawn = flatten(result)
        if self._to_repeat is None:
            is_mask = operation.overloadpacket in (_aten.bernoulli, _aten.bernoulli_)
            self._kept.append(kept := self._barrier([t.bool() if is_mask else t for t in drawn]))
        else:
            kept = self._barrier(next(self._to_repeat))
        if operation._schema.is_mutable and result is args[0]:
            return result.copy_(kept[0])
        return skeleton.fill([old.to(new.dtype) for old, new in zip(kept, drawn, strict=True)])


class _Products(TorchDispatchMode):
    """Keeps what matrix products and convolutions gave, so that a second run does only the rest."""

    def __init__(self, barrier: Callable[[Tensors], Tensors]) -> None:
        super().__init__()
        self._barrier = barrier
        # By where each was computed, as a second run may skip some: one that filled a cache, say.
        self._kept: dict[Hashable, list[Tensors]] = defaultdict(list)
        self._to_repeat: dict[Hashable, Iterator[Tensors]] | None = None
        # What the second run waits for.
        self.after: Tensors = []

    @contextmanager
    def running(self, is_first: bool) -> Iterator[None]:
        self._to_repeat = None if is_first else {at: iter(k) for at, k in self._kept.items()}
        token = product_keeper.set(self)
        try:
            with self:
                yield
        finally:
            product_keeper.reset(token)

    def once(self, compute: Callable[[], Tensors], kind: Hashable) -> Tensors:
        place = kind, *_callers()
        if self._to_repeat is not None and (kept := next(self._to_repeat.get(place, iter(())), [])):
            # A barrier each, or one that the backward pass has no use for would stay in memory.
            return self._barrier([*kept, *self.after])[: len(kept)]
        token = product_keeper.set(None)  # Nor are the products inside a kernel kept.
        try:
            results = compute()
        finally:
            product_keeper.reset(token)
        if self._to_repeat is None:
            self._kept[place].append([result.detach().clone() for result in results])
        return results

    def __torch_dispatch__(
        self, operation: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if product_keeper.get() is self and _is_worth_keeping(operation.overloadpacket, args):
            kind = operation, *shapes(tensors_in(args))
            return self.once(lambda: [operation(*args, **(kwargs or {}))], kind)[0]
        return operation(*args, **(kwargs or {}))


def _callers() -> Iterator[tuple[Any, int]]:
    """The lines of the model's own code that have led here, inside the recomputed module."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_code is _Call.__call__.__code__:
            return
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "xlatrain"):
            yield frame.f_code, line


def _is_worth_keeping(operation: Any, args: Any) -> bool:
    if operation in _BATCHED_PRODUCTS:  # Attention's output, but not its scores, which are larger.
        (_, rows, inner), columns = args[-2].shape, args[-1].shape[2]
        return bool(min(rows, columns) <= inner)
    return operation in _PRODUCTS
