"""Compiling a graph into an executable, and running that with no Python in between."""

import threading
from collections.abc import Callable

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from xlatrain.backends.xla.graph import call_in_order, trace_shapes
from xlatrain.backends.xla.transfer import XLAC, device, placeholder
from xlatrain.trees import Tensors, Tree, flatten

# The first thread compiles and the rest find its executable in the cache. They must share
# it: XLA:CPU matches the replicas of a collective by executable.
COMPILING = threading.Lock()

# For each operand that SPMD has split: its place, and how.
_Splits = tuple[tuple[int, str], ...]


class Program:
    """`function`, compiled once for arguments shaped like `examples`.

    With `donate`, results reuse the memory of the first argument, which a call uses up.
    """

    def __init__(self, function: Callable[..., Tree], *examples: Tree, donate: bool = False):
        self.graph = trace_shapes(function, *examples)
        self.fingerprint = self.graph.fingerprint
        self._state_size = len(flatten(examples[0])[1])
        self._donated = self._state_size if donate else 0
        self._is_spmd = xr.is_spmd()
        # An executable would take shards of the right size for its own, however they were cut.
        self._executables: dict[_Splits, tuple[bytes, list[int]]] = {}
        self._executable(self.graph.operands(examples))

    def __call__(self, *arguments: Tree) -> Tree:
        operands = self.graph.operands(arguments, known=self._state_size)
        try:
            outputs = self._run(operands)
        except RuntimeError as error:
            if "Failed to get computation by hash" not in str(error):
                raise
            self._executables.clear()  # A traced step's many graphs pushed it out of the cache.
            outputs = self._run(operands)
        let_other_cores_run()
        return self.graph.results.fill(outputs)

    def _run(self, operands: Tensors) -> Tensors:
        key, order = self._executable(operands)
        return XLAC._run_cached_graph(key, [operands[i] for i in order])

    def _executable(self, operands: Tensors) -> tuple[bytes, list[int]]:
        """The cache key of the executable for these shardings, and its order of operands."""
        texts = XLAC._get_xla_sharding_specs(operands) if self._is_spmd else []
        splits = tuple((i, text) for i, text in enumerate(texts) if "devices" in text)
        if splits not in self._executables:
            self._executables[splits] = self._compile(operands, {i for i, _ in splits})
        return self._executables[splits]

    def _compile(self, examples: Tensors, split: set[int]) -> tuple[bytes, list[int]]:
        if split:  # A placeholder cannot be sharded, so these stand for themselves.
            wait()
        operands = [t if i in split else placeholder(t) for i, t in enumerate(examples)]
        for place, operand in zip(self.graph.places, operands, strict=True):
            XLAC._set_buffer_donation(operand, place <= self._donated)
        # Through one call, so that torch_xla keeps every input and output.
        outputs = call_in_order(self.graph, operands)
        position = {handle: i for i, handle in enumerate(XLAC._get_tensors_handle(operands))}
        _, taken = XLAC._get_tensors_xla_device_data_node(outputs, [])
        with COMPILING:
            XLAC._xla_set_enable_alias_with_buffer_donor_config(True)
            key = XLAC._get_graph_hash(outputs)
            XLAC._xla_warm_up_cache(outputs, [])
        for i in split:
            XLAC._set_buffer_donation(operands[i], False)
        return key, [position[handle] for handle in XLAC._get_tensors_handle(taken)]


def get_seed() -> int:
    return xm.get_rng_state()


def set_seed(seed: int) -> None:
    """Make lazy operations draw what a graph would draw from `seed`."""
    torch_xla.manual_seed(seed)


def wait() -> None:
    xm.wait_device_ops([] if xr.is_spmd() else xm.xla_real_devices([str(device())]))


def let_other_cores_run() -> None:
    # The next replay would wait for this one while holding the GIL, which the other CPU cores
    # need to reach the same collective. On a TPU, waiting here would leave the chip idle.
    if xr.device_type() == "CPU" and xr.world_size() > 1:
        wait()
