"""The user's model as a meta model on the device: a step binds its own tensors into it."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from xlatrain.backends.protocols import Uploader
from xlatrain.compiled.state import NamedState, TrainState
from xlatrain.compiled.transforms.placement import Placement
from xlatrain.errors import InputError
from xlatrain.models.copying import copy_model
from xlatrain.trees import Named

HALVES = (torch.bfloat16, torch.float16)


class DeviceModel:
    """A copy of the model whose tensors are placeholders, until a trace binds its own.

    So it holds no memory between steps. Tensors are swapped by identity, and ties survive.
    Unless it computes `in_bf16`, it sees frozen weights that are held in bf16 as fp32.
    """

    def __init__(self, cpu_model: nn.Module, placement: Placement, in_bf16: bool) -> None:
        _refuse_hidden_ties(cpu_model)
        self.cpu_model, self.placement = cpu_model, placement
        self._backend, placeholder = placement.backend, placement.backend.placeholder
        placeholders: dict[int, torch.Tensor] = {id(b): placeholder(b) for b in cpu_model.buffers()}
        for weight in cpu_model.parameters():
            dtype = torch.float32 if weight.dtype in HALVES and not in_bf16 else weight.dtype
            like = torch.empty(weight.shape, dtype=dtype, device="meta")
            placeholders[id(weight)] = _parameter_like(weight, placeholder(like))
        self.module = copy_model(cpu_model, placeholders)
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
    def bound(self, state: NamedState) -> Iterator[None]:
        """Have the module hold the weights and buffers of `state`."""
        own, state = self.weights | self.buffers, self.placement.gathered(state.of_model())
        values = state.weights | state.buffers
        values |= {name: value.to(own[name].dtype) for name, value in state.frozen.items()}
        held = [own[name] for name in values]
        self._backend.bind(held, list(values.values()))
        try:
            yield
        finally:
            for holder, key, name in self._buffer_places:
                holder[key] = self.buffers[name]
            for name, tensor in zip(values, held, strict=True):
                (tensor if name in self.weights else tensor.detach_()).grad = None
            self._backend.bind(held, list(map(self._backend.placeholder, held)))

    def current_weights(self, names: Iterable[str]) -> Named:
        return {name: self.weights[name].detach().clone() for name in names}

    def current_buffers(self) -> Named:
        """The buffers' values, also where a module has assigned a new tensor to one."""
        current = dict(self.buffers)
        for holder, key, name in self._buffer_places:
            if holder[key] is not self.buffers[name]:
                current[name] = holder[key]  # type: ignore[assignment]
        return {name: buffer.detach().clone() for name, buffer in current.items()}


def _parameter_like(weight: nn.Parameter, value: torch.Tensor) -> nn.Parameter:
    parameter = nn.Parameter(value, weight.requires_grad)
    vars(parameter).update(vars(weight))
    for hook in (weight._backward_hooks or {}).values():
        parameter.register_hook(hook)
    for hook in (weight._post_accumulate_grad_hooks or {}).values():
        parameter.register_post_accumulate_grad_hook(hook)
    return parameter


def upcast_weights(cpu_model: nn.Module, notice: Callable[[str], None]) -> None:
    if any(weight.dtype in HALVES for weight in cpu_model.parameters()):
        notice("The model's weights are trained in fp32. For speed, set precision: bf16.")
        cpu_model.float()


def own_copy(function: Any, backend: Uploader) -> Any:
    """Copy a callable, as cores on threads must share no state. A module's goes to the device."""
    if not isinstance(function, nn.Module):
        return copy.deepcopy(function)
    moved = {id(buffer): backend.upload(buffer) for buffer in function.buffers()}
    moved |= {
        id(p): nn.Parameter(backend.upload(p), requires_grad=False) for p in function.parameters()
    }
    return copy_model(function, moved)


def trainable_names(function: Any) -> list[str]:
    weights = function.named_parameters() if isinstance(function, nn.Module) else ()
    return [name for name, weight in weights if weight.requires_grad]


def state_of(cpu_model: nn.Module, frozen: Iterable[str]) -> NamedState:
    """The model's tensors by name, not copied, and with no optimizer state."""
    weights = {name: weight.detach() for name, weight in cpu_model.named_parameters()}
    buffers = {name: buffer.detach() for name, buffer in cpu_model.named_buffers()}
    fixed = {name: weights.pop(name) for name in frozen}
    return TrainState(weights, buffers, {}, fixed)


def state_dict_of(cpu_model: nn.Module, values: Named) -> Named:
    """The state dict that `cpu_model` would have with `values`: tied weights under each name.

    A parameter that `values` lacks is left out.
    """
    name_of = {
        id(t): name for name, t in (*cpu_model.named_parameters(), *cpu_model.named_buffers())
    }
    return {
        key: values[name_of[id(tensor)]] if id(tensor) in name_of else tensor.detach()
        for key, tensor in cpu_model.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor)
        if id(tensor) not in name_of or name_of[id(tensor)] in values
    }


def _refuse_hidden_ties(cpu_model: nn.Module) -> None:
    owners: dict[int, str] = {}
    for name, weight in cpu_model.named_parameters():
        if weight.data_ptr() and owners.setdefault(weight.data_ptr(), name) != name:
            raise InputError(
                f"{owners[weight.data_ptr()]} and {name} are two parameters in the same memory, "
                "which a device cannot keep. Tie them by assigning the parameter itself, as in "
                "`head.weight = embedding.weight`."
            )
