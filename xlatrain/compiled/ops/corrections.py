"""`corrected()`: the setting in which a step is traced, so that it gives PyTorch's answer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from xlatrain.compiled.ops import value_checks
from xlatrain.compiled.ops.devices import DeviceGuard
from xlatrain.compiled.ops.flags import tracing_flags
from xlatrain.compiled.ops.tables import FUNCTIONS, correct_kernels
from xlatrain.compiled.transforms.attention.choosing import Attention, attending, may_meet_kernel
from xlatrain.compiled.transforms.attention.tracking import RULES, track
from xlatrain.compiled.value_checks import Asserts
from xlatrain.errors import InputError

_DATA = (torch.Tensor.data.__get__, torch.Tensor.data.__set__)  # type: ignore[attr-defined]


class Corrections(DeviceGuard):
    """Sees each call that the step's Python makes. Most corrections are kernels, further down."""

    def __init__(self) -> None:
        super().__init__(tracing=True)
        # What the step's device-side asserts have found.
        self.bad_indices: Asserts = {}

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if function in _DATA and isinstance(args[0], nn.Parameter):
            # Through `.data`, a change to a weight would be neither noticed nor kept.
            return args[0].detach().copy_(args[1]) if args[1:] else args[0].detach()
        if function is torch._is_all_true:
            return value_checks.all_true(self.bad_indices, *args)
        value_checks.check_arguments(self.bad_indices, function, args, kwargs)
        if function is F.embedding:
            kwargs["sparse"] = False  # The optimizer moves only the rows that were used.
        run = function
        if function in FUNCTIONS:
            run = FUNCTIONS[function].get(_device_type(args, kwargs), function)
        result = run(*args, **kwargs)
        value_checks.check_result(self.bad_indices, function, args, kwargs, result)
        if function in RULES and isinstance(result, torch.Tensor) and may_meet_kernel(result):
            track(function, result, args, kwargs)
        return result


@contextmanager
def corrected(attention: Attention | None = None) -> Iterator[Corrections]:
    """Around a step's forward and backward passes. It can be nested, and held by many threads."""
    correct_kernels()
    try:
        with (
            tracing_flags(),
            Corrections() as corrections,
            attending(attention, corrections.bad_indices),
        ):
            yield corrections
    except AttributeError as error:
        if "'torch' has no attribute 'xla'" not in str(error):
            raise
        raise InputError(
            "torch.utils.checkpoint does not work on XLA. Turn gradient checkpointing off, and "
            "name the modules to recompute in the recipe's `remat`."
        ) from None


def _device_type(args: Any, kwargs: dict[str, Any]) -> str:
    """Of the device that a call names, or else of its first tensor."""
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"]).type
    values = (*args, *kwargs.values())
    items = (item for v in values for item in (v if isinstance(v, list | tuple) else (v,)))
    return next((item.device.type for item in items if isinstance(item, torch.Tensor)), "cpu")
