"""Collectives between the cores' processes, through torch.distributed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import REDUCE_OP_TO_STR
from torch.overrides import TorchFunctionMode

from xlatrain.backends.fx.graph import call
from xlatrain.backends.protocols import Untraceable
from xlatrain.errors import RunError
from xlatrain.trees import Tensors, shapes

# The launcher knows how a process died, so it gets this long to be the first to report it.
_GRACE_SECONDS = 3.0
_operations = torch.ops._c10d_functional
_trial: ContextVar["_Trial | None"] = ContextVar("trial", default=None)


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def average(*tensors: torch.Tensor) -> Tensors:
    return [total / world_size() for total in all_reduce(list(tensors), "sum")]


def total(*tensors: torch.Tensor) -> Tensors:
    return all_reduce(list(tensors), "sum")


def all_reduce(tensors: Tensors, kind: str, group: dist.ProcessGroup | None = None) -> Tensors:
    """Reduce the tensors one by one, as TorchTPU has no all-reduce of a list. XLA joins them."""
    if (trial := _trial.get()) is not None:  # Its mode does not reach into a backward pass.
        trial.calls.append("all_reduce")
        return [tensor.clone() for tensor in tensors]
    started = [_operations.all_reduce(tensor, kind, _name(group)) for tensor in tensors]
    return list(map(_wait, started))


def all_gather(tensor: torch.Tensor) -> torch.Tensor:
    """The cores' tensors, joined along their first dimension."""
    if _trial.get() is not None:
        return torch.cat([tensor] * world_size())
    return _wait(_operations.all_gather_into_tensor(tensor, world_size(), _name()))


def reduce_scatter(tensor: torch.Tensor) -> torch.Tensor:
    """This core's part, along the first dimension, of the sum of the cores' tensors."""
    if _trial.get() is not None:
        return tensor.chunk(world_size())[0]
    return _wait(_operations.reduce_scatter_tensor(tensor, "sum", world_size(), _name()))


@contextmanager
def waiting() -> Iterator[None]:
    """Around a wait for other cores: explain its failure."""
    try:
        yield
    except RuntimeError as error:
        time.sleep(_GRACE_SECONDS)
        raise RunError(f"A collective failed, as when another core ends: {error}") from None


def _wait(started: torch.Tensor) -> torch.Tensor:
    with waiting():
        return _operations.wait_tensor(started)


def _name(group: dist.ProcessGroup | None = None) -> str:
    return (group or dist.group.WORLD).group_name  # type: ignore[union-attr]


@contextmanager
def skipped() -> Iterator[list[str]]:
    """Skip and list this thread's collectives, for a trial that no other core would join."""
    token = _trial.set(trial := _Trial())
    try:
        with trial:
            yield trial.calls
    finally:
        _trial.reset(token)


class _Trial(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _is_collective(function):
            self.calls.append(function.__name__)
            return None
        if function is _operations.all_reduce:
            self.calls.append("all_reduce")
            return args[0].clone()
        return function(*args, **kwargs or {})


class Traced(TorchFunctionMode):
    """Puts a user's own `torch.distributed.all_reduce` in the graph."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not _is_collective(function):
            return function(*args, **kwargs or {})
        if function.__name__ != "all_reduce" or kwargs["async_op"]:
            raise Untraceable(
                f"it calls torch.distributed.{function.__name__}",
                "Only all_reduce can be replayed, and not with async_op.",
            )
        tensor, group, kind = args[0], kwargs["group"], REDUCE_OP_TO_STR[kwargs["op"]]

        def reduce(tensor: torch.Tensor) -> Tensors:
            return all_reduce([tensor], kind, group)

        name = f"all_reduce_{kind}_{group.group_name if group else ''}"
        tensor.detach().copy_(call(reduce, name, [tensor], shapes([tensor]), True)[0])
        return None


def _is_collective(function: Callable[..., Any]) -> bool:
    return getattr(function, "__module__", None) == dist.all_reduce.__module__
