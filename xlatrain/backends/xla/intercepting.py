"""The all-reduces that users' steps call themselves, as through `xm.optimizer_step`.

A trial of a step must start none, as no other core would join it. And CPU cores, which are
threads, can share an all-reduce only inside one executable that all of them start together.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr

from xlatrain.backends.protocols import Program
from xlatrain.backends.xla.collectives import route_rendezvous
from xlatrain.backends.xla.lazy import materialize, step_closures
from xlatrain.backends.xla.transfer import download, upload
from xlatrain.errors import InputError, RunError
from xlatrain.trees import Tensors

# The ordinals that reduce among themselves; none is all together.
_Groups = list[list[int]] | None
# (the kind of reduction, this core's tensors, the groups) -> the reduced tensors.
_Reduce = Callable[[str, Tensors, _Groups], Tensors]

_MOST_WAIT_SECONDS = 1800
_POOL = "XLA_THREAD_POOL_SIZE"
_ON_HOST: dict[str, Callable[..., torch.Tensor]] = {
    xm.REDUCE_SUM: torch.sum,
    xm.REDUCE_MUL: torch.prod,
    xm.REDUCE_MIN: torch.amin,
    xm.REDUCE_MAX: torch.amax,
    xm.REDUCE_AND: torch.all,
    xm.REDUCE_OR: torch.any,
}
_this_thread = threading.local()
_setting_up = threading.Lock()


@contextmanager
def without_collectives() -> Iterator[list[str]]:
    """Make this thread's all-reduces keep their own values, and list them."""
    calls: list[str] = []

    def skip(kind: str, tensors: Tensors, _: _Groups) -> Tensors:
        calls.append(kind)
        return tensors

    queued = [len(queue) for queue in step_closures()]
    try:
        with _reducing_with(skip):
            yield calls
    finally:  # Nor may a trial's closures run later.
        for queue, length in zip(step_closures(), queued, strict=True):
            del queue[length:]


def agree_on(program: Program) -> bool:
    """Whether to run `program`. A chip always may, and CPU cores only if all have the same."""
    if (threads := _cpu_threads()) is None:
        return True
    _require_pool(threads.count)
    agreed = set(threads.all_gather(program.fingerprint)) == {program.fingerprint}
    _this_thread.has_disagreed = not agreed
    return agreed


@contextmanager
def uncompiled_collectives() -> Iterator[None]:
    """Make CPU cores reduce on the host, as their graphs may differ."""
    if (threads := _cpu_threads()) is None:
        yield
        return

    def reduce(kind: str, tensors: Tensors, groups: _Groups) -> Tensors:
        if not getattr(_this_thread, "has_disagreed", False):
            threads.all_gather(None)  # Cores that have a program are waiting in `agree_on`.
            _this_thread.has_disagreed = True
        return threads.reduce(kind, tensors, groups)

    try:
        with _reducing_with(reduce):
            yield
    finally:
        _this_thread.has_disagreed = False


@contextmanager
def _reducing_with(reduce: _Reduce) -> Iterator[None]:
    with _setting_up:
        _intercept()
    outer, _this_thread.reduce = getattr(_this_thread, "reduce", None), reduce
    try:
        yield
    finally:
        _this_thread.reduce = outer


@cache
def _intercept() -> None:
    """Wrap `xm.all_reduce`, once. Outside `_reducing_with` it does what it always did."""
    original = xm.all_reduce

    @wraps(original)
    def all_reduce(
        reduce_type: str,
        inputs: Any,
        scale: float = 1.0,
        groups: _Groups = None,
        pin_layout: bool = True,
    ) -> Any:
        reduce = getattr(_this_thread, "reduce", None)
        if reduce is None or xr.world_size() == 1:
            return original(reduce_type, inputs, scale, groups, pin_layout)
        tensors = [inputs] if isinstance(inputs, torch.Tensor) else inputs
        results = [(t * scale).to(t.dtype) for t in reduce(reduce_type, tensors, groups)]
        if isinstance(inputs, torch.Tensor):
            return results[0]
        for tensor, result in zip(inputs, results, strict=True):
            tensor.copy_(result)
        return inputs

    xm.all_reduce = all_reduce


class _Threads:
    """The CPU cores of a user's own `xmp.spawn`."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._barrier = threading.Barrier(count, timeout=_MOST_WAIT_SECONDS)
        self._values: list[Any] = [None] * count

    def all_gather(self, value: Any) -> list[Any]:
        self._values[xr.local_ordinal()] = value
        self._wait()
        values = list(self._values)
        self._wait()
        return values

    def reduce(self, kind: str, tensors: Tensors, groups: _Groups) -> Tensors:
        materialize(tensors)
        everyones, me = self.all_gather(download(tensors)), xr.local_ordinal()
        mine = next((group for group in groups or () if me in group), range(self.count))
        by_tensor = zip(*(everyones[core] for core in mine), strict=True)
        return upload([_ON_HOST[kind](torch.stack(copies), 0) for copies in by_tensor])

    def _wait(self) -> None:
        try:
            self._barrier.wait()
        except threading.BrokenBarrierError:
            raise RunError("Another core never came to this step's all-reduce.") from None


def _cpu_threads() -> _Threads | None:
    with _setting_up:
        return _make_threads()


@cache
def _make_threads() -> _Threads | None:
    count = min(xr.addressable_device_count(), xr.world_size())
    if xr.device_type() != "CPU" or count == 1:
        return None
    threads = _Threads(count)
    route_rendezvous(threads.all_gather)  # So that `xm.mesh_reduce` works there too.
    return threads


def _require_pool(cores: int) -> None:
    """Each core's part of an all-reduce blocks a thread of a pool, sized at its first use."""
    if int(os.getenv(_POOL, os.cpu_count() or 1)) >= cores:
        return
    if met.metric_data("ExecuteTime"):
        raise InputError(f"{cores} CPU cores need {_POOL}={2 * cores}. Set it before xmp.spawn.")
    os.environ[_POOL] = str(2 * cores)
