"""timm's models, by the name `timm/NAME`."""

from statistics import fmean
from typing import Any

from torch import nn

from xlatrain.errors import InputError
from xlatrain.models.modes import run_on_zeros
from xlatrain.recipe.lookup import suggest
from xlatrain.recipe.names import TIMM_PREFIX
from xlatrain.recipe.schema import Model, Normalize


def build(section: Model, input_shape: tuple[int, ...] | None, num_classes: int) -> nn.Module:
    """Build the model for images of `input_shape`, with a head of `num_classes` outputs."""
    name, config = _name_and_config(section)
    args: dict[str, Any] = {}
    if input_shape is not None:
        if len(input_shape) != 3:
            raise InputError(
                f"model: {section.name} takes images of shape (channels, height, width), but an "
                f"example has shape {input_shape}."
            )
        args["in_chans"] = input_shape[0]
        if config and config.fixed_input_size and tuple(input_shape[1:]) != config.input_size[1:]:
            args["img_size"] = tuple(input_shape[1:])
    args |= section.args | {"num_classes": num_classes}
    try:
        model = _timm().create_model(name, pretrained=bool(section.pretrained), **args)
        if input_shape is not None:
            run_on_zeros(model, input_shape)
    except OSError as error:
        raise InputError(
            f"model.pretrained: could not fetch the weights of {section.name} ({error}). Check the "
            "network, or name a file in model.args.pretrained_cfg_overlay.file."
        ) from error
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise InputError(
            f"model: {section.name} cannot be built with args {section.args} for inputs of shape "
            f"{input_shape}: {error}"
        ) from error
    return model


def statistics(section: Model, channels: int) -> Normalize | None:
    """The normalization that the pretrained weights were trained with."""
    _, config = _name_and_config(section)
    if config is None:
        return None
    mean, std = (list(v) if len(v) == channels else [fmean(v)] for v in (config.mean, config.std))
    return Normalize(mean=mean, std=std)


def _name_and_config(section: Model) -> tuple[str, Any]:
    timm, name = _timm(), section.name.removeprefix(TIMM_PREFIX)
    try:
        if timm.is_model(name):
            return name, timm.get_pretrained_cfg(name)
    except RuntimeError:  # The architecture has no weights of this tag.
        pass
    known = [*timm.list_models(), *timm.list_pretrained()]
    raise InputError(f"model.name: timm has no model '{name}'.{suggest(name, known)}")


def _timm() -> Any:
    try:
        import timm
    except ImportError:
        raise InputError("This model needs timm: pip install 'xlatrain[timm]'") from None
    return timm
