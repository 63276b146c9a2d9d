"""Finding the first operation whose result on the device is not PyTorch's.

The device runs first, and records each call's results and each tensor's gradient. The CPU then
follows, and goes on from the device's values after each comparison. So every operation gets the
same inputs on both sides, and rounding cannot pile up.
"""

import inspect
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xlatrain.origins import users_line
from xlatrain.trees import Tensors, tensors_in

# Two results may be this far apart, as a share of their length, and of that of what they came
# from: a sum can cancel to nothing but its rounding.
_OF_RESULT, _OF_SOURCE = 5e-4, 1e-5
# These may put equal values in any order.
_ORDERING = {"sort", "argsort", "topk", "kthvalue", "mode", "median", "nanmedian"}


class Call(NamedTuple):
    """Identifies a call on both sides, even where one makes calls that the other does not."""

    function: str
    module: str | None
    line: str | None
    occurrence: int

    def __str__(self) -> str:
        where = f", in {self.module}" if self.module else ""
        return f"{self.function}{where}" + (f"\n  at {self.line}" if self.line else "")


@dataclass(frozen=True)
class Difference:
    call: Call
    how: str


class Record(NamedTuple):
    """What the device found, in the order of the calls."""

    results: dict[Call, Tensors]
    # By the call that first took the tensor and its place there, one for each backward pass.
    gradients: dict[tuple[Call, int], Tensors]


class _Observer(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._modules = {
            id(module): f"{name or 'the model'} ({type(module).__name__})"
            for name, module in model.named_modules()
        }
        self._counts: Counter[Call] = Counter()
        # For each version of a tensor that has a gradient: itself, and the calls that took it.
        self._uses: dict[tuple[int, int], tuple[Tensor, list[Call]]] = {}
        self._hooks: list[Any] = []

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", str(function)), kwargs or {}
        if name in ("__get__", "__set__", "backward", "grad", "size", "dim", "numel"):
            return function(*args, **kwargs)
        call, inputs = self._identify(name), tensors_in((args, kwargs))
        for place, tensor in enumerate(inputs):
            if tensor.requires_grad:
                self._follow(tensor, call, place)
        self.before(inputs)
        result = function(*args, **kwargs)
        if outputs := (inputs[:1] if name == "__setitem__" else tensors_in(result)):
            self.after(call, outputs)
        return result

    def __exit__(self, *error: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        super().__exit__(*error)

    def before(self, inputs: Tensors) -> None:
        pass

    def after(self, call: Call, outputs: Tensors) -> None:
        raise NotImplementedError

    def on_gradient(self, key: tuple[Call, int], users: list[Call], gradient: Tensor) -> Any:
        raise NotImplementedError

    def _identify(self, function: str) -> Call:
        frames = list(traceback.walk_stack(inspect.currentframe()))
        owners = (f.f_locals.get("self") for f, _ in frames if f.f_code.co_name == "forward")
        module = next(filter(None, (self._modules.get(id(owner)) for owner in owners)), None)
        first = Call(function, module, users_line(frames), 0)
        self._counts[first] += 1
        return first._replace(occurrence=self._counts[first])

    def _follow(self, tensor: Tensor, call: Call, place: int) -> None:
        _, users = self._uses.setdefault((id(tensor), tensor._version), (tensor, []))
        if not users:
            observe = partial(self.on_gradient, (call, place), users)
            self._hooks.append(tensor.register_hook(lambda g: g if g is None else observe(g)))
        users.append(call)


class Recorder(_Observer):
    """Records each call's results and each input's gradient, in the pass on the device."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.record = Record({}, {})

    def after(self, call: Call, outputs: Tensors) -> None:
        self.record.results[call] = [output.detach().clone() for output in outputs]

    def on_gradient(self, key: tuple[Call, int], users: list[Call], gradient: Tensor) -> None:
        self.record.gradients.setdefault(key, []).append(gradient.detach().clone())


class Follower(_Observer):
    """Compares the same pass on the CPU with `record`, and keeps the first `difference`."""

    def __init__(self, model: nn.Module, record: Record) -> None:
        super().__init__(model)
        self.difference: Difference | None = None
        self._record = record
        calls = list(record.results)
        self._earlier = dict(zip(calls[1:], calls, strict=False))
        self._made: set[Call] = set()
        self._input_length = self._longest_gradient = 0.0
        self._generator = torch.get_rng_state()

    def before(self, inputs: Tensors) -> None:
        self._input_length = max((_length(t) for t in inputs if t.is_cpu), default=0.0)
        self._generator = torch.get_rng_state()

    def after(self, call: Call, outputs: Tensors) -> None:
        self._made.add(call)
        for ours, theirs in zip(outputs, self._record.results.get(call, ()), strict=False):
            is_free = "empty" in call.function or (
                call.function in _ORDERING and not ours.is_floating_point()
            )
            if not is_free and (how := _how_apart(theirs, ours, self._input_length)):
                self.difference = self.difference or self._blame(call, f"Its result {how}.")
            if ours.is_cpu and ours.shape == theirs.shape and 0 not in ours.stride():
                ours.data.copy_(theirs)

    def on_gradient(self, key: tuple[Call, int], users: list[Call], gradient: Tensor) -> Any:
        waiting = self._record.gradients.get(key)
        if not waiting or gradient.is_sparse:
            return None
        theirs = waiting.pop(0)
        self._longest_gradient = max(self._longest_gradient, _length(gradient))
        if not self.difference and (how := _how_apart(theirs, gradient, self._longest_gradient)):
            others = sorted({user.function for user in users[1:]} - {users[0].function})
            shared = f" That input also goes to {', '.join(others)}." if others else ""
            self.difference = Difference(users[0], f"The gradient of its input {how}.{shared}")
        if theirs.shape != gradient.shape:
            return None
        return gradient + (theirs - gradient).detach().nan_to_num()

    def _blame(self, call: Call, how: str) -> Difference:
        if not torch.equal(self._generator, torch.get_rng_state()):
            return Difference(call, "It draws random numbers that check cannot hold fixed.")
        earlier = self._earlier.get(call)
        if earlier is not None and earlier not in self._made:
            return Difference(earlier, "It is called on the device, and not on the CPU.")
        return Difference(call, how)


def _how_apart(found: Tensor, expected: Tensor, source_length: float) -> str | None:
    expected = expected.detach().cpu()
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype} {list(found.shape)}, not {expected.dtype} {list(expected.shape)}"
    unequal = (found != expected) & ~(found.isnan() & expected.isnan())
    if not unequal.any():
        return None
    found, values = found[unequal], expected[unequal]
    errors = (
        (found - values).abs() if found.is_complex() else (found.double() - values.double()).abs()
    )
    if found.is_floating_point() or found.is_complex():
        # Half precision rounds each result by more than fp32's whole allowance.
        share = max(_OF_RESULT, 4 * torch.finfo(found.dtype).eps)
        if errors.norm() <= share * _length(expected) + _OF_SOURCE * source_length:
            return None
    worst = errors.nan_to_num(torch.inf).argmax()
    return f"has {found[worst].item():.7g} where PyTorch's has {values[worst].item():.7g}"


def _length(tensor: Tensor) -> float:
    """The L2 norm of its finite values; 0 for integers, which pass no rounding on."""
    if tensor.is_sparse or not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    return float(tensor.detach().abs().nan_to_num(0, 0, 0).double().norm())
