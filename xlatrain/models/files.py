"""A model's files: loading saved weights, and writing what `from_pretrained` needs."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from xlatrain.compiled.capture.python_state import PythonState
from xlatrain.compiled.capture.saving import restore
from xlatrain.errors import InputError, first_few
from xlatrain.hf.library import is_hf_model
from xlatrain.hf.lora import write_adapter
from xlatrain.hf.wrappers import adapters_in
from xlatrain.models.frozen import Base, base_of, describe_rescaling, require_same_base
from xlatrain.recipe.schema import Model
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.weights import load_attributes, load_weights
from xlatrain.trees import Named

_WHOLE_UNDER_ADAPTER = (
    " With an adapter, init_from takes the run of another. Give a whole model as model.pretrained."
)


def start_from(
    model: nn.Module,
    location: str,
    notice: Callable[[str], None],
    new_head: bool,
    deferred: bool = False,
) -> Base | None:
    """Load the weights saved at `location`. If they are an adapter's, give the base that it has.

    With `new_head`, the last layer may have another number of outputs, and then starts anew.
    With `deferred`, they are read one at a time, and only when the model's own would be.
    """
    saved, own = load_weights(location, deferred), model.state_dict(keep_vars=True)
    base = base_of(model) if saved.base else None
    if saved.base:
        require_same_base(saved.base, base.reference() if base else None, location)
    # Other tools store a tied weight under just one of its names.
    found = {id(own[name]) for name in (*saved, *(base.keys if base else ())) if name in own}
    missing = [name for name, tensor in own.items() if id(tensor) not in found]
    unknown = [name for name in saved if name not in own]
    resized = [name for name in saved if name in own and saved[name].shape != own[name].shape]

    last = next(reversed(dict(model.named_parameters())), "")
    head = last.rpartition(".")[0] if new_head else None
    fresh = [name for name in resized if head and name.rpartition(".")[0] == head]
    problems = [
        *(f"{name} is missing" for name in missing),
        *(f"the model has no {name}" for name in unknown),
        *(
            f"{name} is {list(saved[name].shape)}, not {list(own[name].shape)}"
            for name in resized
            if name not in fresh
        ),
    ]
    if problems:
        hint = _WHOLE_UNDER_ADAPTER if adapters_in(model) and not base else ""
        listed = first_few(problems, 5, "; ")
        raise InputError(f"The weights in {location} do not fit the model: {listed}.{hint}")
    if saved.base and base and (note := describe_rescaling(saved.base, base, location)):
        notice(note)
    if fresh:
        notice(f"{head} has another shape in {location}, so it starts from new weights.")
    model.load_state_dict({n: t for n, t in saved.items() if n not in fresh}, strict=False)
    return base


def restore_attributes(
    model: nn.Module, location: str, step: int, upload: Callable[[Tensor], Tensor] = Tensor.clone
) -> None:
    """Give a trained model the attributes that training changed in Python."""
    saved, tensors = load_attributes(location, step)
    if saved:
        restore(PythonState({"model": model}, {}), saved, tensors, upload)


def write_adapter_files(
    model: nn.Module, trained: Named, section: Model, folder: RunFolder
) -> None:
    """Write the adapter, with the `trained` values, as peft does."""
    with _files_for(folder) as scratch:
        write_adapter(model, trained, scratch, is_users=not section.lora)


def write_extras(model: Any, tokenizer: Any, classes: list[str] | None, folder: RunFolder) -> None:
    """Write a Hugging Face model's config, and the data's tokenizer, where there are any."""
    if not is_hf_model(model) and tokenizer is None:
        return
    with _files_for(folder) as scratch:
        if is_hf_model(model):
            described(model, classes).save_pretrained(scratch)
            if model.can_generate():
                # Its save_pretrained refuses odd settings that published models have.
                model.generation_config.to_json_file(scratch / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)


@contextmanager
def _files_for(folder: RunFolder) -> Iterator[Path]:
    """Yield a local folder for a library to write in. Its files then go to `folder`."""
    with tempfile.TemporaryDirectory(prefix="xlatrain-") as scratch:
        yield Path(scratch)
        for file in sorted(Path(scratch).iterdir()):
            folder.put(file, file.name)


def described(model: Any, classes: list[str] | None) -> Any:
    """A copy of a Hugging Face model's config that names its architecture and its classes."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if classes and len(classes) == config.num_labels:
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: number for number, name in enumerate(classes)}
    return config
