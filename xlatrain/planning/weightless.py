"""A recipe's model, without its weights' memory wherever that can be done."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from xlatrain.compiled.ops.devices import DeviceGuard
from xlatrain.models.building import build_model
from xlatrain.models.lightning.modules import defines
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.names import HF_MODELS
from xlatrain.recipe.schema import Recipe
from xlatrain.trees import flatten


def build_weightless(recipe: Recipe, **facts: Any) -> nn.Module:
    """`facts` are what the data tells `build_model`."""
    section = recipe.model
    if is_builtin(section.name) and section.name not in HF_MODELS:
        args = {key: value for key, value in section.args.items() if key != "weights"}
        section = section.model_copy(update={"pretrained": False, "args": args})
    # Any other optimizer is tried out on the weights.
    if all(is_builtin(optimizer.name) for optimizer in recipe.all_optimizers().values()):
        # A constructor may need values. If it has a real fault, it will raise that again.
        with suppress(Exception), torch.device("meta"), _StayOnMeta():
            model = build_model(section, **facts)
            if not (_has_loose_tensors(model) or defines(model, "configure_optimizers")):
                return model
    with DeviceGuard():
        return build_model(section, **facts)


class _StayOnMeta(DeviceGuard):
    """Keeps a model on the meta device, even if its constructor calls `.cpu()`."""

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if function is torch.Tensor.cpu and args[0].is_meta:
            return args[0]
        return function(*args, **kwargs)


def _has_loose_tensors(model: nn.Module) -> bool:
    """Only parameters and buffers get placeholders. Any other tensor needs its values."""
    attributes = [
        value
        for module in model.modules()
        for name, value in vars(module).items()
        if name not in ("_parameters", "_buffers")
    ]
    known = set(map(id, (*model.parameters(), *model.buffers())))
    return any(id(tensor) not in known for tensor in flatten(attributes)[1])
