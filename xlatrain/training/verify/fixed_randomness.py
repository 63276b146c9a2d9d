"""Makes a step deterministic, so that two devices with different generators can be compared."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from xlatrain.compiled.rewrite import is_compared
from xlatrain.compiled.transforms.checkpointing import not_recomputing
from xlatrain.trees import map_tensors

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_Tensor = torch.Tensor
_RECURRENT: tuple[Any, ...] = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_MAKERS = (torch.rand, torch.randn, torch.randint)
_LIKES = {torch.rand_like: torch.rand, torch.randn_like: torch.randn}
_FILLERS = (_Tensor.normal_, _Tensor.uniform_, _Tensor.exponential_)


class FixedRandomness(TorchFunctionMode):
    """Turns dropout off, and gives each draw values that follow from its turn alone.

    With `on_host`, constants that were put on the device are fetched back as they are used.
    """

    def __init__(self, on_host: bool = False) -> None:
        super().__init__()
        self._on_host = on_host
        self._generator = torch.Generator().manual_seed(0)
        self._contexts = ExitStack()

    def __enter__(self) -> Self:
        self._contexts.callback(is_compared.reset, is_compared.set(True))
        self._contexts.enter_context(not_recomputing())  # A second run would be outside this mode.
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._contexts.close()

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if self._on_host:
            args, kwargs = map_tensors(lambda t: t.cpu(), (args, kwargs))
        if function in _DROPOUTS:
            return args[0]
        if function is F.scaled_dot_product_attention:
            return function(
                *args[:4], *(0.0, *args[5:])[: len(args[4:])], **_without_dropout(kwargs)
            )
        if function is F.multi_head_attention_forward:
            return function(*args, **kwargs | {"training": False})
        if function in _RECURRENT:
            return function(*(0.0 if isinstance(a, float) else a for a in args))
        if function in _LIKES:
            return _LIKES[function](args[0].shape, generator=self._generator).to(args[0])
        if function is torch.randperm and kwargs.get("generator") is None:
            # As its correction does it, which comes before this on a device.
            keys = torch.randint(2**31 - 1, args, generator=self._generator)
            return keys.argsort().to(kwargs.get("device"), kwargs.get("dtype"))
        if function in _MAKERS and kwargs.get("generator") is None:
            device = kwargs.pop("device", None) or "cpu"
            return function(*args, **kwargs | {"generator": self._generator}).to(device)
        if function in _FILLERS:
            drawn = function(
                torch.empty(args[0].shape), *args[1:], generator=self._generator, **kwargs
            )
            return args[0].copy_(drawn)
        if function in (torch.bernoulli, _Tensor.bernoulli, _Tensor.bernoulli_):
            p = args[1] if len(args) > 1 else kwargs.get("p", args[0])
            drawn = torch.rand(args[0].shape, generator=self._generator).to(args[0].device) < p
            return args[0].copy_(drawn) if function is _Tensor.bernoulli_ else drawn.to(args[0])
        return function(*args, **kwargs)


def _without_dropout(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "dropout_p"}
