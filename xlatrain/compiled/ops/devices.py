"""Clear errors for tensors that users' code puts on the wrong device."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from xlatrain.compiled.rewrite import Call
from xlatrain.errors import InputError
from xlatrain.origins import users_line
from xlatrain.trees import flatten

CUDA = (
    "There is no CUDA device here. Remove the move: xlatrain puts the model and each batch on "
    "the device. Inside a step, make new tensors with device=x.device."
)
EARLY_MOVE = (
    "This is moved to the device too early. Remove the move: leave the model and the data on "
    "the CPU, and xlatrain puts a copy on each core."
)


def check_devices(call: Call) -> Any:
    """Inside a step: refuse a move to CUDA."""
    if _target_device(call.function, call.args, call.kwargs) == "cuda":
        raise at_users_line(CUDA)
    return call.proceed()


class DeviceGuard(TorchFunctionMode):
    """While users' code builds the model and the data: refuse a move to any accelerator."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        target = _target_device(function, args, kwargs)
        if target in ("cuda", "xla", "tpu"):
            raise at_users_line(CUDA if target == "cuda" else EARLY_MOVE)
        return self.call(function, *args, **kwargs)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


def _target_device(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> str | None:
    if function is torch.Tensor.cuda:
        return "cuda"
    device = kwargs.get("device")
    if function is torch.Tensor.to and len(args) > 1:
        device = args[1]
    return torch.device(device).type if isinstance(device, str | torch.device) else None


def at_users_line(message: str) -> InputError:
    line = users_line(traceback.walk_stack(None))
    return InputError(f"{message}\n  at {line}" if line else message)


def refuse_moved(given: dict[str, Any]) -> None:
    """Raise if a model or data given to `Trainer` has already been moved off the CPU."""
    for key, value in given.items():
        held = value.state_dict() if isinstance(value, torch.nn.Module) else value
        for tensor in flatten(getattr(held, "tensors", held))[1]:
            if tensor.device.type != "cpu":
                line = users_line(traceback.walk_stack(None))
                raise InputError(
                    f"`{key}` is on {tensor.device}. Leave it on the CPU, and xlatrain puts a copy "
                    "on each core. In a notebook, restart the runtime to free the TPU."
                    + (f"\n  given at {line}" if line else "")
                )
