"""Process-wide flags that are set for as long as any thread traces a step."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.distributions import Geometric, constraints
from torch.nn.modules import transformer

from xlatrain.backends import loaded_op_fixes
from xlatrain.backends.fixes.kernels import Flag
from xlatrain.compiled.ops import autocast, grad_scaler
from xlatrain.compiled.transforms.attention import huggingface
from xlatrain.compiled.transforms.attention.choosing import may_meet_kernel

_lock = threading.Lock()
# A thread is listed once for each time that it has entered.
_tracers: list[int] = []
_before: dict[tuple[Any, str], Any] = {}


@contextmanager
def tracing_flags() -> Iterator[None]:
    with _lock:
        _tracers.append(threading.get_ident())
        for owner, name, value in _flags():
            if (owner, name) not in _before:
                _before[owner, name] = getattr(owner, name)
                setattr(owner, name, value)
    try:
        yield
    finally:
        with _lock:
            _tracers.remove(threading.get_ident())
            while _before and not _tracers:
                (owner, name), value = _before.popitem()
                setattr(owner, name, value)


def is_tracing() -> bool:
    return threading.get_ident() in _tracers


def _flags() -> Iterator[Flag]:
    # The checks of torch.distributions become device-side asserts. These would read tensors on the
    # host, or hold the device's rounding to the CPU's.
    yield Geometric, "_validate_args", False
    yield type(constraints.simplex), "check", lambda _, value: (value >= 0).all(-1)
    for name in ("symmetric", "positive_semidefinite", "positive_definite", "corr_cholesky"):
        yield type(getattr(constraints, name)), "check", lambda _, m: (m == m).all(-1).all(-1)
    # Each of these two stops a check that reads tensors on the host.
    yield torch.backends.mha, "_is_fastpath_enabled", False
    yield transformer, "_detect_is_causal_mask", lambda _, is_causal=None, *__: bool(is_causal)
    if "transformers" in sys.modules:
        # So does this. It would also drop a mask that happens to be all ones, for every replay.
        yield torch.compiler, "_is_compiling_flag", True
        yield from huggingface.tracing_flags(may_meet_kernel)
    if dpo := sys.modules.get("trl.trainer.dpo_trainer"):
        # It adds a hook to the model at each call, only to avoid a warning under `no_grad`.
        yield dpo, "disable_gradient_checkpointing", lambda *_: nullcontext()
    yield from autocast.tracing_flags()
    yield from grad_scaler.tracing_flags()
    yield torch._C, "_InferenceMode", _inference_mode
    for fixes in loaded_op_fixes().values():
        yield from fixes.tracing_flags(is_tracing)


def _inference_mode(mode: bool, real: Any = torch._C._InferenceMode) -> Any:
    """In a step it is `no_grad`: the real one would skip the fixed kernels."""
    return torch.set_grad_enabled(not mode) if is_tracing() else real(mode)
