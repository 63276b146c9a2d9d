"""Where tensors lie: whole on each core, or under SPMD split over a mesh."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from xlatrain.backends.xla import sharding
from xlatrain.backends.xla.transfer import download, upload
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Recipe
from xlatrain.sharding.folding import MOST_DIMENSIONS, fold
from xlatrain.sharding.mesh import DATA, Mesh, Spec
from xlatrain.sharding.pieces import Pieces
from xlatrain.sharding.rules import fully_sharded, specs_by_rule
from xlatrain.trees import Named, Tree, map_tensors


class Placement:
    """Without a mesh nothing is split. A name is a parameter's, or "parameter/key" for a slot."""

    def __init__(self, recipe: Recipe, host: nn.Module, mesh: Mesh | None) -> None:
        self.mesh = mesh
        self._shapes = {name: weight.shape for name, weight in host.named_parameters()}
        self._specs = {} if mesh is None else _specs(recipe, host, mesh)
        self._pins_activations = mesh is not None and recipe.parallel == "fsdp"

    def spec(self, name: str, like: torch.Tensor) -> Spec:
        """Gradients and slots follow their parameter, if they have its shape."""
        owner = name if name in self._shapes else name.rpartition("/")[0]
        is_split = owner in self._specs and self._shapes[owner] == like.shape
        return self._specs[owner] if is_split else _whole(like)

    def is_split(self, name: str, like: torch.Tensor) -> bool:
        return any(self.spec(name, like))

    def batch_spec(self, tensor: torch.Tensor, axis: int, size: int) -> Spec:
        """XLA pads a batch that does not divide, such as evaluation's last."""
        is_split = tensor.shape[axis : axis + 1] == (size,)
        return tuple(DATA if is_split and i == axis else None for i in range(tensor.ndim))

    def bytes_on_core(self, tensor: torch.Tensor, spec: Spec) -> int:
        shape = self.mesh.piece_shape(tensor.shape, spec) if self.mesh else tensor.shape
        return torch.Size(shape).numel() * tensor.element_size()

    def upload(self, named: Named) -> Named:
        whole = upload({name: t for name, t in named.items() if not self.is_split(name, t)})
        return {
            name: sharding.upload_sharded(tensor, self.mesh, self.spec(name, tensor))
            if self.mesh and name not in whole
            else whole[name]
            for name, tensor in named.items()
        }

    def download(self, name: str, tensor: torch.Tensor) -> torch.Tensor | Pieces:
        if self.mesh and self.is_split(name, tensor):
            return sharding.download_pieces(tensor, self.mesh, self.spec(name, tensor))
        return download(tensor)

    def upload_batches(self, tree: Tree, axis: int, size: int, is_part: bool) -> Tree:
        """Examples run along `axis`. With `is_part`, the `size` here are just this host's."""
        if (mesh := self.mesh) is None:
            return upload(tree)
        index, parts = mesh.data_share if is_part else (0, 1)

        def send(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.shape[axis : axis + 1] != (size,):
                if parts > 1:
                    raise InputError(
                        "Under spmd and fsdp, a pod needs every tensor of a batch to have one row "
                        f"an example, but one has the shape {list(tensor.shape[axis:])}."
                    )
                return upload(tensor)
            shape, start = list(tensor.shape), [0] * tensor.ndim
            shape[axis], start[axis] = size * parts, size * index
            spec = self.batch_spec(torch.empty(shape, device="meta"), axis, size * parts)
            return sharding.upload_sharded(tensor, mesh, spec, shape, start)

        return map_tensors(send, fold(tree, axis, size))

    def pin(self, named: Named) -> Named:
        """In a trace. Left to itself, the compiler might split each program's results anew."""
        if (mesh := self.mesh) is None:
            return named
        return {name: sharding.pin(t, mesh, self.spec(name, t)) for name, t in named.items()}

    def pin_whole(self, tree: Tree) -> Tree:
        """For what the host reads: downloading a split tensor compiles a program each time."""
        if (mesh := self.mesh) is None:
            return tree
        return map_tensors(lambda tensor: sharding.pin(tensor, mesh, _whole(tensor)), tree)

    @contextmanager
    def splitting_activations(self, model: nn.Module, batch_size: int) -> Iterator[None]:
        """Under fsdp, make the compiler fetch weights to the examples, and not the reverse."""

        def pin(tensor: torch.Tensor) -> torch.Tensor:
            spec = self.batch_spec(tensor, 0, batch_size)
            can_split = any(spec) and tensor.ndim <= MOST_DIMENSIONS
            return _Pin.apply(tensor, self.mesh, spec) if can_split else tensor

        def hook(_: nn.Module, __: Any, output: Any) -> Any:
            if isinstance(output, torch.Tensor):
                return pin(output)
            return map_tensors(pin, output) if type(output) is tuple else None

        with ExitStack() as stack:
            for name, module in model.named_modules() if self._pins_activations else ():
                specs = (self._specs.get(n, ()) for n, _ in module.named_parameters(name, False))
                is_tensor_parallel = any(set(spec) - {None, DATA} for spec in specs)
                if any(True for _ in module.parameters()) and not is_tensor_parallel:
                    stack.enter_context(module.register_forward_hook(hook))
            yield


class _Pin(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, mesh: Mesh, spec: Spec) -> torch.Tensor:
        context.split = mesh, spec
        return sharding.pin(tensor, mesh, spec)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        # Through `apply`, so that a gradient penalty can differentiate this in turn.
        return _Pin.apply(gradients[0], *context.split), None, None


def _whole(tensor: torch.Tensor) -> Spec:
    return (None,) * tensor.ndim


def _specs(recipe: Recipe, host: nn.Module, mesh: Mesh) -> dict[str, Spec]:
    """Of the parameters that are split. A rule may name a tied one by any of its names."""
    weights = dict(host.named_parameters(remove_duplicate=False))
    ruled: dict[int, Spec] = {}
    for name, spec in specs_by_rule(
        {n: w.shape for n, w in weights.items()}, recipe.sharding
    ).items():
        ruled.setdefault(id(weights[name]), spec)
    specs = {}
    for name, weight in host.named_parameters():
        spec = ruled.get(id(weight), _whole(weight))
        if recipe.parallel == "fsdp":
            spec = fully_sharded(weight.shape, spec, mesh)
        if weight.numel() and weight.ndim <= MOST_DIMENSIONS:
            specs[name] = tuple(axis if mesh.size(axis) > 1 else None for axis in spec)
    return {name: spec for name, spec in specs.items() if any(spec)}
