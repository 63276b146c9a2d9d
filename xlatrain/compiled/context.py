"""`step_context()`: the rewrites under which a step's forward and backward passes run.

To add one, write a function of a `Call`, and give it a row in `REWRITES`:

    def exact_gelu(call: Call) -> Any:
        call.kwargs["approximate"] = "none"
        return call.proceed()

    Rewrite("exact_gelu", exact_gelu, {F.gelu}),

Rewrites see the calls that Python makes. An operation that autograd or PyTorch's C++ also calls is
fixed instead by a kernel in the back end's `op_fixes.py`, which stays registered for good.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from xlatrain.backends import loaded_op_fixes
from xlatrain.backends.protocols import Compiler
from xlatrain.compiled.ops import corrections, cpu_tensors, devices, grad_scaler, selections
from xlatrain.compiled.ops.flags import tracing_flags
from xlatrain.compiled.rewrite import Call, Handler, Rewrite, Step, current_step
from xlatrain.compiled.transforms import checkpointing
from xlatrain.compiled.transforms.attention.choosing import Attention, attending
from xlatrain.compiled.transforms.attention.tracking import RULES
from xlatrain.compiled.transforms.chunked_loss.tracking import ChunkedLoss

# A call passes through these from the top down, and its result comes back up.
REWRITES = [
    Rewrite("checkpoint", around=checkpointing.as_remat),
    Rewrite("tracing_flags", around=lambda _: tracing_flags()),
    Rewrite("attention", around=lambda step: attending(step.attention, step.asserts)),
    Rewrite("device_checks", devices.check_devices),
    Rewrite("masked_reduction", selections.masked_reduction, {torch.Tensor.__getitem__}),
    Rewrite("cpu_tensors", cpu_tensors.CpuTensors, around=cpu_tensors.noting_the_generator),
    Rewrite("grad_scaler", grad_scaler.in_plain_operations, grad_scaler.KERNELS),
    Rewrite("parameter_data", corrections.parameter_data, corrections.DATA_ACCESSORS),
    Rewrite("value_checks", corrections.check_values),
    Rewrite("dense_embedding", corrections.dense_embedding, {F.embedding}),
    Rewrite("mask_structure", corrections.track_mask, RULES),
    Rewrite("function_fixes", corrections.fix_function, corrections.FixedFunctions()),
    # Last, so that the labels of a loss that it takes over have been checked.
    Rewrite("chunked_loss", ChunkedLoss),
]


@contextmanager
def step_context(
    backend: Compiler | None,
    attention: Attention | None = None,
    batch_shards: int = 1,
    without: Collection[str] = (),
) -> Iterator[Step]:
    """Apply `REWRITES`, but for those named in `without`, to this thread's torch calls.

    `backend` is None for a step that no compiler will see, such as a trial on the host.
    `batch_shards` is the number of cores that one batch is split over, under SPMD.
    Contexts can be nested, and many threads can each be in one.
    """
    names = [rewrite.name for rewrite in REWRITES]
    if unknown := sorted(set(without) - set(names)):
        raise ValueError(f"There is no rewrite named {unknown[0]!r}. They are: {', '.join(names)}.")
    rewrites = [rewrite for rewrite in REWRITES if rewrite.name not in without]
    reenter = partial(step_context, backend, attention, batch_shards, without)
    step = Step(backend, attention, batch_shards, reenter)
    for fixes in loaded_op_fixes().values():
        fixes.register_kernels()
    with ExitStack() as stack:
        stack.callback(current_step.reset, current_step.set(step))
        stack.callback(setattr, step, "has_ended", True)
        # Autograd's threads number their nodes apart, so each trace would add up gradients of
        # gradients in another order. And a device loaded after the first backward() has no thread.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for rewrite in rewrites:
            if rewrite.around:
                stack.enter_context(rewrite.around(step))
        with _Interceptor(step, rewrites):
            yield step


class _Interceptor(TorchFunctionMode):
    """Sends each torch call through the handlers that asked for its function."""

    def __init__(self, step: Step, rewrites: list[Rewrite]) -> None:
        super().__init__()
        self._step = step
        self._handlers = [
            (r.functions, r.on_call() if isinstance(r.on_call, type) else r.on_call)
            for r in rewrites
            if r.on_call
        ]
        self._chains: dict[Callable[..., Any], list[Handler]] = {}

    def for_second_run(self) -> AbstractContextManager[Step]:
        return self._step.reenter()

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (chain := self._chains.get(function)) is None:
            chain = [h for wanted, h in self._handlers if wanted is None or function in wanted]
            self._chains[function] = chain
        return Call(function, args, kwargs or {}, self._step, iter(chain)).proceed()
