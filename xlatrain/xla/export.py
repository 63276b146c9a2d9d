"""Tracing on the CPU what one core of a TPU would trace."""

import os
from collections.abc import Callable

import torch
import torch_xla.runtime as xr

from xlatrain.tpu.compiler import Source
from xlatrain.trees import Tree, flatten
from xlatrain.xla.graph import call, trace_shapes
from xlatrain.xla.transfer import XLAC, placeholder, upload


def lower_as_on_a_tpu(cores: int) -> None:
    """From now on this process traces as one of `cores` TPU cores would. It must run nothing.

    torch_xla lowers gathers, scatters and resizing by the device's type. For SPMD's virtual
    device it takes that type from the environment, each time anew.
    """
    xr.use_spmd()
    upload(torch.zeros(1))  # The runtime starts here, on the CPU.
    os.putenv("PJRT_DEVICE", "TPU")  # Not os.environ, which would send Python to look for chips.
    xr._WORLD_SIZE = cores


def export(function: Callable[..., Tree], *examples: Tree, donate: bool = False) -> Source:
    """What `Program` would compile, given the same arguments."""
    graph = trace_shapes(function, *examples)
    operands = [placeholder(operand) for operand in graph.operands(examples, torch.tensor(0))]
    context = XLAC.lowering.LoweringContext("xlatrain")
    context.build(call(graph.computation, operands))
    donated = len(flatten(examples[0])[1]) if donate else 0
    given_up = (o for place, o in zip(graph.places, operands, strict=True) if 0 < place <= donated)
    return Source(context.hlo(), tuple(map(context.tensor_parameter_id, given_up)))
