"""`backend: torch`: graphs run by PyTorch itself, on the CPU. TorchTPU's back end builds on it."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TextIO, TypeVar

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_flatten, tree_unflatten

from xlatrain.backends import SpawnMode
from xlatrain.backends.fx import collectives, processes
from xlatrain.backends.fx.compiler import TorchCompiler
from xlatrain.backends.fx.graph import call
from xlatrain.backends.fx.sharding import ProcessSharding
from xlatrain.backends.protocols import Place
from xlatrain.sharding.shards import LocalShard
from xlatrain.tpu.environment import count_nodes
from xlatrain.trees import Tensors, shapes

T = TypeVar("T")
Result = TypeVar("Result")

_STOCK_OPTIMIZERS = ("adadelta", "adam", "adamax", "asgd", "nadam", "radam", "rmsprop", "rprop")
_MOST_BROADCAST_BYTES = 1024


class TorchBackend(TorchCompiler):
    lazy = threaded_cores = roll = None
    process_group = "gloo"

    def __init__(self) -> None:
        super().__init__()
        self.pod = self
        self.sharding = self.gathering = ProcessSharding(self)
        self._profile: torch.profiler.profile | None = None

    # Launcher.

    def spawn(self, map_fn: Callable[[int], None], mode: SpawnMode) -> None:
        if mode == "one core":
            processes.run_alone(map_fn, self.open)
        else:
            processes.run_each(map_fn, self.open, self.prepare_cores(), self.process_group)

    def prepare_cores(self) -> int:
        """Get ready to start a process for each core, and say how many this host has."""
        if count_nodes() == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        return int(os.environ["CPU_NUM_DEVICES"])

    def open(self) -> None:
        """Make this process a core."""
        torch.set_flush_denormal(True)  # As XLA does. Momentum decays into them, and they are slow.

    def cpu_threads(self) -> int:
        return max(1, torch.get_num_threads() * count_nodes() // collectives.world_size())

    def place(self) -> Place:
        count = collectives.world_size()
        return Place(dist.get_rank() if count > 1 else 0, count, count, "cpu")

    # Pod.

    def host_address(self) -> str:
        return os.environ["MASTER_ADDR"]

    def broadcast(self, payload: bytes) -> bytes:
        row = [len(payload), *payload.ljust(_MOST_BROADCAST_BYTES, b"\0")]
        (total,) = collectives.total(self.upload(torch.tensor(row, dtype=torch.int32)))
        length, *text = self.download(total).tolist()
        return bytes(text[:length])

    # Collectives.

    def optimizer_step(self, gradients: T, update: Callable[[T], Result]) -> Result:
        if not dist.is_initialized():
            return update(gradients)
        # A shard of a gradient is one of the cores' mean already.
        leaves, spec = tree_flatten(gradients, is_leaf=LocalShard.is_one)
        whole = list(filter(torch.is_tensor, leaves))
        means = iter(call(collectives.average, "average", whole, shapes(whole), True))
        leaves = [next(means) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        return update(tree_unflatten(leaves, spec))

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        # Not marked as a collective, which would keep it. All cores drop the same ones.
        return call(collectives.total, "total", [tensor], shapes([tensor]))[0]

    def without_collectives(self) -> AbstractContextManager[list[str]]:
        return collectives.skipped()

    def rendezvous(self, tag: str) -> None:
        self._all_gather(b"")

    def route_rendezvous(self, all_gather: Callable[[bytes], list[bytes]]) -> None:
        self._all_gather = all_gather

    def master_print(self, text: str, stream: TextIO) -> None:
        if self.place().ordinal == 0:
            print(text, file=stream, flush=True)

    # Profiler.

    def bytes_on_core(self, tensors: Tensors) -> int:
        return sum(tensor.nbytes for tensor in tensors)

    def device_memory(self) -> dict[str, int]:
        return {}

    def start_profile(self, folder: str) -> None:
        write = torch.profiler.tensorboard_trace_handler(folder, use_gzip=True)
        self._profile = torch.profiler.profile(on_trace_ready=write)
        self._profile.start()

    def stop_profile(self) -> None:
        assert self._profile
        self._profile.stop()


def allow_capturable_optimizers() -> None:
    """Let stock optimizers count their steps in a tensor on the CPU, as on any other device."""
    for name in _STOCK_OPTIMIZERS:
        module = sys.modules[f"torch.optim.{name}"]
        devices = [*module._get_capturable_supported_devices(), "cpu"]
        module._get_capturable_supported_devices = lambda *_, d=devices, **__: d  # type: ignore[attr-defined]
