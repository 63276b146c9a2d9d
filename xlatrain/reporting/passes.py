"""Putting together the outputs that the cores send for each batch and each pass."""

import torch
from torch.utils._pytree import tree_map

from xlatrain.errors import InputError
from xlatrain.trees import Tree, flatten, map_tensors


class PassAverage:
    """Adds up each batch's outputs over the passes, so that only one copy of them is held."""

    def __init__(self, passes: int) -> None:
        self._passes = passes
        self._sums: dict[int, Tree] = {}
        self._first_digests: dict[int, int] = {}
        self.passes_differ = False

    def add(self, batch: int, output: Tree) -> None:
        if self._passes > 1:
            tensors = flatten(output)[1]
            if not all(tensor.is_floating_point() for tensor in tensors):
                raise InputError("Passes are averaged, so the model's outputs must be floats.")
            digest = hash(tuple(tensor.numpy().tobytes() for tensor in tensors))
            self.passes_differ |= self._first_digests.setdefault(batch, digest) != digest
        if batch in self._sums:
            output = tree_map(lambda a, b: a if a is None else a + b, self._sums[batch], output)
        self._sums[batch] = output

    def mean(self) -> Tree:
        """All of the batches, joined in order."""
        if not self._sums:
            raise InputError("predict was given no examples.")
        batches = (self._sums[batch] for batch in range(len(self._sums)))
        sums = tree_map(lambda *p: torch.cat(p) if torch.is_tensor(p[0]) else p[0], *batches)
        return sums if self._passes == 1 else map_tensors(lambda t: t / self._passes, sums)
