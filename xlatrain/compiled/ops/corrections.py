"""The small rewrites of `step_context` that make a traced step give PyTorch's answer."""

from typing import Any

import torch
from torch import nn

from xlatrain.backends import loaded_op_fixes
from xlatrain.compiled.ops import value_checks
from xlatrain.compiled.rewrite import Call
from xlatrain.compiled.transforms.attention.choosing import may_meet_kernel
from xlatrain.compiled.transforms.attention.tracking import track

DATA_ACCESSORS = (torch.Tensor.data.__get__, torch.Tensor.data.__set__)  # type: ignore[attr-defined]


def parameter_data(call: Call) -> Any:
    """Turn a parameter's `.data` into `.detach()`, so that a change to it is noticed and kept."""
    tensor, *assigned = call.args
    if not isinstance(tensor, nn.Parameter):
        return call.proceed()
    return tensor.detach().copy_(assigned[0]) if assigned else tensor.detach()


def check_values(call: Call) -> Any:
    """Add a device-side assert where PyTorch would raise for a value, such as a bad index."""
    asserts, function = call.step.asserts, call.function
    if function is torch._is_all_true:
        return value_checks.all_true(asserts, *call.args)
    value_checks.check_arguments(asserts, function, call.args, call.kwargs)
    result = call.proceed()
    value_checks.check_result(asserts, function, call.args, call.kwargs, result)
    return result


def dense_embedding(call: Call) -> Any:
    """Ask for a dense gradient. The optimizer still moves only the rows that were used."""
    call.kwargs["sparse"] = False
    return call.proceed()


def track_mask(call: Call) -> Any:
    """Record the structure of what may become an attention mask, for the splash kernel."""
    function, result = call.function, call.proceed()
    if isinstance(result, torch.Tensor) and may_meet_kernel(result):
        track(function, result, call.args, call.kwargs)
    return result


class FixedFunctions:
    """Contains the functions that any loaded runtime replaces."""

    def __contains__(self, function: object) -> bool:
        return any(function in fixes.functions for fixes in loaded_op_fixes().values())


def fix_function(call: Call) -> Any:
    """Call the replacement that the runtime of the call's device has, if it has one."""
    if fixes := loaded_op_fixes().get(_device_type(call.args, call.kwargs)):
        call.function = fixes.functions.get(call.function, call.function)
    return call.proceed()


def _device_type(args: Any, kwargs: dict[str, Any]) -> str:
    """The type of the device that a call names, or else that of its first tensor."""
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"]).type
    values = (*args, *kwargs.values())
    items = (item for v in values for item in (v if isinstance(v, list | tuple) else (v,)))
    return next((item.device.type for item in items if isinstance(item, torch.Tensor)), "cpu")
