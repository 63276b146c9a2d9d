"""Device-side asserts: a step returns a flag for each fault, and the host raises it later."""

from collections.abc import Mapping

import torch

from xlatrain.errors import InputError

# The kind of fault, and for an index the size that it must stay under.
AssertKind = tuple[str, int]
# Zeros, unless there was a fault. For an index, that is the index itself.
Asserts = dict[AssertKind, torch.Tensor]

UNEVEN_LABELS = ("uneven labels", 0)
MISREAD_MASK, DIVISION_BY_ZERO = ("misread mask", 0), ("division by zero", 0)
BCE_INPUT, BCE_TARGET = ("bce input", 0), ("bce target", 0)
CHANCE, DISTRIBUTION = ("chance", 0), ("distribution", 0)
OFFSETS, SHORT_SOURCE, SINGULAR = ("offsets", 0), ("short source", 0), ("singular", 0)
_ERRORS = {
    UNEVEN_LABELS: (
        "The loss adds a cross entropy to other terms, and a batch has more or fewer ignored "
        "labels than the examples that it was tried on. The cores' losses then do not add up. Set "
        "whole_batch_loss: true, and run the same command again."
    ),
    MISREAD_MASK: (
        "An attention mask is not what the calls that made it suggest, so the splash kernel "
        "attended to other keys. Was it changed through `.data`? Set attention: lean, which reads "
        "the mask itself."
    ),
    DIVISION_BY_ZERO: (
        "An integer is divided by zero, in `//`, `%` or the like. Look for a count or a length "
        "that can be 0, and clamp it with min=1."
    ),
    BCE_INPUT: (
        "An input of binary_cross_entropy is NaN or outside 0 to 1. If the model gives logits, use "
        "binary_cross_entropy_with_logits. If it gives NaN, lower the learning rate."
    ),
    BCE_TARGET: (
        "A target of binary_cross_entropy is NaN or outside 0 to 1. Scale the targets: a mask of 0 "
        "and 255 must be divided by 255."
    ),
    CHANCE: (
        "bernoulli or multinomial is given probabilities that are negative, NaN, too large or all "
        "zero. If they are logits, apply sigmoid or softmax first."
    ),
    DISTRIBUTION: (
        "A distribution is given NaN, a parameter outside its range (such as a negative scale) or "
        "a value outside its support. If the model gives NaN, lower the learning rate."
    ),
    OFFSETS: "The offsets of embedding_bag must start at 0, and stay within its indices.",
    SHORT_SOURCE: "The source of masked_scatter has fewer values than its mask has places.",
    SINGULAR: (
        "A matrix that is inverted or solved for is singular, or one given to cholesky is not "
        "positive definite. Add a small multiple of the identity to it."
    ),
}


def raise_if_failed(asserts: Mapping[AssertKind, torch.Tensor]) -> None:
    """Raise an InputError for the first of `asserts` that is not zero. They are on the host."""
    for assert_kind, found in asserts.items():
        if found.any():
            raise InputError(
                _ERRORS.get(assert_kind) or _out_of_range(*assert_kind, int(found[found != 0][0]))
            )


def _out_of_range(kind: str, size: int, index: int) -> str:
    numbered = f"numbered 0 to {size - 1}"
    if kind == "label":
        return (
            f"The data has the label {index}, but the model has {size} classes, {numbered}. "
            "Number the labels from 0, or raise model.num_classes."
        )
    if kind == "embedding":
        return (
            f"The index {index} is outside an embedding of {size} rows, {numbered}. Check the "
            "tokenizer or the ids, or make the embedding larger."
        )
    return (
        f"The index {index} in {kind} is outside a dimension of size {size}, {numbered}. If it is "
        "a label, number the labels from 0. If it marks padding, clamp it and mask the result."
    )
