"""Faults that a device cannot raise. A step returns a flag for each, which the host reads later."""

from collections.abc import Callable, Mapping

import torch

from xlatrain.errors import InputError

# By the kind of fault and a count that goes with it: zeros, or the value that was at fault.
Alarms = dict[tuple[str, int], torch.Tensor]

MIXED_LOSS = ("mixed loss", 0)


def sound(alarms: Mapping[tuple[str, int], torch.Tensor], notice: Callable[[str], None]) -> None:
    """Raise or tell of whatever `alarms`, on the host, have caught."""
    for (kind, count), found in alarms.items():
        if not found.any():
            continue
        value = int(found[found != 0][0])
        if (kind, count) == MIXED_LOSS:
            notice(
                "The loss combines a mean over labels, some of them ignored or weighted, with "
                "other terms. No one denominator fits all, so batches are weighed by their "
                "examples, and the result differs a little from one large batch's. To choose the "
                "denominator, return it as `weight` beside `loss`."
            )
        elif kind == "label":
            raise InputError(
                f"The data has the label {value}, but the model has {count} classes, numbered 0 to "
                f"{count - 1}. Number the labels from 0, or raise model.num_classes."
            )
        else:
            raise InputError(
                f"The index {value} is outside an embedding of {count} rows, numbered 0 to "
                f"{count - 1}. Check the tokenizer or the ids, or make the embedding larger."
            )
