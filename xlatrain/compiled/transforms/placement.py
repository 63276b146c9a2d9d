"""Placing tensors on the device: replicated on each core, or sharded over a mesh."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.overrides import wrap_torch_function

from xlatrain.backends.protocols import Backend
from xlatrain.compiled.transforms.stacks import Stacks
from xlatrain.errors import InputError
from xlatrain.sharding.deferred import loaded, trim_heap_after
from xlatrain.sharding.mesh import DATA, Mesh, PartitionSpec, fully_sharded, specs_by_rule
from xlatrain.sharding.shards import MOST_DIMENSIONS, Shards, deferred_shards, fold
from xlatrain.trees import Named, Tree, map_tensors

T = TypeVar("T")
# For a pattern of parameter names, the mesh axis that splits each dimension.
Rules = Mapping[str, Sequence[str | None]]


class Placement:
    """Chooses each tensor's sharding, and uploads and downloads it. With no mesh, none is split.

    A name is a parameter's or a stack's, or "parameter/key" for the optimizer's state.
    `state_mesh` splits the state. Under SPMD it also splits each batch, and is then `mesh` too.
    """

    def __init__(
        self,
        backend: Backend,
        cpu_model: nn.Module,
        mesh: Mesh | None,
        rules: Rules,
        is_fsdp: bool,
        scan_layers: bool | Literal["auto"] = False,
    ) -> None:
        self.backend, self._sharding, self.state_mesh = backend, backend.sharding, mesh
        self.gathering = backend.gathering if mesh else None
        self.mesh = None if self.gathering else mesh
        self._shapes = {name: weight.shape for name, weight in cpu_model.named_parameters()}
        self._specs = {} if mesh is None else _specs(cpu_model, mesh, rules, is_fsdp)
        self._is_fsdp = self.mesh is not None and is_fsdp
        is_automatic = scan_layers == "auto"
        self.stacks = Stacks.of(cpu_model, self._specs, is_automatic) if scan_layers else Stacks({})
        for name, (first, *others) in self.stacks.rows.items():
            self._shapes[name] = torch.Size([1 + len(others), *self._shapes[first]])
            if first in self._specs:
                self._specs[name] = (None, *self._specs[first])

    @property
    def batch_shards(self) -> int:
        """Among how many cores a batch's examples are split."""
        return self.mesh.size(DATA) if self.mesh else 1

    def spec(self, name: str, like: torch.Tensor) -> PartitionSpec:
        """How a tensor is split. Gradients and state follow a parameter of their shape."""
        owner = name if name in self._shapes else name.rpartition("/")[0]
        is_split = owner in self._specs and self._shapes[owner] == like.shape
        return self._specs[owner] if is_split else _whole(like)

    def is_split(self, name: str, like: torch.Tensor) -> bool:
        return any(self.spec(name, like))

    def batch_spec(self, tensor: torch.Tensor, axis: int, size: int) -> PartitionSpec:
        """Split the examples. XLA pads a batch that does not divide, such as evaluation's last."""
        is_split = tensor.shape[axis : axis + 1] == (size,)
        return tuple(DATA if is_split and i == axis else None for i in range(tensor.ndim))

    def upload(self, named: Named) -> Named:
        whole = self.backend.upload(
            {name: loaded(t) for name, t in named.items() if not self.is_split(name, t)}
        )
        split = {}
        # A tensor is copied on its way. The largest go first, while the CPU device holds least.
        for name in sorted((n for n in named if n not in whole), key=lambda n: -named[n].nbytes):
            assert self.state_mesh
            tensor, upload = named[name], self._sharding.upload_sharded
            split[name] = upload(loaded(tensor), self.state_mesh, self.spec(name, tensor))
            trim_heap_after(tensor)
        return {name: whole[name] if name in whole else split[name] for name in named}

    def download(self, named: Named, deferred: bool = False) -> list[Any]:
        """Each tensor on the host, or this host's `Shards` of one that is split.

        With `deferred`, shards are fetched when they are read, which must be before the next step.
        """
        whole = self.backend.download({n: t for n, t in named.items() if not self.is_split(n, t)})
        if (mesh := self.state_mesh) is None:
            return list(whole.values())

        latest: dict[str, Shards] = {}

        def fetch(name: str) -> Shards:
            if name not in latest:
                latest.clear()  # First, so that memory never holds two.
                tensor, download = named[name], self._sharding.download_shards
                trim_heap_after(tensor)
                latest[name] = download(tensor, mesh, self.spec(name, tensor))
                trim_heap_after(tensor)
            return latest[name]

        def shards(name: str) -> Shards:
            like, spec = named[name], self.spec(name, named[name])
            layout = mesh.shard_shape(like.shape, spec), mesh.corners(like.shape, spec)
            return deferred_shards(like, *layout, partial(fetch, name)) if deferred else fetch(name)

        return [whole[name] if name in whole else shards(name) for name in named]

    def upload_batches(self, tree: Tree, axis: int, size: int, is_part: bool) -> Tree:
        """Upload `size` examples that run along `axis`. With `is_part`, other hosts have more."""
        if (mesh := self.mesh) is None:
            return self.backend.upload(tree)
        index, parts = mesh.data_share if is_part else (0, 1)

        def send(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.shape[axis : axis + 1] != (size,):
                if parts > 1:
                    raise InputError(
                        "Under spmd and fsdp, a pod needs every tensor of a batch to have one row "
                        f"an example, but one has the shape {list(tensor.shape[axis:])}."
                    )
                return self.backend.upload(tensor)
            shape, start = list(tensor.shape), [0] * tensor.ndim
            shape[axis], start[axis] = size * parts, size * index
            spec = self.batch_spec(torch.empty(shape, device="meta"), axis, size * parts)
            return self._sharding.upload_sharded(tensor, mesh, spec, shape, start)

        return map_tensors(send, fold(tree, axis, size))

    def pin(self, named: Named) -> Named:
        """Fix the sharding of traced tensors, which the compiler might otherwise choose anew."""
        if (mesh := self.state_mesh) is None:
            return named
        return {name: self._sharding.pin(t, mesh, self.spec(name, t)) for name, t in named.items()}

    def pin_gradients(self, gradients: Named, weights: Named) -> Named:
        """Split each traced gradient as its weight is."""
        if self.gathering is None:
            return self.pin(gradients)
        return {name: self.gathering.scatter(g, weights[name]) for name, g in gradients.items()}

    def gathered(self, tree: T) -> T:
        """Tensors to compute with. Under SPMD, a split one already acts as if it were whole."""
        return self.gathering.gather(tree) if self.gathering else tree

    def pin_whole(self, tree: Tree) -> Tree:
        """Replicate what the host will read, as each download of a sharded tensor compiles."""
        if (mesh := self.mesh) is None:
            return tree
        return map_tensors(lambda tensor: self._sharding.pin(tensor, mesh, _whole(tensor)), tree)

    @contextmanager
    def splitting_activations(self, model: nn.Module, batch_size: int) -> Iterator[None]:
        """Under fsdp, shard each layer's output by batch, so that weights are gathered instead."""

        def split_first_axis(tensor: torch.Tensor) -> torch.Tensor:
            assert self.mesh
            spec = self.batch_spec(tensor, 0, len(tensor))
            return self._sharding.pin(tensor, self.mesh, spec)

        def pin(tensor: torch.Tensor) -> torch.Tensor:
            has_examples = tensor.shape[:1] == (batch_size,) and tensor.ndim <= MOST_DIMENSIONS
            return pinned(tensor, split_first_axis) if has_examples else tensor

        def hook(_: nn.Module, __: Any, output: Any) -> Any:
            if isinstance(output, torch.Tensor):
                return pin(output)
            return map_tensors(pin, output) if type(output) is tuple else None

        with ExitStack() as stack:
            for name, module in model.named_modules() if self._is_fsdp else ():
                specs = (self._specs.get(n, ()) for n, _ in module.named_parameters(name, False))
                is_tensor_parallel = any(set(spec) - {None, DATA} for spec in specs)
                if any(True for _ in module.parameters()) and not is_tensor_parallel:
                    stack.enter_context(module.register_forward_hook(hook))
            yield


@wrap_torch_function(lambda tensor, _: (tensor,))
def pinned(tensor: torch.Tensor, pin: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Fix the sharding of a tensor and of its gradient. A `TorchFunctionMode` sees one call."""
    return _Pin.apply(tensor, pin)


class _Pin(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, tensor: torch.Tensor, pin: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        context.pin = pin
        context.set_materialize_grads(False)
        return pin(tensor)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[Any, None]:
        if gradients[0] is None:  # Zeros would be multiplied by the weights.
            return None, None
        # Through `apply`, so that a gradient penalty can differentiate this in turn.
        return _Pin.apply(gradients[0], context.pin), None


def _whole(tensor: torch.Tensor) -> PartitionSpec:
    return (None,) * tensor.ndim


def _specs(
    cpu_model: nn.Module, mesh: Mesh, rules: Rules, is_fsdp: bool
) -> dict[str, PartitionSpec]:
    """The specs of the parameters that are split. A rule may use any name of a tied one."""
    weights = dict(cpu_model.named_parameters(remove_duplicate=False))
    ruled: dict[int, PartitionSpec] = {}
    for name, spec in specs_by_rule({n: w.shape for n, w in weights.items()}, rules).items():
        ruled.setdefault(id(weights[name]), spec)
    specs = {}
    for name, weight in cpu_model.named_parameters():
        spec = ruled.get(id(weight), _whole(weight))
        if is_fsdp:
            spec = fully_sharded(weight.shape, spec, mesh)
        if weight.numel() and weight.ndim <= MOST_DIMENSIONS:
            specs[name] = tuple(axis if mesh.size(axis) > 1 else None for axis in spec)
    return {name: spec for name, spec in specs.items() if any(spec)}
