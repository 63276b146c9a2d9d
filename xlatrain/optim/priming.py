"""An optimizer's state before its first step, which a program needs as an input."""

import copy
from typing import Any

import torch

from xlatrain.errors import InputError
from xlatrain.optim.building import build_optimizer
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import Optimizer
from xlatrain.trees import map_tensors

# For each parameter's name, the optimizer's `state` entry.
Primed = dict[str, dict[str, Any]]

# Three steps on the CPU take little time and memory up to this many parameters.
_MOST_TRIED_WHOLE = 10**6
_MINIATURE_SIDES = (5, 7)


def initial_state(section: Optimizer, weights: dict[str, torch.Tensor]) -> Primed | None:
    """The optimizer state to start from, so that the first step is traced like any other.

    None if no such state exists.
    """
    if is_builtin(section.name) and not section.args:
        return _built_in_state(section, weights)
    is_large = sum(weight.numel() for weight in weights.values()) > _MOST_TRIED_WHOLE
    return (is_large and _constant_state(section, weights)) or _tried(section, weights)


def _built_in_state(section: Optimizer, weights: dict[str, torch.Tensor]) -> Primed:
    """Zeros, shaped by a step on the meta device. That is slow, so one weight of a kind steps."""
    kinds = {name: (w.shape, w.dtype, w.requires_grad) for name, w in weights.items()}
    samples = {kind: name for name, kind in kinds.items()}
    on_meta = {name: torch.empty_like(w, device="meta") for name, w in weights.items()}
    trial = _Trial(section, weights, on_meta)
    trial.weights = {name: trial.weights[name] for name in samples.values()}
    state = trial.step(None).state()
    return _zeroed({name: state[samples[kind]] for name, kind in kinds.items()})


def _constant_state(section: Optimizer, weights: dict[str, torch.Tensor]) -> Primed | None:
    """The state, if each tensor of it is filled with one number, found with no full-sized step.

    Trials on miniatures of the weights, in two sizes, give the numbers. A step on the meta device
    gives the shapes.
    """
    try:
        small, larger = (_tried(section, _miniatures(weights, side)) for side in _MINIATURE_SIDES)
        on_meta = {name: torch.empty_like(w, device="meta") for name, w in weights.items()}
        shaped = _Trial(section, weights, on_meta).noting().step(None).first_values
        if small is None or larger is None:
            return None
        if any(small[name].keys() != entry.keys() for name, entry in shaped.items()):
            return None
        return {
            name: {
                key: _filled(like, small[name][key], larger[name][key])
                for key, like in entry.items()
            }
            for name, entry in shaped.items()
        }
    except Exception:  # It needs the true shapes or values, or its state is not constant.
        return None


def _miniatures(weights: dict[str, torch.Tensor], side: int) -> dict[str, torch.Tensor]:
    miniatures: dict[str, torch.Tensor] = {}
    for name, weight in weights.items():
        # Random, as a bias of zeros would make a copy of the weights look like a constant.
        values = torch.randn(
            [min(size, side) for size in weight.shape],
            dtype=weight.dtype,
            generator=torch.Generator().manual_seed(side),
        )
        miniatures[name] = torch.nn.Parameter(values, weight.requires_grad)
        vars(miniatures[name]).update(vars(weight))
    return miniatures


def _filled(like: Any, *samples: Any) -> Any:
    """`like`, with the one value that all of `samples` hold. Raises ValueError if they differ."""
    if not isinstance(like, torch.Tensor):
        (value,) = {like, *samples}
        return value
    (value,) = torch.cat([sample.flatten() for sample in samples]).unique()
    return value.to(like.dtype).expand(like.shape)  # No memory.


def _tried(section: Optimizer, weights: dict[str, torch.Tensor]) -> Primed | None:
    # An optimizer makes its state during its first step. Note each value as it is first stored,
    # then check on other gradients that starting from those values changes nothing.
    noted = _Trial(section, weights, weights).noting().step(seed=0).first_values
    expected = _Trial(section, weights, weights).step(seed=1)
    for candidate in (noted, _zeroed(noted)):
        if _Trial(section, weights, weights).starting_from(candidate).step(seed=1).equals(expected):
            return candidate
    return None


def _zeroed(state: Primed) -> Primed:
    def zero(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return torch.zeros((), dtype=value.dtype, device="cpu").expand(value.shape)  # No memory.

    return {name: {key: zero(v) for key, v in entry.items()} for name, entry in state.items()}


class _Noting(dict[str, Any]):
    def __init__(self, first_values: dict[str, Any]) -> None:
        super().__init__(copy.deepcopy(first_values))
        self._first_values = first_values

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self._first_values:
            is_tensor = isinstance(value, torch.Tensor)
            self._first_values[key] = value.detach().clone() if is_tensor else copy.deepcopy(value)
        super().__setitem__(key, value)

    def setdefault(self, key: str, value: Any = None) -> Any:
        if key not in self:
            self[key] = value
        return self[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value


class _Trial:
    """The optimizer on a copy of the weights, away from the device."""

    def __init__(
        self, section: Optimizer, weights: dict[str, torch.Tensor], values: dict[str, torch.Tensor]
    ) -> None:
        self.weights: dict[str, torch.Tensor] = {
            name: torch.nn.Parameter(values[name].detach().clone(), weight.requires_grad)
            for name, weight in weights.items()
        }
        for name, weight in weights.items():
            vars(self.weights[name]).update(vars(weight))
        self.optimizer = build_optimizer(section, self.weights)
        self.first_values: Primed = {}

    def noting(self) -> "_Trial":
        for name, weight in self.weights.items():
            self.first_values[name] = copy.deepcopy(self.optimizer.state[weight])
            self.optimizer.state[weight] = _Noting(self.first_values[name])
        return self

    def starting_from(self, state: Primed) -> "_Trial":
        for name, weight in self.weights.items():
            self.optimizer.state[weight] = copy.deepcopy(map_tensors(torch.clone, state[name]))
        return self

    def step(self, seed: int | None) -> "_Trial":
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        for weight in self.weights.values():
            if weight.requires_grad:
                weight.grad = torch.empty_like(weight).normal_(generator=generator)
        torch.default_generator.manual_seed(seed or 0)
        try:
            self.optimizer.step()
        except Exception as error:
            if "closure" not in str(error).lower() and not self._steps_with_a_closure():
                raise
            raise InputError(
                f"optimizer: {type(self.optimizer).__name__} needs a closure, to compute the loss "
                "again, and a Trainer's optimizers get none. Write the passes out in a `step` of "
                "your own, around an optimizer such as sgd. Or keep this one in your own loop, "
                "where xlatrain.compile_step takes `optimizer.step(closure)`."
            ) from None
        return self

    def _steps_with_a_closure(self) -> bool:
        try:
            self.optimizer.step(lambda: torch.ones(()))  # type: ignore[arg-type, return-value]
        except Exception:
            return False
        return True

    def state(self) -> Primed:
        return {name: dict(self.optimizer.state[w]) for name, w in self.weights.items()}

    def equals(self, other: "_Trial") -> bool:
        try:
            torch.testing.assert_close(self.weights, other.weights)
            torch.testing.assert_close(self.state(), other.state())
        except (AssertionError, TypeError):
            return False
        return True
