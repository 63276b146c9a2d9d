"""An optimizer's settings, such as its learning rate, as inputs of a compiled step."""

import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from xlatrain.backends.protocols import Uploader

_Tensor = torch.Tensor
_SCALED = {
    **dict.fromkeys((_Tensor.add, _Tensor.add_, _Tensor.sub, _Tensor.sub_), "alpha"),
    **dict.fromkeys((torch.add, torch.sub), "alpha"),
    **dict.fromkeys((_Tensor.addcmul, _Tensor.addcmul_, torch.addcmul), "value"),
    **dict.fromkeys((_Tensor.addcdiv, _Tensor.addcdiv_, torch.addcdiv), "value"),
}
# On a device Adam divides by its rate, and at 0 it would make NaN of each weight with no gradient.
_LEAST_RATE = 1e-30
_UNSCALES = "_step_supports_amp_scaling"
_ABOVE_ZERO = (_Tensor.ne, _Tensor.__ne__, _Tensor.gt, _Tensor.__gt__)


@dataclass(frozen=True)
class Setting:
    """A number in one of the optimizer's groups; `index` is its place in a pair such as betas."""

    group: int
    key: str
    index: int | None = None

    def get(self, groups: list[dict[str, Any]]) -> Any:
        value = groups[self.group][self.key]
        return value if self.index is None else value[self.index]

    def as_input(self, values: Any) -> Any:
        """What a step is given for a value of this setting, or for an array of them."""
        return values + _LEAST_RATE * (values == 0) if self.key == "lr" else values

    def set(self, groups: list[dict[str, Any]], value: Any) -> None:
        group = groups[self.group]
        if self.index is not None:
            value = tuple(value if i == self.index else v for i, v in enumerate(group[self.key]))
        group[self.key] = value


def settings_in(groups: list[dict[str, Any]]) -> list[Setting]:
    """Every number in the groups, be it Python's, NumPy's or a tensor."""
    settings = []
    for i, group in enumerate(groups):
        for key, value in group.items():
            if _is_number(value):
                settings.append(Setting(i, key))
            elif key != "params" and isinstance(value, tuple | list):
                settings += [Setting(i, key, j) for j, item in enumerate(value) if _is_number(item)]
    return settings


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


@contextmanager
def applied(groups: list[dict[str, Any]], values: Mapping[Setting, Any]) -> Iterator[None]:
    """Set `values` inside the block. One that the step replaces stays, for the checks to see."""
    before = {setting: setting.get(groups) for setting in values}
    for setting, value in values.items():
        setting.set(groups, value)
    try:
        yield
    finally:
        for setting, value in values.items():
            if setting.get(groups) is value:
                setting.set(groups, before[setting])


def traceable_flags(groups: list[dict[str, Any]]) -> dict[Setting, bool]:
    """What makes a stock optimizer keep its step count on the device, and use plain operations."""
    flags = {"capturable": True, "foreach": False, "fused": False}
    return {
        Setting(i, key): flag
        for i, group in enumerate(groups)
        for key, flag in flags.items()
        if key in group
    }


class TensorSettings(TorchFunctionMode):
    """Lets an optimizer that was written for Python numbers take its settings as tensors.

    `positive` are those known to be above zero, so that `if momentum != 0` needs no value.
    """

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


class LiveSettings:
    """Reads the `param_groups` of a user's optimizers at each call.

    Learning rates are always inputs, and any other number becomes one once it has changed. The
    rest stay frozen, as optimizers branch on them; so does a zero.
    """

    def __init__(self, backend: Uploader) -> None:
        self._backend = backend
        self._seen: list[list[tuple[str, Any]]] | None = None
        self._first: dict[Setting, float] = {}
        self._varying: set[Setting] = set()
        self._fed: list[Setting] = []
        self._reading: tuple[Hashable, torch.Tensor | None] = (None, None)

    def read(self, optimizers: list[Optimizer]) -> tuple[Hashable, torch.Tensor | None]:
        """A key for what is frozen, and the other settings on the device."""
        groups = _groups_of(optimizers)
        seen = [[(k, _plain(v)) for k, v in group.items() if k != "params"] for group in groups]
        if seen != self._seen:
            self._seen, copies = seen, [dict(items) for items in seen]
            values = {setting: setting.get(copies) for setting in settings_in(copies)}
            self._varying |= {s for s, v in values.items() if self._first.setdefault(s, v) != v}
            self._fed = [
                s for s, v in values.items() if s.key == "lr" or (s in self._varying and v > 0)
            ]
            for setting in self._fed:
                setting.set(copies, "an input")
            fed = torch.tensor([s.as_input(values[s]) for s in self._fed], dtype=torch.float32)
            self._reading = repr(copies), self._backend.upload(fed) if self._fed else None
        return self._reading

    @contextmanager
    def bound(self, optimizers: list[Optimizer], fed: torch.Tensor | None) -> Iterator[None]:
        """Put a trace's input, shaped like the last reading, into the optimizers."""
        groups = _groups_of(optimizers)
        values = dict(zip(self._fed, () if fed is None else fed.unbind(), strict=True))
        positive = (value for setting, value in values.items() if setting.key != "lr")
        flags = traceable_flags(groups)
        with applied(groups, {**flags, **values}), _unfused(optimizers), TensorSettings(positive):
            yield


@contextmanager
def _unfused(optimizers: list[Optimizer]) -> Iterator[None]:
    """Have a GradScaler unscale the gradients itself, which it leaves to a fused optimizer."""
    fused = [vars(o) for o in optimizers if vars(o).get(_UNSCALES)]
    for attributes in fused:
        attributes[_UNSCALES] = False
    try:
        yield
    finally:
        for attributes in fused:
            attributes[_UNSCALES] = True


def _groups_of(optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    """The distinct parameter groups. A wrapper such as Lookahead shares its inner optimizer's."""
    return list({id(group): group for o in optimizers for group in o.param_groups}.values())


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return float(value) if isinstance(value, torch.Tensor) and value.numel() == 1 else value
