"""The files that make a run's folder one that `from_pretrained` loads."""

import copy
import tempfile
from pathlib import Path
from typing import Any

from xlatrain.hf.library import is_hf_model
from xlatrain.runs.folder import RunFolder


def write_extras(model: Any, tokenizer: Any, classes: list[str] | None, folder: RunFolder) -> None:
    """Write a Hugging Face model's config, and the data's tokenizer, where there are any."""
    if not is_hf_model(model) and tokenizer is None:
        return
    with tempfile.TemporaryDirectory(prefix="xlatrain-") as scratch:
        if is_hf_model(model):
            _config(model, classes).save_pretrained(scratch)
            if model.can_generate():
                # Its save_pretrained refuses odd settings that published models have.
                model.generation_config.to_json_file(Path(scratch, "generation_config.json"))
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)
        for file in sorted(Path(scratch).iterdir()):
            folder.put(file, file.name)


def _config(model: Any, classes: list[str] | None) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if classes and len(classes) == config.num_labels:
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: number for number, name in enumerate(classes)}
    return config
