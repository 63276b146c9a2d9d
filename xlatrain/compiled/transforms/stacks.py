"""`scan_layers`: identical layers' parameters are stacked into one tensor, for a loop to index."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from xlatrain.compiled.transforms.layers import runs_of_layers
from xlatrain.sharding.shards import MOST_DIMENSIONS, Shards
from xlatrain.trees import Named

_FEWEST_LAYERS = 3
# With fewer, finding the loops takes about as long as the compiler then saves.
_FEWEST_LAYERS_THAT_PAY = 8


class Stacks:
    """Converts a dict of tensors by parameter name to a dict of stacks, and back.

    A stack is named like "blocks.0..blocks.7.norm.weight". As with a parameter, its gradient has
    the same name, and its optimizer state adds "/key".
    """

    def __init__(self, rows: dict[str, list[str]], is_automatic: bool = False) -> None:
        # The parameters in each stack.
        self.rows, self.is_automatic = rows, is_automatic
        self._stack_of = {name: stack for stack, names in rows.items() for name in names}

    @classmethod
    def of(
        cls, model: nn.Module, shardings: Mapping[str, Hashable], is_automatic: bool
    ) -> "Stacks":
        """Stack the layers that are alike in class, in parameters and in sharding.

        With `is_automatic`, only long runs of layers whose parameters are vectors and matrices.
        XLA:CPU's convolutions are several times slower in a loop.
        """
        uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))

        def own(layer: nn.Module) -> Named:
            named = layer.named_parameters()
            return {n: w for n, w in named if uses[id(w)] == 1 and w.ndim < MOST_DIMENSIONS}

        def kind(prefix: str, layer: nn.Module) -> Hashable:
            return type(layer), *(
                (name, w.shape, w.dtype, w.requires_grad, shardings.get(f"{prefix}.{name}"))
                for name, w in own(layer).items()
            )

        def pays(run: list[str]) -> bool:
            weights = model.get_submodule(run[0]).parameters()
            return len(run) >= _FEWEST_LAYERS_THAT_PAY and all(w.ndim <= 2 for w in weights)

        rows = {
            f"{run[0]}..{run[-1]}.{name}": [f"{layer}.{name}" for layer in run]
            for run in runs_of_layers(model, kind, _FEWEST_LAYERS)
            if not is_automatic or pays(run)
            for name in own(model.get_submodule(run[0]))
        }
        return cls(rows, is_automatic)

    def __bool__(self) -> bool:
        return bool(self.rows)

    def names_in(self, name: str) -> list[str]:
        """The names of a stack's rows. Any other name has none."""
        owner, key = _owner_and_key(name, self.rows)
        return [row + key for row in self.rows.get(owner, ())]

    def stack(self, named: Named) -> Named:
        """Make each stack whose rows are all in `named`, and alike. Other tensors pass through."""
        stacked: Named = {}
        done: set[str] = set()
        for name, tensor in named.items():
            if name in done:
                continue
            owner, key = _owner_and_key(name, self._stack_of)
            names = self.names_in(stack := self._stack_of.get(owner, "") + key)
            rows = [named[row] for row in names if row in named]
            if len(rows) == len(names) and len({(row.shape, row.dtype) for row in rows}) == 1:
                stacked[stack] = torch.stack(rows)
                done.update(names)
            else:
                stacked[name] = tensor
        return stacked

    def gather(self, named: Named, name: str) -> torch.Tensor:
        """Just one of the tensors that `stack` would give."""
        return (
            named[name] if name in named else torch.stack([named[n] for n in self.names_in(name)])
        )

    def unstack(self, stacked: dict[str, Any]) -> dict[str, Any]:
        named = {}
        for name, value in stacked.items():
            rows = {row: _row(value, i) for i, row in enumerate(self.names_in(name))}
            named.update(rows or {name: value})
        return named


def _owner_and_key(name: str, owners: Mapping[str, Any]) -> tuple[str, str]:
    owner = name if name in owners else name.rpartition("/")[0]
    return owner, name[len(owner) :]


def _row(stack: torch.Tensor | Shards, index: int) -> torch.Tensor | Shards:
    """A copy: a change to a view would be one to the stack, and safetensors refuses views."""
    if isinstance(stack, torch.Tensor):
        return torch.select_copy(stack, 0, index)
    held = {corner[1:]: shard[index].clone() for corner, shard in stack.held.items()}
    return replace(stack, shape=stack.shape[1:], shard_shape=stack.shard_shape[1:], held=held)
