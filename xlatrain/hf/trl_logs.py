"""Deferring what a trainer's `compute_loss` reads only for its log, so that the step is replayed.

TRL's trainers log like this:

    count = self.accelerator.gather_for_metrics(mask.sum()).sum()
    total = self.accelerator.gather_for_metrics(entropy.sum()).sum()
    self._metrics[mode]["entropy"].append((total / count).item() if count > 0 else 0.0)

Here the step returns this core's `count` and `total`, and the rest becomes a formula. The host
works that out later, from the totals over all cores.
"""

import linecache
import math
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch

from xlatrain.compiled.capture.python_state import Slot, Wrapper
from xlatrain.errors import InputError
from xlatrain.hf.deferred_numbers import DeferringItems, as_tensor

_TOKENS = "_total_train_tokens"
_GUARDED_DIVISION = re.compile(r"/ (\w+)(\)\.item\(\))? if \1 > 0 else 0\.0\)?$")
_ONLY_FOR_LOGS = (
    "compute_loss gathers a tensor from all cores, and does more than log its sum or its mean. "
    "Log `self.accelerator.gather(x).mean().item()`, and compute the loss without gathering."
)

# A number, the name of a total, or (function, *formulas).
Formula = Any


class Entry(NamedTuple):
    """One list in a trainer's `_metrics`, and what a batch adds to it."""

    mode: str
    name: str
    formulas: list[Formula]
    replaces: bool


class DeferredLogs(Wrapper):
    """Keeps the logging of one trainer out of its step, and does it on the host afterwards."""

    def __init__(self, trainer: Any) -> None:
        self.__wrapped__ = trainer
        # By mode, which is "train" or "eval".
        self.entries: dict[str, list[Entry]] = {}

    @contextmanager
    def deferring(self) -> Iterator[dict[str, torch.Tensor]]:
        """Around `compute_loss`. Yields this core's terms of the totals that `record` needs."""
        trainer, terms = self.__wrapped__, _Terms()
        if not hasattr(trainer, "_metrics"):
            with DeferringItems():
                yield terms.by_name
            return
        metrics: Any = defaultdict(lambda: defaultdict(_Appended))
        with (
            _replacing(trainer, _metrics=metrics, **{_TOKENS: _Total(_TOKENS)}),
            _replacing(trainer.accelerator, gather=terms.gather, gather_for_metrics=terms.gather),
            DeferringItems(),
        ):
            yield terms.by_name
            tokens = getattr(trainer, _TOKENS).formula
        for mode, logged in metrics.items():
            entries = [
                Entry(mode, name, list(map(terms.formula, values)), type(values) is not _Appended)
                for name, values in logged.items()
            ]
            self.entries[mode] = [*entries, Entry(mode, _TOKENS, [tokens], replaces=True)]

    def record(self, mode: str, totals: Mapping[str, float]) -> None:
        """Log a batch as the trainer would have. `totals` are the terms, added up over cores."""
        record_entries(self.__wrapped__, self.entries.get(mode, []), totals)


def record_entries(trainer: Any, entries: list[Entry], totals: Mapping[str, float]) -> None:
    """`DeferredLogs.record`, for a trainer in another process."""
    known = {**totals, _TOKENS: getattr(trainer, _TOKENS, 0)}
    for mode, name, formulas, replaces in entries:
        values = [_work_out(formula, known) for formula in formulas]
        if name == _TOKENS:
            setattr(trainer, _TOKENS, values[0])
        elif replaces:
            trainer._metrics[mode][name] = values
        else:
            trainer._metrics[mode][name] += values


def _work_out(formula: Formula, totals: Mapping[str, float]) -> Any:
    if isinstance(formula, tuple):
        return formula[0](*(_work_out(part, totals) for part in formula[1:]))
    return totals[formula] if isinstance(formula, str) else formula


def _divide(top: float, bottom: float, by_zero: float = math.nan) -> float:
    return top / bottom if bottom else by_zero


class _Appended(list[Any]):
    """A list that the trainer appended to, and did not assign."""


class _OnlyForLogs:
    """A value that no core knows during the step."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(_ONLY_FOR_LOGS)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise InputError(_ONLY_FOR_LOGS)

    __bool__ = __float__ = __len__ = __getitem__ = __eq__ = __lt__ = __le__ = __ge__ = _refuse


def _arithmetic(function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: "_Total", other: Any) -> "_Total":
        if type(other) not in (_Total, int, float):
            self._refuse()
        pair = self.formula, getattr(other, "formula", other)
        return _Total((function, *(reversed(pair) if is_reflected else pair)))

    return method


@dataclass(eq=False)
class _Total(_OnlyForLogs):
    """A number that is computed from sums over all cores."""

    formula: Formula
    # What a division by it gives if it is zero.
    by_zero: float = math.nan

    def item(self) -> "_Total":
        return self

    def __truediv__(self, other: Any) -> "_Total":
        if isinstance(other, _Total):
            return _Total((_divide, self.formula, other.formula, other.by_zero))
        return self * (1 / other)

    def __gt__(self, _: Any) -> bool:
        """Take the one branch whose other side is known: `x / count if count > 0 else 0.0`."""
        caller = sys._getframe(1)
        line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
        if not _GUARDED_DIVISION.search(line):
            self._refuse()
        self.by_zero = 0.0
        return True

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, is_reflected=True)
    __floordiv__ = _arithmetic(operator.floordiv)


@dataclass
class _Terms:
    """What this core adds to each total."""

    by_name: dict[str, torch.Tensor] = field(default_factory=dict)

    def gather(self, tensor: Any) -> "_Gathered":
        return _Gathered(as_tensor(tensor), self)

    def total(self, tensor: torch.Tensor) -> _Total:
        name = f"trl/{len(self.by_name)}"
        self.by_name[name] = tensor.sum(dtype=torch.float32)
        return _Total(name if tensor.is_floating_point() else (round, name))

    def formula(self, logged: Any) -> Formula:
        """A value that was not gathered is logged as its mean over the cores."""
        return (logged if isinstance(logged, _Total) else self.gather(logged).mean()).formula


@dataclass(eq=False)
class _Gathered(_OnlyForLogs):
    """All cores' tensors, of which `own` is this core's."""

    own: torch.Tensor
    terms: _Terms

    def sum(self) -> _Total:
        return self.terms.total(self.own)

    def mean(self) -> _Total:
        return self.sum() / self.terms.total(torch.ones_like(self.own))

    def nanmean(self) -> _Total:
        is_known = ~self.own.isnan()
        return self.terms.total(self.own.where(is_known, 0)) / self.terms.total(is_known)


@contextmanager
def _replacing(owner: Any, **values: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            slot = Slot(name, vars(owner), name)
            stack.callback(slot.set, slot.get())
            slot.set(value)
        yield
