"""Running the model on a few rows at a time, inside an objective that sees the whole batch.

In `dice(model(x), y)` only `dice` needs every row. `model(x)` is row-wise: each row of its output
depends on that row of `x` alone. So the call can be split into slices, whose outputs are joined.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from xlatrain.compiled.layers import Call, wrapping_forward
from xlatrain.training.reductions import RowwiseCalls
from xlatrain.trees import Tensors, Tree, Unusable, flatten, tensors_in

Modules = dict[str, nn.Module]

_PLAIN = (torch.Tensor, bool, int, float, str, torch.dtype, Unusable, type(None))
_LOST = Unusable("Only tensors come out of a module whose rows are shared among the cores.")


class Slicer(Protocol):
    """Cuts the rows of a tensor into slices, and puts the results back in their places."""

    def divides(self, rows: int) -> bool: ...

    def split(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]: ...

    def join(self, slices: Tensors) -> torch.Tensor: ...

    def share(self, tensor: torch.Tensor) -> torch.Tensor:
        """What every slice gets of a tensor that has no rows."""


class Alternating:
    """A `Slicer` for trials: the even rows and the odd ones, as two cores would have them."""

    def divides(self, rows: int) -> bool:
        return rows > 1

    def split(self, tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        return tensor[::2].contiguous(), tensor[1::2].contiguous()

    def join(self, slices: Tensors) -> torch.Tensor:
        places = torch.arange(sum(map(len, slices)))
        return torch.cat(slices)[torch.cat(tuple(self.split(places))).argsort()]

    def share(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor


def named_modules(roots: Sequence[Any]) -> Modules:
    """The modules of the model, and of a loss that is a module, by names that copies share."""
    return {
        name: module
        for number, root in enumerate(roots)
        if isinstance(root, nn.Module)
        for name, module in root.named_modules(prefix=str(number))
    }


class SlicedCalls:
    """While `active`, runs each of `calls` slice by slice."""

    def __init__(self, modules: Modules, calls: RowwiseCalls, slicer: Slicer) -> None:
        self.modules = {name: modules[name] for name, _ in calls}
        self._calls, self._slicer = calls, slicer
        self._depth = 0

    @property
    def is_in_a_slice(self) -> bool:
        """The backward pass counts, as `remat` runs a slice again there."""
        return self._depth > 0 or torch._C._current_graph_task_id() != -1

    @contextmanager
    def active(self) -> Iterator[None]:
        names = {id(module): name for name, module in self.modules.items()}

        def wrap(module: nn.Module, forward: Call) -> Call:
            return partial(self._dispatch, names[id(module)], forward)

        with wrapping_forward(list(self.modules.values()), wrap):
            yield

    def _dispatch(self, name: str, forward: Call, /, *args: Any, **kwargs: Any) -> Tree:
        if self.is_in_a_slice:
            return forward(*args, **kwargs)
        return self._call(name, forward, (args, kwargs))

    def _call(self, name: str, forward: Call, arguments: Tree) -> Tree:
        skeleton, tensors = flatten(arguments)
        has_rows = self._calls.get((name, skeleton.text), ())
        rows = {len(tensor) for tensor, flag in zip(tensors, has_rows, strict=False) if flag}
        if len(rows) == 1 and self._slicer.divides(*rows):
            return self._in_slices(forward, arguments, has_rows)
        return forward(*arguments[0], **arguments[1])

    def _in_slices(self, forward: Call, arguments: Tree, has_rows: Sequence[bool]) -> Tree:
        (skeleton, tensors), slicer = flatten(arguments), self._slicer
        # By `id`, as attention asks whether `query is key`.
        distinct = {id(t): (t, flag) for t, flag in zip(tensors, has_rows, strict=True)}
        split = {key: slicer.split(t) for key, (t, flag) in distinct.items() if flag}
        shared = {key: slicer.share(t) for key, (t, flag) in distinct.items() if not flag}
        outputs = []
        for slices in zip(*split.values(), strict=True):
            given = shared | dict(zip(split, slices, strict=True))
            outputs.append(self._inside(forward, skeleton.fill([given[id(t)] for t in tensors])))

        def join(*leaves: Any) -> Any:
            if isinstance(leaves[0], torch.Tensor):
                return slicer.join(list(leaves))
            return leaves[0] if isinstance(leaves[0], _PLAIN) else _LOST

        return tree_map(join, *outputs)

    def _inside(self, forward: Call, arguments: Tree) -> Tree:
        self._depth += 1
        try:
            return forward(*arguments[0], **arguments[1])
        finally:
            self._depth -= 1


class LeakFinder(SlicedCalls, TorchFunctionMode):
    """While `active` on the host, finds the calls that leave more than their output behind.

    A KL term in an attribute, or what a hook collects, would be of one core's rows alone.
    """

    def __init__(self, modules: Modules, calls: RowwiseCalls) -> None:
        super().__init__(modules, calls, Alternating())
        self.leaking: set[str] = set()
        self._calling: str | None = None
        # By `id`: a tensor that a slice made, and the name of its module.
        self._made: dict[int, tuple[torch.Tensor, str]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), self:
            yield

    def _call(self, name: str, forward: Call, arguments: Tree) -> Tree:
        self._note_use(arguments)
        outer, self._calling = self._calling, name
        try:
            return super()._call(name, forward, arguments)
        finally:
            self._calling = outer

    def _note_use(self, tree: Tree) -> None:
        self.leaking |= {self._made[id(t)][1] for t in tensors_in(tree) if id(t) in self._made}

    def __torch_function__(self, function: Call, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self._calling is None:
            self._note_use((args, kwargs))
        elif self._depth:
            given = set(map(id, tensors_in((args, kwargs))))
            made = (tensor for tensor in tensors_in(result) if id(tensor) not in given)
            self._made |= {id(tensor): (tensor, self._calling) for tensor in made}
        return result


class RowwiseFinder(SlicedCalls):
    """While `active` on the host, tries each call in slices, from the outermost module inward.

    A model that returns its own loss is not row-wise, but its encoder and its head are.
    """

    def __init__(self, modules: Modules, examples: int) -> None:
        super().__init__(modules, {}, Alternating())
        self._examples = examples
        # One that the objective calls itself, as Barlow Twins does, is meant for the whole batch.
        self.modules = {
            name: module
            for name, module in modules.items()
            if any(True for _ in module.parameters()) and not isinstance(module, _BatchNorm)
        }
        self._verdicts: dict[tuple[str, str], set[tuple[bool, ...] | None]] = {}

    @property
    def found(self) -> RowwiseCalls:
        """The calls that were row-wise each time."""
        agreed = {key: next(iter(seen)) for key, seen in self._verdicts.items() if len(seen) == 1}
        return {key: has_rows for key, has_rows in agreed.items() if has_rows}

    def _call(self, name: str, forward: Call, arguments: Tree) -> Tree:
        skeleton, tensors = flatten(arguments)
        lengths = [len(t) if t.ndim else 0 for t in tensors]
        rows = next((n for n in lengths if n and n % self._examples == 0), None)
        has_rows = tuple(length == rows for length in lengths)
        is_plain = all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(arguments))
        is_rowwise = rows and is_plain and self._agrees(forward, arguments, has_rows, rows)
        self._verdicts.setdefault((name, skeleton.text), set()).add(
            has_rows if is_rowwise else None
        )
        if is_rowwise:
            return self._inside(forward, arguments)
        return forward(*arguments[0], **arguments[1])

    def _agrees(self, forward: Call, arguments: Tree, has_rows: Sequence[bool], rows: int) -> bool:
        try:
            with torch.no_grad():
                sliced = flatten(self._in_slices(forward, arguments, has_rows))[1]
                whole = flatten(self._inside(forward, arguments))[1]
        except Exception:  # As when a module takes time for its first axis, or returns a scalar.
            return False
        return bool(whole) and all(
            a.shape == b.shape and len(a) == rows and _are_close(a, b)
            for a, b in zip(whole, sliced, strict=True)
        )


def _are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not first.is_floating_point():
        return first.equal(second)
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return bool((first - second).norm() <= 1e-3 * first.norm())
