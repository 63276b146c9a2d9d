"""Letting optimizers written for Python numbers take their settings as device tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_Tensor = torch.Tensor
_SCALED = {
    **dict.fromkeys((_Tensor.add, _Tensor.add_, _Tensor.sub, _Tensor.sub_), "alpha"),
    **dict.fromkeys((torch.add, torch.sub), "alpha"),
    **dict.fromkeys((_Tensor.addcmul, _Tensor.addcmul_, torch.addcmul), "value"),
    **dict.fromkeys((_Tensor.addcdiv, _Tensor.addcdiv_, torch.addcdiv), "value"),
}
_ABOVE_ZERO = (_Tensor.ne, _Tensor.__ne__, _Tensor.gt, _Tensor.__gt__)


class TensorSettings(TorchFunctionMode):
    """`positive` are settings known to stay above zero for the whole run, as momentum does."""

    def __init__(self, positive: Iterable[Any]) -> None:
        super().__init__()
        self._positive = {id(setting) for setting in positive}

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function in _ABOVE_ZERO and id(args[0]) in self._positive:  # noqa: SIM102
            if isinstance(args[1], int | float) and args[1] == 0:
                return True
        keyword = _SCALED.get(function)
        if keyword and isinstance(kwargs.get(keyword), torch.Tensor):
            # PyTorch would read this factor on the host.
            args = (args[0], args[1] * kwargs.pop(keyword), *args[2:])
        return function(*args, **kwargs)
