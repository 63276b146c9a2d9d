"""Loading a pretrained model with its weights left in their files."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from xlatrain.hf.library import transformers
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.tensor_files import open_tensors
from xlatrain.sharding.deferred import NotInMemory, loaded
from xlatrain.trees import Named


def load_deferred(auto: Any, source: str, config: Any, **options: Any) -> tuple[Any, Any] | None:
    """As `auto.from_pretrained`, but each matrix is `Deferred`. None if that cannot be done.

    transformers builds the model on the meta device, and renames, joins and ties the weights.
    """
    is_unusual = any(getattr(config, key, None) for key in ("quantization_config", "extra_files"))
    if is_unusual or getattr(config, "transformers_weights", None) or not (files := _files(source)):
        return None
    stored: Named = {}
    for file in files:
        stored |= open_tensors(RunFolder(str(file.parent)), file.name)[0]
    stored = {
        name: tensor if tensor.ndim > 1 else loaded(tensor) for name, tensor in stored.items()
    }
    with torch.device("meta"):
        meta_model = auto.from_config(config)
    try:
        model, report = type(meta_model).from_pretrained(
            None, config=meta_model.config, state_dict=stored, **options
        )
    except NotInMemory:  # This architecture changes its weights as it loads them.
        return None
    for module in model.modules():
        module._buffers.update({n: loaded(b) for n, b in module.named_buffers(recurse=False)})
    model.name_or_path = model.config.name_or_path = source
    with suppress(OSError):
        if model.can_generate():
            model.generation_config = transformers().GenerationConfig.from_pretrained(source)
    return model, report


def _files(source: str) -> list[Path]:
    """The model's safetensors files, downloaded if need be."""

    def find(name: str, is_needed: bool = False) -> str | None:
        cached_file = transformers().utils.cached_file
        return cached_file(source, name, _raise_exceptions_for_missing_entries=is_needed)

    if whole := find("model.safetensors"):
        return [Path(whole).resolve()]
    if not (index := find("model.safetensors.index.json")):
        return []
    names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    return [Path(find(name, is_needed=True) or name).resolve() for name in names]
