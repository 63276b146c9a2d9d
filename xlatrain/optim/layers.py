"""Layer-wise learning rates: a model's layers, as its parameters' names tell them."""

import re
from collections.abc import Collection

from xlatrain.errors import InputError

# A name up to its first number: blocks.3, encoder.layer.5, layer1.0.
_BLOCK = re.compile(r"(?:[^.]+\.)*?[0-9]+(?=\.)")


def layers_above(names: Collection[str]) -> dict[str, int]:
    """For each parameter, in the model's order, how many layers lie between it and the output.

    Each numbered block starts a layer. What comes before the first is one, as is the last module.
    """
    depths: dict[str, int] = {}
    depth, last_block, head = 0, None, [*names][-1].rpartition(".")[0]
    for name in names:
        if (block := _BLOCK.match(name)) and block[0] != last_block:
            depth, last_block = depth + 1, block[0]
        is_head = block is None and last_block is not None and name.rpartition(".")[0] == head
        depths[name] = depth + is_head
    if last_block is None:
        raise InputError(
            "optimizer.layer_decay finds layers by the numbers in their names, as in blocks.3, "
            "and this model has none. Use optimizer.groups."
        )
    top = max(depths.values())
    return {name: top - depth for name, depth in depths.items()}
