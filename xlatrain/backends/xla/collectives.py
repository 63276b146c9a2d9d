"""Work that all cores do together."""

from collections.abc import Callable
from typing import Any, TextIO

import torch
import torch_xla.core.xla_model as xm

from xlatrain.backends.xla.graph import forget_collectives
from xlatrain.trees import Tree, flatten


def optimizer_step(gradients: Tree, update: Callable[[Tree], Tree]) -> Tree:
    """`xm.optimizer_step`: average `gradients` over the cores in one all-reduce, then update."""
    # Pinning is for cores that run different programs, and a pinned bf16 all-reduce corrupts
    # XLA:CPU's memory.
    return xm.optimizer_step(_TracedOptimizer(gradients, update), pin_layout=False)


def all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    total = xm.all_reduce(xm.REDUCE_SUM, tensor, pin_layout=False)
    forget_collectives()  # Chained to the next, it would run even if nothing used it.
    return total


class _TracedOptimizer:
    """What `xm.optimizer_step` needs of an optimizer, around an update that is already a graph.

    The update is traced and checked by itself, because an optimizer that reads a gradient on
    the host would otherwise start an all-reduce that no other core joins.
    """

    def __init__(self, gradients: Tree, update: Callable[[Tree], Tree]) -> None:
        self._skeleton, tensors = flatten(gradients)
        self._update = update
        self._holders = [torch.zeros_like(tensor) for tensor in tensors]
        for holder, tensor in zip(self._holders, tensors, strict=True):
            holder.grad = tensor.clone()

    def __getstate__(self) -> dict[str, Any]:
        return {"param_groups": [{"params": self._holders}]}

    def step(self) -> Tree:
        return self._update(self._skeleton.fill([holder.grad for holder in self._holders]))  # type: ignore[misc]


def rendezvous(tag: str) -> None:
    xm.rendezvous(tag)


def route_rendezvous(all_gather: Callable[[bytes], list[bytes]]) -> None:
    """Make `xm.rendezvous` and `xm.mesh_reduce` meet on the host, in users' code too.

    Their own all-gather hangs on the CPU device, and compiles for each payload's size on a TPU.
    """

    def meet(payload: bytes = b"", ordinals: Any = None, tag: Any = None) -> list[bytes]:
        return all_gather(payload)

    xm.xla_rendezvous = meet


def master_print(text: str, stream: TextIO) -> None:
    xm.master_print(text, fd=stream, flush=True)
