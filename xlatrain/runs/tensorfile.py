"""Writing any tensors as a safetensors file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def write_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Store every name, copying only the tensors that are strided or share their memory."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    separate, storages = {}, set()
    for name, tensor in tensors.items():
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        storage = dense.untyped_storage().data_ptr()
        separate[name] = dense.clone() if storage in storages else dense
        storages.add(storage)

    # safetensors makes a file that only its owner can read; keep the mode that the umask gives.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(separate, path, metadata)
    except SafetensorError as error:  # How it reports a full disk.
        raise OSError(str(error)) from error
    if path.stat().st_mode != mode:
        path.chmod(mode)
