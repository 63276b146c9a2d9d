"""Gives a model embeddings for the tokens that were added to its tokenizer."""

from typing import Any

import torch

from xlatrain.errors import InputError
from xlatrain.hf.library import load_tokenizer
from xlatrain.hf.wrappers import adapters_in, hf_model_in
from xlatrain.seeding import keeping_generators
from xlatrain.sharding.deferred import loaded, replace_values


def size_needed(config: Any, tokenizer: Any, highest_id: int) -> int | None:
    """The vocabulary that a model must grow to, for ids up to `highest_id`. None if they fit.

    Only the data tells: some published tokenizers have a token that their model lacks.
    """
    if highest_id < (size := config.get_text_config().vocab_size):
        return None
    added = tokenizer.added_tokens_decoder
    needed = max([highest_id, *added]) + 1
    if not all(i in added for i in range(size, needed)):
        raise InputError(
            f"The tokenizer gave the id {highest_id}, but the model has {size} tokens. Use the "
            "model's own tokenizer, or raise model.args.vocab_size."
        )
    return needed


def grow_vocabulary(module: Any, size: int) -> None:
    """Resize the embeddings and the output layer of the Hugging Face model in `module`.

    A new row is the mean of the old ones, so the model's predictions hardly change.
    """
    model = hf_model_in(module)
    if size <= (before := model.config.get_text_config().vocab_size):
        return
    if adapters_in(module):
        raise InputError(
            f"The data has added tokens, and the model already has an adapter. Before you add "
            f"that, call resize_token_embeddings({size}); or use model.lora."
        )
    for weight in _by_token(model):
        replace_values(weight, loaded(weight.detach()))
    with keeping_generators(), torch.no_grad():
        model.resize_token_embeddings(size, mean_resizing=False)
        for weight in _by_token(model):
            # Rounded, so that an adapter's base has one checksum on any host, and still fits bf16.
            weight[before:] = weight[:before].mean(0, dtype=torch.float64).bfloat16()
    model._size_before = getattr(model, "_size_before", before)


def new_tokens(model: Any) -> list[int]:
    """If the model has grown, the ids of its new rows, and of the spare ones before them."""
    if (before := getattr(model, "_size_before", None)) is None:
        return []
    first = min(before, first_spare_id(model.config) or before)
    return list(range(first, model.config.get_text_config().vocab_size))


def first_spare_id(config: Any) -> int | None:
    """The first id that the model's own tokenizer lacks. Many models have rows to spare there."""
    try:
        return len(load_tokenizer(config.name_or_path)) if config.name_or_path else None
    except InputError:
        return None


def token_layers(model: Any) -> dict[str, Any]:
    """The input embeddings and any output layer, by name."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return {name: module for name, module in model.named_modules() if module in layers}


def _by_token(model: Any) -> set[Any]:
    return {weight for layer in token_layers(model).values() for weight in layer.parameters()}
