"""A run's choice of attention, and when its cores give a kernel up. The back end runs the forms."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from xlatrain.backends import load_backend, loaded_op_fixes
from xlatrain.backends.attention.choice import SILENCE, in_step
from xlatrain.compiled.asserts import MISREAD_MASK, Asserts
from xlatrain.errors import InputError, first_line
from xlatrain.sharding.mesh import Mesh

T = TypeVar("T")
# Gives every worker's value, among those that must do the same.
HostAllGather = Callable[[Any], list[Any]]

FALLS_BACK = "Attention runs without its kernel"
_COST = "Only the rounding differs, but its memory grows with the square of the length."
# Among the refused kernels, this stands for all of them.
_EVERY_KERNEL = "every kernel"

_is_retraced = ContextVar("is_retraced", default=False)


class Attention:
    """A run's choice of `form`, as the recipe's `attention` names it.

    Under SPMD, `among_hosts` joins the workers that trace each program together.
    """

    def __init__(
        self,
        form: str,
        notice: Callable[[str], None],
        mesh: Mesh | None = None,
        among_hosts: HostAllGather = lambda value: [value],
    ) -> None:
        self.form, self._notice, self.mesh, self._among_hosts = form, notice, mesh, among_hosts
        self._has_traced_kernel = False
        self._tried: set[Hashable] = set()
        # The kernels that this core has given up, and those that all had at the last agreement.
        self._refused: set[Hashable] = set()
        self._agreed: set[Hashable] = set()
        self._told: set[str] = set()

    @property
    def _uses_kernel(self) -> bool:
        return self._has_traced_kernel and _EVERY_KERNEL not in self._refused

    def or_without_kernels(self, build: Callable[[], T], forget: Callable[[], None]) -> T:
        """Call `build`, which traces and compiles. If that fails with a kernel, do so without.

        `forget` drops the graphs that `build` would use again.
        """
        failure = None
        try:
            built = build()
        except (RuntimeError, ValueError) as error:  # torch_xla's compiler raises ValueError.
            if isinstance(error, InputError) or not self._uses_kernel:
                raise
            failure = error
        reasons = self._among_hosts(failure and first_line(failure)) if self._uses_kernel else []
        if (reason := next(filter(None, reasons), None)) is None:
            return built
        self._refused.add(_EVERY_KERNEL)
        forget()
        try:
            built = build()
        except (RuntimeError, ValueError) as error:  # So the kernel was not the cause.
            self._refused.discard(_EVERY_KERNEL)
            forget()
            raise (failure or error) from None
        self.tell(f"the step does not compile with it ({reason})", SILENCE)
        return built

    def agree(self, all_gather: HostAllGather) -> bool:
        """Give up each kernel that any core has refused. True, on all, if they must trace anew."""
        everyones = all_gather(self._refused)
        refused = set().union(*everyones)
        # A graph from before the compiler's refusal, which only some cores may hold, has a kernel.
        is_stale = _EVERY_KERNEL in refused - self._agreed or any(r != refused for r in everyones)
        if refused != self._refused:
            self.tell("another core has refused it", SILENCE)
        self._refused, self._agreed = refused, set(refused)
        return is_stale

    def obstacle(self, dropout: float) -> str | None:
        """What rules out either runtime's kernel."""
        if dropout:
            return "it has dropout"
        # Such a step is compiled as it runs, when it is too late to do without the kernel.
        if _is_retraced.get() and self.form != "splash":
            return "the step is not replayed"
        return None

    def accepts(self, kernel: Hashable, find_fault: Callable[[], str | None], advice: str) -> bool:
        """Whether `kernel` may be traced. Every host runs its trial, `find_fault`, once."""
        if self._refused & {kernel, _EVERY_KERNEL}:
            return False
        if kernel not in self._tried:
            faults = self._among_hosts(find_fault())
            self._tried.add(kernel)
            if fault := next(filter(None, faults), None):
                self._refused.add(kernel)
                self.tell(fault, advice)
                return False
        self._has_traced_kernel = True
        return True

    def tell(self, reason: str, advice: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            self._notice(f"{FALLS_BACK}, as {reason}. {_COST} {advice}")


_UNLESS_CHOSEN = Attention(
    "auto", lambda text: load_backend().master_print(f"Note: {text}", sys.stdout)
)


@contextmanager
def attending(attention: Attention | None, asserts: Asserts) -> Iterator[None]:
    """Give the back end this step's choice. With none, an enclosing step's choice holds."""
    outer = in_step.get()
    choice = attention or (outer[0] if outer else _UNLESS_CHOSEN)
    token = in_step.set((choice, partial(_check_mask, asserts)))
    try:
        yield
    finally:
        in_step.reset(token)


@contextmanager
def retracing() -> Iterator[None]:
    """Around a step that runs without a graph."""
    token = _is_retraced.set(True)
    try:
        yield
    finally:
        _is_retraced.reset(token)


def is_retracing() -> bool:
    return _is_retraced.get()


def may_meet_kernel(tensor: Tensor) -> bool:
    """Whether `tensor` belongs to a step whose attention kernel needs its masks' structure."""
    step, fixes = in_step.get(), loaded_op_fixes().get(tensor.device.type)
    return step is not None and fixes is not None and fixes.needs_mask_structure(step[0].form)


def _check_mask(asserts: Asserts, mask: Tensor, as_read: Tensor) -> None:
    """Have the device compare the mask with what the kernel was told of it."""
    differs = (mask != as_read).any().int()
    asserts[MISREAD_MASK] = torch.maximum(asserts.get(MISREAD_MASK, differs), differs)
