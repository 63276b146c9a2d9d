"""`xlatrain merge RUN_DIR`."""

import re
import shutil
import tempfile
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xlatrain.commands._arguments import Commands, add_checkpoint, add_overrides
from xlatrain.errors import InputError, RunError
from xlatrain.reporting.wording import describe_bytes

if TYPE_CHECKING:
    from xlatrain.runs.reopening import SavedModel


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("merge", help="write a whole model from a LoRA run")
    parser.add_argument("run_dir", metavar="RUN_DIR")
    add_overrides(parser)
    add = parser.add_argument
    add("--output", metavar="DIR", help="a new folder; default: RUN_DIR/merged")
    add_checkpoint(parser, default="best")
    add("--dtype", choices=("bf16", "fp32"), default="bf16", help="default: %(default)s")
    add("--shard-size", default="2GB", metavar="SIZE", help="of each file; default: %(default)s")
    parser.set_defaults(run=_merge)


def _merge(arguments: Namespace) -> None:
    from xlatrain.runs.reopening import reopen

    if not re.fullmatch(r"[1-9]\d*[KMG]B", size := arguments.shard_size.upper()):
        raise InputError(f"--shard-size: expected a size such as 500MB or 2GB, not {size!r}.")
    saved = reopen(arguments.run_dir, arguments.checkpoint, print, arguments.overrides)
    output = _output(arguments)
    model = _merged_model(saved, arguments.dtype)
    tokenizer = _tokenizer(arguments.run_dir, saved.recipe.data.tokenizer, model.name_or_path)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        # So that a folder of this name is always a whole model.
        with tempfile.TemporaryDirectory(prefix=".xlatrain-", dir=output.parent) as scratch:
            _write(model, tokenizer, size, draft := Path(scratch, "model"))
            draft.replace(output)
    except OSError as error:
        free = describe_bytes(shutil.disk_usage(next(filter(Path.exists, output.parents))).free)
        raise RunError(f"Could not write {output}: {error}. Its disk has {free}.") from None
    if tokenizer is None:
        print("Note: Neither the run nor its base has a tokenizer, so none is written.")
    print(f"Merged the adapter of {saved.weights.description} into {output}")


def _output(arguments: Namespace) -> Path:
    given = arguments.output or f"{arguments.run_dir.removeprefix('file://')}/merged"
    if "://" in given:
        raise InputError("--output: name a folder on this machine.")
    output = Path(given).expanduser().absolute()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists. Remove it, or give --output a new folder.")
    return output


def _merged_model(saved: "SavedModel", dtype: str) -> Any:
    import torch

    from xlatrain.hf.merging import merged
    from xlatrain.hf.wrappers import is_peft_model, is_plain
    from xlatrain.models.building import rebuild_model
    from xlatrain.models.files import described, start_from
    from xlatrain.recipe.lookup import extend_import_path

    recipe, summary = saved.recipe, saved.summary
    extend_import_path(recipe)
    classes = summary.get("classes")
    facts = {"input_shape": None, "num_classes": classes and len(classes)}
    model = rebuild_model(recipe, summary.get("model_facts") or facts, deferred=True)
    if not (is_peft_model(model) and is_plain(model)):
        raise InputError(
            "merge is for a run of LoRA on a Hugging Face model. Without LoRA, from_pretrained "
            "loads the run's folder as it is. In a model of your own, call peft's merge_and_unload."
        )
    start_from(model, str(recipe.init_from), print, new_head=False)
    model = merged(model.eval(), torch.bfloat16 if dtype == "bf16" else torch.float32)
    model.config = described(model, classes)
    if saved.is_runs_own:
        model.config.xlatrain_step = saved.weights.step
    return model


def _tokenizer(run_dir: str, *others: Any) -> Any:
    """The run's own, or else the first of `others` that loads."""
    from xlatrain.hf.library import load_tokenizer

    is_saved = Path(run_dir, "tokenizer_config.json").expanduser().exists()
    for source in filter(None, [is_saved and str(Path(run_dir).expanduser()), *others]):
        with suppress(InputError):
            return load_tokenizer(source)
    return None


def _write(model: Any, tokenizer: Any, shard_size: str, folder: Path) -> None:
    from safetensors import SafetensorError

    from xlatrain.hf.library import transformers

    settings = model.generation_config if model.can_generate() else None
    if settings:  # Saving would refuse odd settings that published models have.
        model.generation_config = transformers().GenerationConfig()
    try:
        model.save_pretrained(folder, max_shard_size=shard_size)
    except SafetensorError as error:  # How it reports a full disk.
        raise OSError(str(error)) from error
    if settings:
        settings.to_json_file(folder / "generation_config.json")
    if tokenizer:
        tokenizer.save_pretrained(folder)
