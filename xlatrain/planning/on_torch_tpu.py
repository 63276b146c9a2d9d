"""A plan's back end on TorchTPU, which compiles for XLA's CPU plugin."""

import os
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from xlatrain.backends.fx.graph import Graph, trace
from xlatrain.backends.protocols import Untraceable
from xlatrain.backends.torch_tpu.backend import TorchTpuBackend
from xlatrain.errors import InputError, RunError
from xlatrain.origins import users_line
from xlatrain.planning.cpu_counts import KEEPING_FP16, in_fp16
from xlatrain.planning.shapes_only import Exported
from xlatrain.tpu.compiler import Compiled
from xlatrain.tpu.runtimes import INTERNALS_MOVED
from xlatrain.trees import Tree, flatten, map_tensors


class TorchTpuShapes(TorchTpuBackend):
    """TorchTPU, except that a weight is a placeholder and compiling gives the memory.

    TorchTPU does not tell a program's memory, so XLA is asked to write its report into `reports`.
    """

    def __init__(self, reports: Path) -> None:
        super().__init__()
        self._reports = reports
        options = KEEPING_FP16 | {"xla_dump_to": reports, "xla_dump_hlo_module_re": "xlatrain"}
        for name, value in options.items():
            text = str(value).lower() if isinstance(value, bool) else value
            os.environ["XLA_FLAGS"] += f' --{name}="{text}"'
        if not self.compiles_whole_programs:
            raise InputError(f"A plan needs the whole step as one program, but {INTERNALS_MOVED}.")

    def rendezvous(self, tag: str) -> None:
        """A plan has one worker."""

    def upload(self, tree: Tree) -> Tree:
        return map_tensors(self.placeholder, tree)

    def download(self, tree: Tree) -> Tree:
        return map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), tree)

    def trace(self, function: Callable[..., Tree], *arguments: Tree) -> Graph:
        """A run would go on to call a function that needs values, but a plan has none."""
        try:
            return super().trace(function, *arguments)
        except Untraceable as stop:
            line = users_line(reversed(list(traceback.walk_tb(stop.__traceback__))))
            where = f"\n  at {line}" if line else ""
            raise InputError(f"This step cannot be planned: {stop}{where}") from None

    trace_shapes = trace

    def labelled(self, name: str, function: Callable[..., Tree], examples: Tree) -> None:
        """Only the TPU compiler's times need labels."""

    def compile(self, function: Callable[..., Tree], *examples: Tree, donate: bool = False) -> Any:
        assert self._lowering
        graph = trace(self, function, examples, is_pure=True)
        module = self._lowering.lower_whole(graph, len(flatten(examples[0])[1]) if donate else 0)
        pattern = "*memory-usage-report.txt"
        earlier = set(self._reports.glob(pattern))
        self._lowering.compile_text(in_fp16(module))
        texts = [report.read_text() for report in set(self._reports.glob(pattern)) - earlier]
        if len(texts) != 1 or not (found := re.search(r"Total bytes used: (\d+)", texts[0])):
            raise RunError("XLA's CPU plugin wrote no report of the step's memory.")
        return Exported(Compiled(int(found[1]), None, is_from_cpu=True))
