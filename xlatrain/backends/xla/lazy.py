"""Lazy tensors outside a program: running their pending work, and counting what left the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

from xlatrain.backends.xla.compiler import COMPILING, let_other_cores_run
from xlatrain.backends.xla.transfer import READING, XLAC, device
from xlatrain.trees import Tensors

_uncounted: list[int] = []


def materialize(tensors: Tensors) -> None:
    """Run the lazy operations behind `tensors`, compiling them if they are new."""
    if not any(XLAC._check_tensor_need_materialization(tensors)):
        return
    with COMPILING:
        # With `sync_xla_data` it would donate buffers, which a user's copy may still share.
        XLAC._xla_sync_multi(tensors, [], wait=False, sync_xla_data=False)
    let_other_cores_run()


def materialize_all() -> None:
    with COMPILING:
        XLAC._xla_sync_live_tensors(str(device()), [], wait=False)


def host_reads() -> int:
    """How many times this process has read from a device, or has put off doing so."""
    return _transfers() - sum(_uncounted) + sum(map(len, step_closures()))


@contextmanager
def uncounted_reads() -> Iterator[None]:
    """Around reads in a trace on which no value of the step depends."""
    with READING:
        before = _transfers()
        try:
            yield
        finally:
            _uncounted.append(_transfers() - before)


def _transfers() -> int:
    return (met.metric_data("TransferFromDeviceTime") or (0,))[0]


def step_closures() -> list[list[Any]]:
    """This thread's queues of `xm.add_step_closure`, whose closures a replay would never add."""
    context = vars(xm._get_device_context())
    return [context.setdefault(name, []) for name in ("step_closures", "async_step_closures")]


def fallbacks() -> dict[str, int]:
    """How many times each operation that XLA cannot lower has run on the CPU."""
    names = set(met.executed_fallback_ops()) - {"aten::_local_scalar_dense"}
    return {name: met.counter_value(name) for name in names}
