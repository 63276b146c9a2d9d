"""A model's weights: saved at the end of a run, and loaded for `init_from` and `eval`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xlatrain.errors import InputError, RunError
from xlatrain.runs import stored
from xlatrain.runs.checkpoints import CheckpointStore
from xlatrain.runs.folder import CHECKPOINTS, WEIGHTS, Heartbeat, RunFolder, unwatched

if TYPE_CHECKING:
    from torch import Tensor

MODEL_PREFIX = "model/"
# In a file's metadata.
BASE, STEP = "xlatrain_base", "step"
_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".bin")


class Weights(dict[str, "Tensor"]):
    """A state dict as it was stored. That of an adapter's run names its `base`, and lacks it."""

    def __init__(
        self, tensors: dict[str, Tensor], base: dict[str, Any] | None, step: int | None
    ) -> None:
        super().__init__(tensors)
        self.base, self.step = base, step


def save_weights(
    folder: RunFolder,
    name: str,
    state_dict: dict[str, Tensor],
    metadata: dict[str, str],
    progress: Heartbeat = unwatched,
) -> None:
    """Write a safetensors file. Tied weights get each of their names, for `strict=True`."""
    from xlatrain.runs.tensor_files import write_one_by_one

    with folder.writing(name, progress) as draft:
        write_one_by_one(draft, state_dict, {"format": "pt", **metadata}, progress)


def load_weights(location: str, deferred: bool = False) -> Weights:
    """Read a safetensors file, a run's folder or a checkpoint's folder, by path or URL."""
    try:
        parent, name = _split(location)
        if name and parent.is_file(name):
            return _from_file(parent, name, deferred)
        return _from_folder(RunFolder(location), deferred)
    except stored.Damaged as reason:
        raise InputError(f"{location} is damaged: {reason}. Use another checkpoint.") from None
    except (RunError, OSError) as error:
        raise InputError(f"Cannot load weights from {location}. {error}") from None


def load_attributes(location: str, step: int) -> tuple[list[Any], list[Tensor]]:
    """What training had changed of the model in Python by `step`, and the tensors that it names.

    `location` is a run's folder or a checkpoint's. As with buffers, it is core 0's.
    """
    parent, name = _split(location)
    if name and parent.is_file(name):
        return [], []
    checkpoint = RunFolder(CheckpointStore(RunFolder(location), 1).kept()[0].get(step, location))
    manifest = stored.read_manifest(checkpoint, "")
    changed, *_ = (manifest and manifest["meta"].get("python")) or [[]]
    own = [item for item in changed if item["path"].startswith("model.")]
    tensors = stored.read_tensors(checkpoint, "", manifest, "python0/") if manifest and own else {}
    return own, [tensors[str(number)] for number in range(len(tensors))]


def _split(location: str) -> tuple[RunFolder, str]:
    protocol, separator, path = location.removeprefix("file://").rpartition("://")
    if not separator:
        local = Path(path).expanduser()
        return RunFolder(str(local.parent)), local.name
    parent, _, name = path.rstrip("/").rpartition("/")
    return (RunFolder(f"{protocol}://{parent}"), name) if parent else (RunFolder(location), "")


def _from_folder(folder: RunFolder, deferred: bool) -> Weights:
    if name := folder.final_weights():
        return _final_model(folder, name, deferred)
    if manifest := stored.read_manifest(folder, ""):
        if tensors := stored.read_tensors(folder, "", manifest, MODEL_PREFIX, deferred):
            return Weights(tensors, manifest["meta"].get("base"), manifest["step"])
        raise InputError(f"The checkpoint {folder.location} holds no model weights.")
    if saved := folder.children(CHECKPOINTS):
        raise InputError(
            f"The run in {folder.location} has no {WEIGHTS} yet. Finish it, or name a checkpoint: "
            f"init_from={folder.locate(CHECKPOINTS)}/{saved[-1]}"
        )
    raise InputError(
        f"Found no weights at {folder.location}. Name a .safetensors file, a run's folder or a "
        "finished checkpoint's folder."
    )


def _final_model(folder: RunFolder, name: str, deferred: bool) -> Weights:
    weights, (kept, _) = _from_file(folder, name, deferred), CheckpointStore(folder, 1).kept()
    if weights.step is not None and weights.step < max(kept, default=0):
        raise InputError(
            f"The run in {folder.location} has gone on to step {max(kept)}, but its {name} is "
            f"still of step {weights.step}. Finish it, or name {folder.locate(name)} or a "
            f"checkpoint: init_from={kept[max(kept)]}"
        )
    return weights


def _from_file(folder: RunFolder, name: str, deferred: bool) -> Weights:
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import load_file

    from xlatrain.runs.tensor_files import open_tensors

    if name.lower().endswith(_PICKLE_SUFFIXES):
        raise InputError(
            f"{folder.locate(name)} is a pickle, which can run code when it is loaded. Convert "
            "it: safetensors.torch.save_file(torch.load(PATH), 'weights.safetensors')."
        )
    try:
        if deferred:
            tensors, metadata = open_tensors(folder, name)
        else:
            with folder.local_copy(name) as path, safe_open(path, "pt") as file:
                tensors, metadata = load_file(path), file.metadata() or {}
    except (SafetensorError, ValueError) as error:
        raise InputError(
            f"{folder.locate(name)} is damaged, or is not a safetensors file ({error}). "
            "Copy or download it again."
        ) from None
    base, step = json.loads(metadata.get(BASE, "null")), metadata.get(STEP, "")
    return Weights(tensors, base, int(step) if step.isdecimal() else None)
