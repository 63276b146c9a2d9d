"""`backend: torch_tpu`: graphs compiled by TorchTPU, for a chip or for XLA's CPU plugin."""

import io
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, redirect_stderr, redirect_stdout
from contextvars import Context
from dataclasses import replace
from functools import cache, cached_property, partial
from types import ModuleType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch._ops import OpOverload

from xlatrain.backends.fx.backend import TorchBackend
from xlatrain.backends.fx.compiler import Executable
from xlatrain.backends.fx.graph import Graph, call, recorder
from xlatrain.backends.fx.partitioning import Barrier
from xlatrain.backends.fx.recorder import as_buffer
from xlatrain.backends.protocols import Place, Untraceable
from xlatrain.backends.torch_tpu import cpu_plugin
from xlatrain.errors import InputError, first_line
from xlatrain.tpu.chips import find_chips
from xlatrain.tpu.environment import AUTOLOAD, count_nodes
from xlatrain.tpu.runtimes import INTERNALS_MOVED
from xlatrain.trees import Tensors, shapes

T = TypeVar("T")

# Set it to compile through `torch.compile` alone, as with a TorchTPU whose internals have moved.
PUBLIC_ONLY = "XLATRAIN_TORCH_TPU_PUBLIC_API"

_PUBLIC_ROUTE = (
    "Each part of a step is compiled with torch.compile, which is right, but is slower and needs "
    'more memory. To avoid that, upgrade xlatrain, or run: pip install "torch-tpu==0.2.0"'
)
_LAUNCH_SETTINGS = ("TORCH_TPU_", "NNODES", "MASTER_")
_PRINT_LAUNCH_ENVIRONMENT = (
    "import json, os, torch; torch.tpu.distributed.set_tpu_launch_env(); "
    "print(json.dumps(dict(os.environ)))"
)


class TorchTpuBackend(TorchBackend):
    """Compiles whole programs through TorchTPU's internals, or else each graph by itself."""

    process_group = "tpu_dist"

    def __init__(self) -> None:
        super().__init__()
        self._is_simulated = os.getenv("PJRT_DEVICE") == "CPU" or not find_chips()
        self.is_slow_to_convolve_in_a_loop = self._is_simulated
        self._compiled: WeakKeyDictionary[Graph, Callable[..., Tensors]] = WeakKeyDictionary()

    def prepare_cores(self) -> int:
        if self._is_simulated:
            return 1
        # In another process, as one that has loaded TorchTPU cannot fork.
        command = [sys.executable, "-P", "-c", _PRINT_LAUNCH_ENVIRONMENT]
        done = subprocess.run(
            command, env=os.environ | {AUTOLOAD: "1"}, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
        found = json.loads(done.stdout.splitlines()[-1])
        os.environ.update({k: v for k, v in found.items() if k.startswith(_LAUNCH_SETTINGS)})
        return len(found["TORCH_TPU_SLICEBUILDER_ADDRESSES"].split(",")) // count_nodes()

    def open(self) -> None:
        _ = self._lowering

    def cpu_threads(self) -> int:
        """The host's part of a step is small, and OpenMP's idle threads would slow the runtime."""
        return 1

    def place(self) -> Place:
        return replace(super().place(), device="cpu" if self._is_simulated else "tpu")

    def set_matmul_precision(self, precision: str) -> None:
        if precision != "default":
            torch.set_float32_matmul_precision(precision)

    def device(self) -> torch.device:
        return self._device

    @cached_property
    def _device(self) -> torch.device:
        warnings.filterwarnings("ignore", "<TorchTpu/(ApiStage|Performance/TcMalloc)")
        if not hasattr(torch, "tpu"):
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                self._load()
        return torch.zeros(()).to("tpu").device  # The first transfer starts the runtime.

    def _load(self) -> None:
        if not self._is_simulated:
            from torch_tpu import _loader

            _loader.load()  # What `import torch` does, but for AUTOLOAD.
        elif "torch_tpu" in sys.modules:
            raise InputError(f"To simulate TorchTPU, set {AUTOLOAD}=0 before torch is imported.")
        else:
            cpu_plugin.load_torch_tpu()
        if not hasattr(torch, "tpu"):
            raise RuntimeError("TorchTPU found no chip that it can open under /dev/vfio")

    @cached_property
    def _lowering(self) -> ModuleType | None:
        """The module that uses TorchTPU's internals, if they work as it expects."""
        self.device()
        try:
            from xlatrain.backends.torch_tpu import compiler as lowering

            lowering.prepare_eager_mode()
            if os.getenv(PUBLIC_ONLY):
                return None
            outside_any_trace(partial(_try_internals, lowering))
        except (Exception, Untraceable) as error:
            reason = f"{type(error).__name__}: {first_line(error)}"
            if os.getenv("RANK", "0") == "0" and not os.getenv(PUBLIC_ONLY):
                print(f"Note: {INTERNALS_MOVED} ({reason}). {_PUBLIC_ROUTE}", flush=True)
            return None
        return lowering

    @property
    def compiles_whole_programs(self) -> bool:
        return self._lowering is not None

    def can_compile(self, operation: OpOverload, args: Any, kwargs: Any) -> bool:
        if _hides_its_gradient(operation):
            return False
        return self._lowering is None or self._lowering.can_lower(operation, args, kwargs)

    def barrier(self, tensors: Tensors) -> Tensors:
        if not (self._lowering and recorder()):
            return super().barrier(tensors)
        tie = self._lowering.barrier
        return call(tie, "barrier", tensors, shapes(tensors))

    def compilers_barrier(self) -> Barrier | None:
        return self._lowering.barrier if self._lowering else None

    def build(self, graph: Graph, donated: int) -> Executable:
        if self._lowering is None:
            return super().build(graph, donated)
        return self._lowering.compile_whole(graph, donated)

    def function_of(self, graph: Graph) -> Callable[..., Tensors]:
        if self._lowering or graph.calls_others:
            return super().function_of(graph)
        if graph not in self._compiled:
            options: dict[str, Any] = {"backend": "tpu", "fullgraph": True, "dynamic": False}
            self._compiled[graph] = torch.compile(graph.module.forward, **options)
        compiled = self._compiled[graph]
        return lambda *operands: compiled(*map(as_buffer, operands))

    def seeded(self, seed: torch.Tensor) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._lowering.seeded(seed) if self._lowering else super().seeded(seed)

    def run_loop(self, body: Graph, bounds: torch.Tensor, *tensors: Tensors) -> Tensors:
        if self._lowering is None:
            return super().run_loop(body, bounds, *tensors)
        return self._lowering.while_loop(body, bounds, *tensors)

    def run_while(self, body: Graph, carry: Tensors, fixed: Tensors) -> Tensors:
        if self._lowering is None:
            return super().run_while(body, carry, fixed)
        return self._lowering.repeat_while(body, carry, fixed)

    def generator(self) -> torch.Generator:
        index = self.device().index  # This loads `torch.tpu`.
        return torch.tpu.default_generators[index]  # type: ignore[attr-defined]

    def get_seed(self) -> int:
        # `initial_seed` fails on one of 64 bits, as that of an unseeded process may be.
        return int(self.generator().get_state().view(torch.int64)[0]) % 2**64

    def set_seed(self, seed: int) -> None:
        self.open()  # An uncompiled step follows, perhaps before anything has set eager mode up.
        super().set_seed(seed)

    def wait(self) -> None:
        torch.accelerator.synchronize()

    def device_memory(self) -> dict[str, int]:
        if self._is_simulated:
            return {}
        limit = torch.tpu.get_device_properties().total_memory  # type: ignore[attr-defined]
        return {
            "device_memory_bytes": torch.accelerator.memory_allocated(),
            "device_peak_bytes": torch.accelerator.max_memory_allocated(),
            "device_limit_bytes": limit,
        }


def outside_any_trace(function: Callable[[], T]) -> T:
    """Call `function` on a new thread, as PyTorch keeps its modes for each thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(Context().run, function).result()


def _try_internals(lowering: ModuleType) -> None:
    """Run a small program with a loop, a seed, a barrier and a donated input. Check its sum."""
    backend = TorchTpuBackend()  # Of its own, so that the run's count of compiles leaves it out.
    backend._lowering = lowering
    rows = torch.tensor([[1.0], [2.0], [4.0]]), torch.arange(3)
    given = backend.upload((torch.zeros(1), rows, torch.tensor([1, 3], dtype=torch.int32)))
    same = backend.trace(lambda x: backend.barrier([x + torch.rand_like(x).floor()])[0], given[0])

    def add(total: torch.Tensor, row: Tensors) -> tuple[torch.Tensor, None]:
        return same(total + row[0], seed=row[1]), None

    program = backend.compile(partial(backend.while_loop, add), *given, donate=True)
    if (total := program(*given)[0].item()) != 6:
        raise RuntimeError(f"a loop added 2 and 4 up to {total}")


@cache
def _hides_its_gradient(operation: OpOverload) -> bool:
    """Whether only TorchTPU's own kernel differentiates it. A trace never runs that kernel."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operation.name())
    is_replaced = has_kernel("CompositeImplicitAutograd") and has_kernel("PrivateUse1")
    return is_replaced and not (has_kernel("Autograd") or has_kernel("AutogradPrivateUse1"))
