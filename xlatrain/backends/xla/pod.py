"""How the hosts of a pod, which at first know only their chips, find each other."""

import os

import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla._internal import tpu

from xlatrain.backends.xla.sharding import cores_of_process
from xlatrain.backends.xla.transfer import XLAC, download

# Kept from before `route_rendezvous` replaces it.
_device_rendezvous = xm.xla_rendezvous
_MOST_BROADCAST_BYTES = 1024


def host_address() -> str:
    """How a pod's other hosts reach this one. Only on a TPU: it may ask the metadata server."""
    # From the environment, `tpu.worker_id` would by now give this process's number in the pod.
    worker = os.environ["TPU_WORKER_ID"] if os.getenv("TPU_SKIP_MDS_QUERY") else tpu.worker_id()
    return tpu.get_worker_ips()[int(worker)]


def broadcast(payload: bytes) -> bytes:
    """All-gather the workers' payloads through the chips, and give the one that is not empty."""
    if not xr.is_spmd():
        return max(_device_rendezvous(payload))
    row = torch.tensor([len(payload), *payload.ljust(_MOST_BROADCAST_BYTES)], dtype=torch.int32)
    cores = xr.global_runtime_device_count()
    sharding = xs.Mesh(range(cores), (cores, 1)).get_op_sharding((0, 1))
    rows = XLAC._global_tensor_from_cpu_shards([row[None]] * len(cores_of_process()), sharding)
    length, *text = max(download(rows).tolist())
    return bytes(text[:length])
