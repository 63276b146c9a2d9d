"""Tracing on the CPU what one core of a TPU would trace."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch_xla.runtime as xr

from xlatrain.backends.xla.graph import call_in_order, trace_shapes
from xlatrain.backends.xla.runtime import PLANNING, prepare_process
from xlatrain.backends.xla.transfer import XLAC, placeholder, upload
from xlatrain.tpu.compiler import HloProgram
from xlatrain.trees import Tree, flatten


def trace_as_one_of(replicas: int) -> None:
    """From now on this process traces as one of so many would. It must run nothing."""
    prepare_process()
    xr.use_spmd()
    upload(torch.zeros(1))  # The runtime starts here, on the CPU.
    xr._WORLD_SIZE = replicas


def lower_as_on_a_tpu(replicas: int) -> None:
    """As `trace_as_one_of`, and for the TPU compiler.

    torch_xla lowers gathers, scatters and resizing by the device's type. For SPMD's virtual
    device it takes that type from the environment, each time anew.
    """
    trace_as_one_of(replicas)
    os.putenv("PJRT_DEVICE", "TPU")  # Not os.environ, which would send Python to look for chips.
    os.environ[PLANNING] = "1"


@contextmanager
def keeping_scopes() -> Iterator[None]:
    """Operations that are traced and lowered in here carry the names of the scopes around them."""
    before = XLAC._get_ir_debug()
    XLAC._set_ir_debug(True)
    try:
        yield
    finally:
        XLAC._set_ir_debug(before)


@contextmanager
def scope(name: str) -> Iterator[None]:
    """It must end on the thread that began it."""
    pushed = XLAC.profiler.scope_pusher(name)
    try:
        yield
    finally:
        del pushed


def export(
    function: Callable[..., Tree],
    *examples: Tree,
    donate: bool = False,
    splits: Mapping[int, str] | None = None,
) -> HloProgram:
    """What `Program` would compile, given the same arguments.

    Under SPMD, `splits` gives the sharding of each that is split, by the tensor's `id`.
    """
    graph = trace_shapes(function, *examples)
    given = graph.operands(examples, torch.tensor(0))
    operands = [placeholder(tensor) for tensor in given]
    context = XLAC.lowering.LoweringContext("xlatrain")
    context.build(call_in_order(graph, operands))
    donated = len(flatten(examples[0])[1]) if donate else 0
    numbers = [context.tensor_parameter_id(operand) for operand in operands]
    given_up = (n for n, place in zip(numbers, graph.places, strict=True) if 0 < place <= donated)
    shardings = None
    if splits is not None:
        shardings = {
            n: splits[id(t)] for n, t in zip(numbers, given, strict=True) if id(t) in splits
        }
    return HloProgram(context.hlo(), tuple(given_up), shardings)
