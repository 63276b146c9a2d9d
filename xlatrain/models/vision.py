"""torchvision's classifiers, fitted to the data and still loadable by torchvision's classes."""

from typing import Any

import torch
import torchvision.models
from torch import nn

from xlatrain.errors import InputError
from xlatrain.models.modes import run_on_zeros
from xlatrain.recipe.schema import Model

AUXILIARY_HEADS = {"googlenet": ("aux1", "aux2"), "inception_v3": ("AuxLogits",)}
IMAGENET_CLASSES = 1000


def names() -> list[str]:
    return torchvision.models.list_models(torchvision.models)


def build(section: Model, input_shape: tuple[int, ...] | None, num_classes: int) -> nn.Module:
    name = section.name
    if input_shape and (len(input_shape) != 3 or input_shape[0] not in (1, 3)):
        raise InputError(
            f"model: {name} takes grey or RGB images of shape (channels, height, width), "
            f"but an example has shape {input_shape}."
        )
    try:
        if section.pretrained or section.args.get("weights"):
            model = _pretrained(name, section.args, num_classes)
        else:
            args = _defaults(name, input_shape) | section.args | {"num_classes": num_classes}
            model = torchvision.models.get_model(name, **args)
    except OSError as error:
        raise InputError(
            f"model.pretrained: could not fetch the weights of {name} ({error}). "
            f"Check the network, or put the file in {torch.hub.get_dir()}/checkpoints."
        ) from error
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        raise InputError(
            f"model: {name} cannot be built with args {section.args} "
            f"for inputs of shape {input_shape}: {error}"
        ) from error
    if input_shape is None or input_shape[0] == 1:
        model.register_forward_pre_hook(_grey_as_rgb)
    if input_shape:
        try:
            run_on_zeros(model, input_shape)
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"model: {name} cannot take images of shape {input_shape}. Set data.image_size "
                f"to the size it was designed for, usually 224. ({error})"
            ) from error
    return model


def _defaults(name: str, input_shape: tuple[int, ...] | None) -> dict[str, Any]:
    if name in AUXILIARY_HEADS:
        return {"aux_logits": False, "init_weights": True}
    if input_shape and name.startswith("vit_"):
        return {"image_size": input_shape[-1]}
    return {}


def _pretrained(name: str, args: dict[str, Any], num_classes: int) -> nn.Module:
    args = {"weights": "DEFAULT", "progress": False} | args
    args.pop("num_classes", None)
    # Published weights include the auxiliary heads, so those can only go after loading.
    drop_auxiliary = name in AUXILIARY_HEADS and not args.get("aux_logits")
    if drop_auxiliary:
        args.pop("aux_logits", None)
    model = torchvision.models.get_model(name, **args)
    if drop_auxiliary:
        model.aux_logits = False
        for head in AUXILIARY_HEADS[name]:
            setattr(model, head, None)
    if num_classes != IMAGENET_CLASSES:
        _replace_heads(model, num_classes)
    return model


def _replace_heads(model: nn.Module, num_classes: int) -> None:
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and layer.out_features == IMAGENET_CLASSES:
            biased = layer.bias is not None
            model.set_submodule(path, nn.Linear(layer.in_features, num_classes, biased))
        elif isinstance(layer, nn.Conv2d) and layer.out_channels == IMAGENET_CLASSES:
            model.set_submodule(path, nn.Conv2d(layer.in_channels, num_classes, 1))


def _grey_as_rgb(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(images.expand(-1, 3, -1, -1) for images in inputs)
