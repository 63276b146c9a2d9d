"""Whether the host keeps a model's weights in its memory, or leaves them on its disk."""

import os
import tempfile
from contextlib import suppress
from functools import partial
from typing import IO

import torch
from torch import nn

from xlatrain.sharding.deferred import Deferred, bytes_of, loaded, replace_values

# A smaller matrix is not worth a trip to the disk.
_LEAST_SPILLED_BYTES = 2**20


def load_all(model: nn.Module) -> None:
    for weight in model.parameters():
        if isinstance(weight, Deferred):
            replace_values(weight, loaded(weight))


def defer_upcast(model: nn.Module) -> None:
    """Make fp32 of the matrices that are in 16 bits, but convert each only when it is read."""
    for weight in filter(_is_ordinary, model.parameters()):
        if weight.ndim == 2 and weight.dtype in (torch.bfloat16, torch.float16):
            read = weight.data.contiguous().clone
            with suppress(RuntimeError):  # Something else refers to it, as an RNN does.
                replace_values(weight, Deferred(weight.shape, torch.float32, read, weight.dtype))


def spill(model: nn.Module) -> None:
    """Move large weights that are in memory to a file with no name, which ends with the process.

    What cannot be moved stays: the disk may be full, or another tensor may share the memory.
    """
    with suppress(OSError):
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - The weights keep it open.
        for weight in filter(_is_ordinary, model.parameters()):
            if weight.nbytes >= _LEAST_SPILLED_BYTES and _is_alone(weight):
                read = partial(_read, file, file.tell(), weight.shape, weight.dtype)
                rest = bytes_of(weight.detach().contiguous())
                while rest:
                    rest = rest[file.write(rest) :]
                with suppress(RuntimeError):
                    replace_values(weight, Deferred(weight.shape, weight.dtype, read))


def _is_ordinary(weight: nn.Parameter) -> bool:
    has_hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return type(weight) is nn.Parameter and weight.is_cpu and not has_hooks


def _is_alone(weight: torch.Tensor) -> bool:
    storage = weight.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # The weight, and `storage`.


def _read(file: IO[bytes], start: int, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    rest = bytes_of(tensor)
    while rest:
        rest = rest[os.preadv(file.fileno(), [rest], start + tensor.nbytes - len(rest)) :]
    return tensor
