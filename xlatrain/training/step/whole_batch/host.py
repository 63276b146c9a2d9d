"""The model and the loss in plain PyTorch on the host, where one example's result is its own.

For a trial, an example must give the same result in any batch. So dropout is off, all rows draw the
same random numbers, and the model's BatchNorm normalizes each example by itself.
"""

import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from xlatrain.backends.protocols import Uploader
from xlatrain.compiled.transforms.layers import runs_of_layers
from xlatrain.models.copying import copy_model
from xlatrain.origins import is_users
from xlatrain.sharding.deferred import loaded
from xlatrain.training.objectives.outputs import upcast
from xlatrain.training.step.whole_batch.cores import is_draw
from xlatrain.trees import Tree, map_tensors

_DEVICES = ("xla", "tpu")


class _Host:
    """An `Uploader` whose device is the CPU, for building an objective there."""

    def device(self) -> torch.device:
        return torch.device("cpu")

    def upload(self, tree: Tree) -> Tree:
        return map_tensors(lambda tensor: tensor.detach().clone(), tree)


HOST: Uploader = _Host()


def like_layers(cpu_model: nn.Module) -> list[list[str]]:
    """The names in each run of layers that are built and trained alike."""

    def kind(_: str, layer: nn.Module) -> object:
        return type(layer), [(weight.shape, weight.requires_grad) for weight in layer.parameters()]

    return list(runs_of_layers(cpu_model, kind, 3))


def host_model(cpu_model: nn.Module, runs: list[list[str]]) -> nn.Module:
    """A copy in fp32, in which only the first layer of each of `runs` is computed."""
    skipped = tuple(f"{name}." for run in runs for name in run[1:])
    copies = {}
    for name, weight in cpu_model.named_parameters():
        if name.startswith(skipped):
            copies[id(weight)] = nn.Parameter(torch.zeros(()).expand(weight.shape), False)
        else:
            values = upcast(loaded(weight.detach())).clone()
            copies[id(weight)] = nn.Parameter(values, weight.requires_grad)
    model = copy_model(cpu_model, copies)
    for run in runs:
        _repeat_first([model.get_submodule(name) for name in run])
    return model


def with_rows_apart(model: nn.Module) -> nn.Module:
    """Has each BatchNorm of a host model normalize each example by itself."""
    for module in model.modules():
        if isinstance(module, _BatchNorm) and module.training:
            module.forward = partial(_normalize_each, module)  # type: ignore[method-assign]
    return model


def _repeat_first(layers: list[nn.Module]) -> None:
    latest: list[Tree] = [None]

    def remember(_: nn.Module, __: Any, output: Tree) -> None:
        latest[0] = output

    layers[0].register_forward_hook(remember)
    for layer in layers[1:]:
        layer.forward = lambda *_, **__: map_tensors(torch.clone, latest[0])


def _normalize_each(norm: _BatchNorm, x: torch.Tensor) -> torch.Tensor:
    return F.group_norm(x, 1, norm.weight, norm.bias) if x[0].numel() > 1 else x


class DrawsAlike(TorchDispatchMode):
    """Gives each line of code the numbers that it first drew, repeated along any axis that grew."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: dict[Hashable, torch.Tensor] = {}
        # Counts the axes that have turned out to be rows. Runs before the last are out of date.
        self.changes = 0

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not (is_draw(operation) and isinstance(result, torch.Tensor) and result.numel()):
            return result
        if operation is torch.ops.aten.bernoulli_.float:  # Dropout's mask.
            return result.fill_(1)
        frames = (
            (frame.f_code, frame.f_lasti)
            for frame, _ in traceback.walk_stack(None)
            if is_users(frame)
        )
        key = operation, result.ndim, result.dtype, next(frames, None)
        drawn = self._drawn.setdefault(key, result.clone())
        for axis, size in enumerate(result.shape):
            if drawn.shape[axis] not in (1, size):
                drawn, self.changes = drawn.narrow(axis, 0, 1), self.changes + 1
        self._drawn[key] = drawn
        return result.copy_(drawn)


class _OnHost(TorchFunctionMode):
    """Makes on the CPU what the user's code makes on the device by name."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.to:
            args = tuple(map(_on_host, args))
        if "device" in kwargs:
            kwargs["device"] = _on_host(kwargs["device"])
        return function(*args, **kwargs)


def _on_host(value: Any) -> Any:
    is_device = isinstance(value, str | torch.device) and str(value).startswith(_DEVICES)
    return "cpu" if is_device else value


@contextmanager
def on_host(draws: TorchDispatchMode) -> Iterator[None]:
    """Run users' code on the CPU and on this thread, with `draws` deciding its random numbers."""
    with torch.autograd.set_multithreading_enabled(False), _OnHost(), draws:
        yield
