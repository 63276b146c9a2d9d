"""Reaching transformers, and what it loads from a hub or a folder."""

import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.specifiers import SpecifierSet

from xlatrain.errors import InputError, first_line

# As in the `hf` extra.
RELEASES = {"transformers": ">=5,<6", "peft": ">=0.18,<1"}


def unsupported_release(package: str, version: str) -> str | None:
    """Says so, with the command to run, if xlatrain does not work with this `version`."""
    if SpecifierSet(releases := RELEASES[package]).contains(version, prereleases=True):
        return None
    return (
        f"xlatrain needs {package}{releases}, but {version} is installed. "
        f'Run: pip install "{package}{releases}"'
    )


def import_supported(package: str, needed_by: str) -> ModuleType:
    """One of the `RELEASES`. Another release may compute something else without an error."""
    try:
        module = importlib.import_module(package)
    except ImportError as error:
        raise InputError(
            f"{needed_by} {package}, which cannot be imported ({first_line(error)}). "
            "Run: pip install 'xlatrain[hf]'"
        ) from None
    if fault := unsupported_release(package, module.__version__):
        raise InputError(f"{fault}\nIn a notebook, restart the kernel afterwards.")
    return module


def transformers() -> ModuleType:
    return import_supported("transformers", "Hugging Face models and text need")


def is_hf_model(model: object) -> bool:
    """Raises for one of an unsupported release, as each caller goes on to rely on that."""
    # The import takes seconds, and whoever made such a model has done it.
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(model, modeling.PreTrainedModel):
        return False
    transformers()
    return True


def register_outputs(modules: Iterable[object]) -> None:
    """Tell transformers which outputs these can record, as their `__init__` does.

    A model that was unpickled in another process has not run that. It would give no hidden states,
    and a mixture of experts would leave out its balancing loss.
    """
    for model in filter(is_hf_model, modules):
        registry = sys.modules["transformers.modeling_utils"]._CAN_RECORD_REGISTRY
        registry.setdefault(str(type(model)), getattr(model, "_can_record_outputs", None))


@contextmanager
def loading(key: str, source: str) -> Iterator[None]:
    """Blame the recipe's `key` for whatever keeps `source` from loading."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub, JSON, safetensors and tokenizers each have their own.
        reason = first_line(error)
        if not Path(source).exists():
            reason = f"It is not a folder here, and the hub did not give it: {reason}"
        raise InputError(f"{key}: cannot load '{source}'. {reason}") from None


def load_tokenizer(source: Any) -> Any:
    """`source` is a hub name, a folder, or the tokenizer itself."""
    library = transformers()
    if isinstance(source, library.PreTrainedTokenizerBase):
        return source
    if not isinstance(source, str):
        raise InputError(f"data.tokenizer: a {type(source).__name__} is not a tokenizer.")
    with loading("data.tokenizer", source):
        tokenizer = library.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Given only a model's config, transformers makes a tokenizer that knows no words.
    if len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()) <= 1:
        raise InputError(f"'{source}' holds no tokenizer. Set data.tokenizer to one.")
    return tokenizer
