"""Running `torch.utils.checkpoint` as `remat` inside a step."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import check_backward_validity, noop_context_fn

from xlatrain.compiled.rewrite import Step
from xlatrain.compiled.transforms.remat import TORCH_CHECKPOINT, recomputed
from xlatrain.trees import Tree

_PARAMETERS = inspect.signature(TORCH_CHECKPOINT).parameters.values()
# The keywords that `checkpoint` keeps for itself.
_OPTIONS = {"preserve_rng_state", *(p.name for p in _PARAMETERS if p.kind is p.KEYWORD_ONLY)}
_CALLS_OF_A_MODULE = ("forward", "__call__", "_wrapped_call_impl")

# Whether this thread's checkpoints recompute. None leaves them to PyTorch.
_recomputes: ContextVar[bool | None] = ContextVar("recomputes", default=None)


def as_remat(step: Step) -> AbstractContextManager[None]:
    """The rewrite. It gives way to `not_recomputing`."""
    return _intercepting(step.backend is not None and _recomputes.get() is not False)


def not_recomputing() -> AbstractContextManager[None]:
    """Make `checkpoint` simply call its function, in a step or outside one."""
    return _intercepting(False)


@contextmanager
def _intercepting(recomputes: bool) -> Iterator[None]:
    # The public function hands each call to this attribute, under whatever name it was imported.
    setattr(TORCH_CHECKPOINT, "__dynamo_disable", _checkpoint)
    token = _recomputes.set(recomputes)
    try:
        yield
    finally:
        _recomputes.reset(token)


@torch._disable_dynamo
def _pytorchs_own(*args: Any, **kwargs: Any) -> Tree:
    return TORCH_CHECKPOINT(*args, **kwargs)


def _checkpoint(function: Any = None, *args: Any, **kwargs: Any) -> Tree:
    if _recomputes.get() is None:
        return _pytorchs_own(function, *args, **kwargs)
    if function is None:  # It is used as a decorator.
        return lambda decorated: partial(_checkpoint, decorated, **kwargs)
    options = {name: kwargs.pop(name) for name in _OPTIONS & kwargs.keys()}
    is_reentrant = options.get("use_reentrant") is not False
    if is_reentrant and not any(torch.is_tensor(a) and a.requires_grad for a in args):
        check_backward_validity(args)  # PyTorch warns that no gradient will flow.
        with torch.no_grad():
            return function(*args, **kwargs)
    if not _recomputes.get():
        return function(*args, **kwargs)
    while type(function) is partial:  # transformers passes a layer and its mask in one.
        args, kwargs = (*function.args, *args), function.keywords | kwargs
        function = function.func
    module = _module_called(function, args)
    if (context_fn := options.get("context_fn", noop_context_fn)) is not noop_context_fn:
        function = _in_contexts(function, *context_fn())
    return recomputed(module, function, (args, kwargs), copies_buffers=False)


def _module_called(function: Any, args: tuple[Any, ...]) -> nn.Module:
    """The module whose call this is, or an empty one."""
    if getattr(function, "__name__", None) in _CALLS_OF_A_MODULE:
        function = getattr(function, "__self__", args[0] if args else None)
    return function if isinstance(function, nn.Module) else nn.Module()


def _in_contexts(function: Callable[..., Tree], first: Any, later: Any) -> Callable[..., Tree]:
    contexts = chain([first], repeat(later))

    def run(*args: Any, **kwargs: Any) -> Tree:
        with next(contexts):
            return function(*args, **kwargs)

    return run
