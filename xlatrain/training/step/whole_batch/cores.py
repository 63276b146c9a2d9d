"""Sharing a batch's rows among the cores inside a trace, with gradients.

Every core computes the same loss on the whole batch, and runs the model on its own rows. Gradients
inside the model are that core's part times the number of cores, so their mean is the whole batch's.
The cores take the rows in turn, as from the sampler, so the whole batch keeps its order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from xlatrain.backends.protocols import Backend
from xlatrain.trees import Tensors, map_tensors

Transfer = Callable[[torch.Tensor], torch.Tensor]


class Rounds:
    """A `Slicer` for one core by itself, which takes the rows in so many rounds."""

    def __init__(self, rounds: int) -> None:
        self.rounds = rounds

    def divides(self, rows: int) -> bool:
        return True

    def split(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        return tensor.chunk(self.rounds)

    def join(self, slices: Tensors) -> torch.Tensor:
        return torch.cat(slices)

    def share(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """The whole batch's rows, given this core's."""
        return tensor

    @contextmanager
    def synchronized(
        self, weights: Iterable[torch.Tensor], is_apart: Callable[[], bool]
    ) -> Iterator[None]:
        """Keep the cores' gradients and random draws alike, except while `is_apart()`."""
        yield


class Cores(Rounds):
    """A `Slicer` for core `index` of `count`, which then takes its rows in so many rounds."""

    def __init__(self, rounds: int, backend: Backend, index: int, count: int) -> None:
        super().__init__(rounds)
        self._backend, self._count = backend, count
        # Tensors, since all cores must run one program.
        self._index, self._is_mine, self._is_first = backend.upload(
            (torch.tensor([index]), torch.arange(count) == index, torch.tensor(index == 0))
        )
        # By the `id` of what `gather` gave: that, its version then, and this core's rows of it.
        self._gathered: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def divides(self, rows: int) -> bool:
        return rows % self._count == 0

    def split(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        _, version, mine = self._gathered.get(id(tensor), (None, None, tensor))
        # Inputs that only the model reads are then never gathered: the compiler drops that.
        if version != tensor._version or tensor.requires_grad:
            mine = _linear(tensor, self._own_rows, lambda g: self._all_rows(g) / self._count)
        return super().split(mine)

    def join(self, slices: Tensors) -> torch.Tensor:
        mine = super().join(slices)
        return _linear(mine, self._all_rows, lambda g: self._own_rows(g) * self._count)

    def share(self, tensor: torch.Tensor) -> torch.Tensor:
        return _linear(tensor, torch.clone, self._mean) if tensor.requires_grad else tensor

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        whole = self._all_rows(tensor)
        self._gathered[id(whole)] = whole, whole._version, tensor
        return whole

    @contextmanager
    def synchronized(
        self, weights: Iterable[torch.Tensor], is_apart: Callable[[], bool]
    ) -> Iterator[None]:
        def averaged(gradient: torch.Tensor) -> torch.Tensor:
            return _linear(gradient, self._mean, torch.clone)

        with ExitStack() as stack, _SharedDraws(self._from_first_core, is_apart):
            stack.callback(self._gathered.clear)
            # The user's code may read them, as a penalty on their norm or its own clipping does.
            for weight in (weight for weight in weights if weight.requires_grad):
                stack.enter_context(weight.register_hook(averaged))
            yield

    def _own_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.unflatten(0, (-1, self._count)).index_select(1, self._index)[:, 0].clone()

    def _all_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """An all-gather, as the sum of each core's rows among zeros. So does `xm.all_gather`."""
        is_mine = self._is_mine.view(1, -1, *[1] * (tensor.ndim - 1))
        padded = torch.where(is_mine, tensor[:, None], torch.zeros_like(tensor[:, None]))
        return self._sum(padded).flatten(0, 1).clone()

    def _from_first_core(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._sum(torch.where(self._is_first, tensor, torch.zeros_like(tensor)))

    def _mean(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._sum(tensor) / self._count

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        # No runtime adds every type up, and fp32 holds each of the small ones exactly.
        upcast = tensor.float() if tensor.element_size() < 4 else tensor
        return self._backend.all_reduce(upcast.contiguous()).to(tensor.dtype)


def _linear(tensor: torch.Tensor, forward: Transfer, backward: Transfer) -> torch.Tensor:
    return _Linear.apply(tensor, forward, backward) if tensor.requires_grad else forward(tensor)


class _Linear(torch.autograd.Function):
    """Applies `forward`, and `backward` to the gradient. Each is the other's derivative."""

    @staticmethod
    def forward(
        context: Any, tensor: torch.Tensor, forward: Transfer, backward: Transfer
    ) -> torch.Tensor:
        context.reverse = backward, forward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        return _linear(gradients[0], *context.reverse), None, None


def is_draw(operation: Any) -> bool:
    """Whether an ATen operation gives random numbers. Attention is so tagged for its dropout."""
    is_layer = any(word in operation.name() for word in ("attention", "rnn", "rrelu"))
    return torch.Tag.nondeterministic_seeded in operation.tags and not is_layer


class _SharedDraws(TorchDispatchMode):
    """Gives all cores the first one's random numbers, or each would compute another loss."""

    def __init__(self, share: Transfer, is_apart: Callable[[], bool]) -> None:
        super().__init__()
        self._share, self._is_apart = share, is_apart

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if self._is_apart() or not is_draw(operation):
            return result
        if operation._schema.is_mutable:
            return result.copy_(self._share(result))
        return map_tensors(self._share, result)
