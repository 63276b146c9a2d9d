"""The splash kernel as an operation of torch_xla, once it has passed its trial on this device."""

from dataclasses import dataclass
from functools import cache

import torch
import torch_xla.core.xla_builder as xb
from torch.utils._python_dispatch import _disable_current_modes

from xlatrain.backends.xla.graph import call
from xlatrain.backends.xla.lazy import uncounted_reads
from xlatrain.backends.xla.runtime import is_planning
from xlatrain.backends.xla.transfer import READING, download, upload
from xlatrain.errors import first_line
from xlatrain.tpu.splash import TOLERANCE, Splash, lower
from xlatrain.trees import Tensors


@dataclass(frozen=True)
class Loaded:
    """The two computations of `Lowered` that a step calls."""

    _forward: object
    _backward: object

    def forward(self, *inputs: torch.Tensor) -> Tensors:
        return call(self._forward, list(inputs))

    def backward(self, *inputs: torch.Tensor) -> Tensors:
        return call(self._backward, list(inputs))


def find_fault(splash: Splash) -> str | None:
    """Why the kernel cannot be used, if it cannot. It may be asked in a trace."""
    with READING:  # The first of a process's cores does the work.
        kernel = _load(splash)
    return kernel if isinstance(kernel, str) else None


def load(splash: Splash) -> Loaded:
    """The kernel, in which `find_fault` has found none."""
    kernel = _load(splash)
    assert isinstance(kernel, Loaded)
    return kernel


@cache
def _load(splash: Splash) -> Loaded | str:
    if isinstance(lowered := lower(splash), str):
        return lowered
    try:
        from xlatrain.backends.xla.rolling import hlo

        # Written anew, as a later jax numbers instructions past the 32 bits that torch_xla keeps.
        forward, backward, trial = (
            xb.computation_from_module_proto(f"splash_{name}", hlo.write(hlo.read(module)))
            for name, module in lowered._asdict().items()
        )
        error = 0.0 if is_planning() else _run(trial)
    except (
        ImportError,
        RuntimeError,
        ValueError,
    ) as failure:  # The compiler's refusal is a ValueError.
        return f"it does not compile ({first_line(failure)})"
    if error > TOLERANCE:
        return f"in its trial it differs from plain attention by {error:.0%}"
    return Loaded(forward, backward)


def _run(trial: object) -> float:
    with _disable_current_modes(), uncounted_reads():
        (error,) = call(trial, [upload(torch.zeros((), dtype=torch.int32))])
        return float(download(error))
