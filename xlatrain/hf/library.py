"""Reaching transformers, and what it loads from a hub or a folder."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from xlatrain.errors import InputError, first_line


def transformers() -> ModuleType:
    try:
        import transformers
    except ImportError:
        raise InputError(
            "Hugging Face models and text need transformers: pip install 'xlatrain[hf]'"
        ) from None
    return transformers


def is_hf_model(model: object) -> bool:
    """Without the import, which takes seconds: whoever made such a model has done it."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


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
