"""Moving tensors between the host and this core's device."""

import threading
from collections.abc import Sequence

import torch
import torch_xla
import torch_xla.core.xla_builder as xb

from xlatrain.trees import Tree, flatten

XLAC = torch_xla._XLAC

# Importing torch_xla swaps in a GRU of its own, which cannot be replayed or run on the CPU.
torch.nn.GRU = torch.nn.modules.rnn.GRU  # type: ignore[misc]

# torch_xla counts host reads for the whole process. Holding this lock to read, and to trace,
# lets a trace tell its own reads from those of the core on the next thread.
READING = threading.RLock()


def device() -> torch.device:
    return torch_xla.device()


def upload(tree: Tree) -> Tree:
    """Copy each tensor to a buffer of its own; `.to(device)` shares or folds 0-d tensors."""
    skeleton, tensors = flatten(tree)
    if not tensors:
        return tree
    plain = [tensor.detach() for tensor in tensors]
    return skeleton.fill(XLAC._xla_tensors_from_aten(plain, [str(device())] * len(plain)))


def download(tree: Tree) -> Tree:
    skeleton, tensors = flatten(tree)
    if not tensors:
        return tree
    with READING:
        return skeleton.fill(XLAC._xla_get_cpu_tensors([tensor.detach() for tensor in tensors]))


def placeholder(like: torch.Tensor, shape: Sequence[int] | None = None) -> torch.Tensor:
    """A device tensor that has a shape and no memory. It can be traced, never computed with."""
    return xb.create_placeholder_tensor(like.shape if shape is None else shape, like.dtype)


def same_buffer(first: torch.Tensor, second: torch.Tensor) -> bool:
    return len(set(XLAC._get_tensors_handle([first, second]))) == 1
