"""The user's model as a shell on the device, into which a step's tensors are bound."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from xlatrain.backends.xla.transfer import placeholder, upload
from xlatrain.compiled.placement import Placement
from xlatrain.errors import InputError
from xlatrain.models.building import copy_model
from xlatrain.training.layout import Groups
from xlatrain.trees import Named

HALVES = (torch.bfloat16, torch.float16)


class DeviceModel:
    """Holds no memory between steps. Tensors are moved by identity, so ties survive."""

    def __init__(self, host: nn.Module, placement: Placement) -> None:
        _refuse_hidden_ties(host)
        self.placement = placement
        shells: dict[int, torch.Tensor] = {id(b): placeholder(b) for b in host.buffers()}
        shells |= {id(p): _shell(p) for p in host.parameters()}
        self.module = copy_model(host, shells)
        self.weights: Named = dict(self.module.named_parameters())
        self.buffers: Named = dict(self.module.named_buffers())
        name_of = {id(buffer): name for name, buffer in self.buffers.items()}
        self._buffer_places = [
            (module._buffers, key, name_of[id(buffer)])
            for module in self.module.modules()
            for key, buffer in module._buffers.items()
            if buffer is not None
        ]

    def names_by_id(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in (self.weights | self.buffers).items()}

    @contextmanager
    def bound(self, groups: Groups) -> Iterator[None]:
        shells = self.weights | self.buffers
        values = groups["weights"] | groups.get("buffers", {})
        with torch.no_grad():
            for name, value in values.items():
                shells[name].copy_(value)
        try:
            yield
        finally:
            for holder, key, name in self._buffer_places:
                holder[key] = self.buffers[name]
            with torch.no_grad():
                for name in values:
                    shell = shells[name] if name in self.weights else shells[name].detach_()
                    shell.copy_(placeholder(shell)).grad = None

    def current_weights(self) -> Named:
        return {name: weight.detach().clone() for name, weight in self.weights.items()}

    def current_buffers(self) -> Named:
        """A module may have assigned a new tensor to its buffer, in place of changing the old."""
        current = dict(self.buffers)
        for holder, key, name in self._buffer_places:
            if holder[key] is not self.buffers[name]:
                current[name] = holder[key]  # type: ignore[assignment]
        return {name: buffer.detach().clone() for name, buffer in current.items()}


def _shell(weight: nn.Parameter) -> nn.Parameter:
    shell = nn.Parameter(placeholder(weight), weight.requires_grad)
    vars(shell).update(vars(weight))
    for hook in (weight._backward_hooks or {}).values():
        shell.register_hook(hook)
    for hook in (weight._post_accumulate_grad_hooks or {}).values():
        shell.register_post_accumulate_grad_hook(hook)
    return shell


def widen_weights(host: nn.Module, notice: Callable[[str], None]) -> None:
    if any(weight.dtype in HALVES for weight in host.parameters()):
        notice("The model's weights are trained in fp32. For speed, set precision: bf16.")
        host.float()


def own_copy(function: Any) -> Any:
    """Cores on threads must not share a callable's state. A module's tensors go to the device."""
    if not isinstance(function, nn.Module):
        return copy.deepcopy(function)
    moved = {id(buffer): upload(buffer) for buffer in function.buffers()}
    moved |= {id(p): nn.Parameter(upload(p), requires_grad=False) for p in function.parameters()}
    return copy_model(function, moved)


def tensors_of(host: nn.Module) -> Groups:
    return {
        "weights": {name: weight.detach() for name, weight in host.named_parameters()},
        "buffers": {name: buffer.detach() for name, buffer in host.named_buffers()},
    }


def state_dict_of(host: nn.Module, values: Named) -> Named:
    """The state dict that `host` would have with `values`: tied weights under each name."""
    name_of = {id(t): name for name, t in (*host.named_parameters(), *host.named_buffers())}
    return {
        key: values[name_of[id(tensor)]] if id(tensor) in name_of else tensor.detach()
        for key, tensor in host.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor)
    }


def _refuse_hidden_ties(host: nn.Module) -> None:
    owners: dict[int, str] = {}
    for name, weight in host.named_parameters():
        if weight.data_ptr() and owners.setdefault(weight.data_ptr(), name) != name:
            raise InputError(
                f"{owners[weight.data_ptr()]} and {name} are two parameters in the same memory, "
                "which a device cannot keep. Tie them by assigning the parameter itself, as in "
                "`head.weight = embedding.weight`."
            )
