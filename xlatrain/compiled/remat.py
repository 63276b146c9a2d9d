"""`remat`: a module's activations are dropped, and computed again for its backward pass.

torch.utils.checkpoint does the bookkeeping. Alone it would save nothing, as XLA merges equal
computations, and it cannot rewind the device's random numbers.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from xlatrain.backends.interface import Backend
from xlatrain.patterns import matching
from xlatrain.trees import Tensors, Tree, flatten

Context = Callable[[], AbstractContextManager[Any]]


def modules_to_recompute(model: nn.Module, patterns: list[str]) -> list[nn.Module]:
    """The outermost modules that match and can be called, which a ModuleList cannot."""
    modules = {name: module for name, module in model.named_modules() if name}
    chosen: list[str] = []
    for name in matching(modules, patterns, "remat", "module"):
        is_inside = any(name.startswith(f"{outer}.") for outer in chosen)
        if not is_inside and type(modules[name]).forward is not nn.Module.forward:
            chosen.append(name)
    return [modules[name] for name in chosen]


@contextmanager
def recomputing(modules: list[nn.Module], backend: Backend, context: Context) -> Iterator[None]:
    """Recompute `modules`. `context` is what the forward pass runs in, and is entered again."""
    own = [vars(module).get("forward") for module in modules]
    for module in modules:
        module.forward = partial(_forward, module, module.forward, backend, context)
    try:
        yield
    finally:
        for module, forward in zip(modules, own, strict=True):
            del module.forward
            if forward:
                module.forward = forward


def _forward(
    module: nn.Module,
    forward: Callable[..., Tree],
    backend: Backend,
    context: Context,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tree:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    call = _Call(module, forward, backend, context, (args, kwargs))
    skeleton, outputs = flatten(checkpoint(call, use_reentrant=False, preserve_rng_state=False))
    live = [output for output in outputs if output.requires_grad]
    gated = iter(_Gate.apply(call, *live) if live else ())
    return skeleton.fill([next(gated) if output.requires_grad else output for output in outputs])


class _Call:
    """Runs the module, and the second time on copies of all that the first run started from."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Tree],
        backend: Backend,
        context: Context,
        arguments: Tree,
    ) -> None:
        self._forward, self._context, self._arguments = forward, context, arguments
        self._barrier, kind = backend.barrier, backend.device().type
        self._skeleton, inputs = flatten(arguments)
        self._places = [
            (holder, key)
            for part in module.modules()
            for holder in (part._parameters, part._buffers)
            for key, tensor in holder.items()
            if tensor is not None
        ]
        self._first: Tensors = [*(holder[key] for holder, key in self._places), *inputs]  # type: ignore[list-item]
        self._needs_gradient = [tensor.requires_grad for tensor in self._first]
        self._kept = [tensor.detach().clone() for tensor in self._first]
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._draws: _Draws | None = None

    def wait_for(self, gradients: Tensors) -> Tensors:
        """Put off the second run until the backward pass has got here."""
        tied = self._barrier([*self._kept, *gradients])
        self._kept = tied[: len(self._kept)]
        return tied[len(self._kept) :]

    def __call__(self) -> Tree:
        if self._draws is None:
            self._draws, (args, kwargs) = _Draws(self._barrier), self._arguments
            with self._draws:
                return self._forward(*args, **kwargs)
        distinct: dict[int, torch.Tensor] = {}  # Attention asks whether `query is key`.
        copies = [
            distinct.setdefault(id(first), tensor.detach().requires_grad_(needs).clone())
            for first, tensor, needs in zip(
                self._first, self._kept, self._needs_gradient, strict=True
            )
        ]
        args, kwargs = self._skeleton.fill(copies[len(self._places) :])
        current = [holder[key] for holder, key in self._places]
        try:
            self._put(copies)  # So BatchNorm's statistics are not moved twice.
            with self._context(), torch.autocast(*self._autocast), self._draws.again():
                return self._forward(*args, **kwargs)
        finally:
            self._put(current)

    def _put(self, tensors: list[Any]) -> None:
        for (holder, key), tensor in zip(self._places, tensors, strict=False):
            holder[key] = tensor


class _Gate(torch.autograd.Function):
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
            is_mask = operation.overloadpacket in (
                torch.ops.aten.bernoulli,
                torch.ops.aten.bernoulli_,
            )
            self._kept.append(kept := self._barrier([t.bool() if is_mask else t for t in drawn]))
        else:
            kept = self._barrier(next(self._to_repeat))
        if operation._schema.is_mutable and result is args[0]:
            return result.copy_(kept[0])
        return skeleton.fill([old.to(new.dtype) for old, new in zip(kept, drawn, strict=True)])
