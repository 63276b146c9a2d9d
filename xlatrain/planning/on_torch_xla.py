"""A plan's back end on PyTorch/XLA."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from xlatrain.backends.protocols import Graph
from xlatrain.backends.xla import backend as xla
from xlatrain.backends.xla.export import export
from xlatrain.backends.xla.graph import trace_shapes
from xlatrain.backends.xla.sharding import pin, sharding_text
from xlatrain.planning.labels import labelling
from xlatrain.planning.shapes_only import Exported
from xlatrain.seeding import seeded
from xlatrain.sharding.mesh import Mesh, PartitionSpec
from xlatrain.trees import Tensors, Tree, map_tensors


class XlaShapes:
    """PyTorch/XLA, except that an upload gives a placeholder and compiling gives the HLO."""

    pin, trace_shapes = staticmethod(pin), staticmethod(trace_shapes)

    def __init__(self, is_labelled: bool = False) -> None:
        self.is_labelled = is_labelled
        # Each tensor that is split, by its `id`. It is held, so that no other takes that id.
        self._split: dict[int, tuple[torch.Tensor, Mesh, PartitionSpec]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(xla, name)

    def rendezvous(self, tag: str) -> None:
        """A plan has one worker."""

    @property
    def sharding(self) -> "XlaShapes":
        return self

    def upload(self, tree: Tree) -> Tree:
        return map_tensors(xla.placeholder, tree)

    def download(self, tree: Tree) -> Tree:
        return map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), tree)

    def upload_sharded(
        self,
        part: torch.Tensor,
        mesh: Mesh,
        spec: PartitionSpec,
        shape: Sequence[int] | None = None,
        *_: Any,
    ) -> torch.Tensor:
        whole = xla.placeholder(part, shape)
        self._split[id(whole)] = whole, mesh, spec
        return whole

    def labelled(self, name: str, function: Callable[..., Tree], examples: Tree) -> Graph | None:
        if not self.is_labelled:
            return None
        with xla.tracing_alone(), seeded(0), labelling(name):
            return trace_shapes(function, *examples)

    def compile(
        self, function: Callable[..., Tree], *examples: Tree, donate: bool = False
    ) -> Exported:
        splits = {key: sharding_text(mesh, spec) for key, (_, mesh, spec) in self._split.items()}
        source = export(function, *examples, donate=donate, splits=splits or None)
        return Exported(replace(source, is_labelled=self.is_labelled))

    def bytes_on_core(self, tensors: Tensors) -> int:
        total = 0
        for tensor in tensors:
            _, mesh, spec = self._split.get(id(tensor), (tensor, None, ()))
            shape = mesh.shard_shape(tensor.shape, spec) if mesh else tensor.shape
            total += torch.Size(shape).numel() * tensor.element_size()
        return total
