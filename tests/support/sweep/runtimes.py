"""The runtimes that can be swept. Each is made before the sweep forks, and opens no device then."""

import os

import torch
from torch.utils._pytree import tree_map_only

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# LLVM's optimizations take most of the time, and XLA's own passes still run.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_enable_fast_min_max=false "  # As in a run.
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
)


class TorchXla:
    """Operations are recorded as they are called, and `download` compiles them as one program."""

    device = "xla"

    def __init__(self):
        os.environ |= {"PJRT_DEVICE": "CPU", "XLA_COMPILATION_CACHE_SIZE": "32"}
        import torch_xla
        import torch_xla.debug.metrics

        self._native, self._metrics = torch_xla._XLAC, torch_xla.debug.metrics

    def upload(self, tree):
        return tree_map_only(torch.Tensor, self._upload, tree)

    def _upload(self, tensor):
        return self._native._xla_tensors_from_aten([tensor], ["xla:0"])[0]

    def download(self, tensors):
        on_device = [tensor.detach() for tensor in tensors if not tensor.is_cpu]
        fetched = iter(self._native._xla_get_cpu_tensors(on_device))
        return [tensor.detach() if tensor.is_cpu else next(fetched) for tensor in tensors]

    def has_left_device(self):
        """Since it was last asked. This is the count from which a step's note comes."""
        reads = self._metrics.metric_data("TransferFromDeviceTime")
        self._metrics.clear_metrics()
        return bool(reads)


RUNTIMES = {"torch_xla": TorchXla}
