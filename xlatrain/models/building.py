"""Turns a recipe's `model` section into a module on the CPU."""

import inspect
import math
from collections.abc import Callable
from itertools import chain
from typing import Any

from pydantic import ValidationError
from torch import nn

from xlatrain.errors import InputError
from xlatrain.hf import models as hf
from xlatrain.hf.lora import with_lora
from xlatrain.hf.vocabulary import grow_vocabulary
from xlatrain.hf.wrappers import adapters_in, hf_models_in
from xlatrain.models import small, timm_models
from xlatrain.models.copying import copy_model
from xlatrain.models.memory import defer_upcast
from xlatrain.models.modes import run_on_zeros
from xlatrain.patterns import matching
from xlatrain.recipe.lookup import is_builtin, resolve, suggest
from xlatrain.recipe.names import HF_MODELS, is_timm
from xlatrain.recipe.schema import Model, Recipe
from xlatrain.seeding import keeping_generators, seeded

SMALL: dict[str, Callable[..., nn.Module]] = {"mlp": small.mlp, "cnn": small.cnn}


def build_model(
    section: Model,
    input_shape: tuple[int, ...] | None,
    num_classes: int | None,
    deferred: bool = False,
    vocab_size: int | None = None,
) -> nn.Module:
    """Build the model. `input_shape`, `num_classes` and `vocab_size` are what the data tells.

    With `deferred`, a Hugging Face model's pretrained weights stay in their files, and a user's
    model that is to be quantized gets no copy in fp32.
    """
    if section.pretrained and (not is_builtin(section.name) or section.name in SMALL):
        raise InputError(
            "model.pretrained is for torchvision's models. Use init_from to load other weights."
        )
    if not is_builtin(section.name):
        model = users_model(section, num_classes)
        if model is resolve(section.name):
            refuse_gradient_hooks(model)
            model = copy_model(model)
        if deferred and section.is_quantized:
            defer_upcast(model)
        for inner in hf_models_in(model.cpu()):
            hf.settled(inner)
        for adapted in adapters_in(model).values():
            adapted.train()  # Or frozen parts that came in evaluation mode would stay in it.
        _materialise(model, input_shape)
    elif section.name in SMALL:
        model = _small(section, input_shape, _class_count(section, num_classes))
    elif is_timm(section.name):
        model = timm_models.build(section, input_shape, _class_count(section, num_classes))
    elif section.name in HF_MODELS:
        is_told = section.name in hf.CLASSIFIERS and (num_classes or section.num_classes)
        model = hf.build(section, _class_count(section, num_classes) if is_told else None, deferred)
    else:
        from xlatrain.models import vision  # Importing torchvision takes seconds.

        if section.name not in vision.names():
            hint = suggest(section.name, [*SMALL, *vision.names()])
            raise InputError(f"model.name: there is no model '{section.name}'.{hint}")
        model = vision.build(section, input_shape, _class_count(section, num_classes))
    if vocab_size:
        grow_vocabulary(model, vocab_size)
    if section.lora:
        model = with_lora(model, section.lora)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in matching(parameters, section.freeze, "model.freeze"):
        parameters[name].requires_grad_(False)
    return model


def rebuild_model(recipe: Recipe, facts: dict[str, Any], deferred: bool = False) -> nn.Module:
    """A run's model, to load its weights into. The caller's generators stay as they were."""
    with keeping_generators(), seeded(recipe.seed):
        model = build_model(for_saved_weights(recipe.model), **facts, deferred=deferred)
    return model.train()  # Weights are saved in this mode, and a module may change them in eval().


def for_saved_weights(section: Model) -> Model:
    """The section with timm's `pretrained` off, since a run's own weights will be loaded."""
    if section.lora:
        return section
    return section.model_copy(update={"pretrained": False}) if is_timm(section.name) else section


def _class_count(section: Model, in_data: int | None) -> int:
    in_args = section.args.get("num_classes")
    if in_args is not None and not (isinstance(in_args, int) and in_args > 0):
        raise InputError(f"model.args.num_classes must be a positive integer, not {in_args!r}.")
    if section.num_classes and in_args not in (None, section.num_classes):
        raise InputError(
            f"model.num_classes is {section.num_classes} but model.args.num_classes is "
            f"{in_args}. Remove one."
        )
    count = section.num_classes or in_args or in_data
    if count is None:
        raise InputError("The data does not tell how many outputs to make. Set model.num_classes.")
    if in_data and in_data > count:
        raise InputError(
            f"model.num_classes is {count}, but the data has {in_data} classes "
            f"(labels up to {in_data - 1}). Set it to {in_data}, or leave it out."
        )
    return count


def _small(section: Model, input_shape: tuple[int, ...] | None, num_classes: int) -> nn.Module:
    net = SMALL[section.name]
    known = inspect.signature(net).parameters
    for key in section.args.keys() - known.keys():
        raise InputError(f"model.args: {section.name} has no '{key}'. It takes {', '.join(known)}.")
    args = section.args | {"num_classes": num_classes}
    if input_shape is not None:
        if section.name == "mlp":
            features = math.prod(input_shape)
            if args.setdefault("in_features", features) != features:
                raise InputError(
                    f"model.args.in_features is {args['in_features']!r}, but an example of shape "
                    f"{input_shape} has {features} values. Leave it out."
                )
        elif len(input_shape) == 3:
            args.setdefault("input_shape", input_shape)
        else:
            raise InputError(
                "model: cnn takes images of shape (channels, height, width), "
                f"but an example has shape {input_shape}."
            )
    try:
        return net(**args)
    except ValidationError as error:
        problem = error.errors()[0]
        key = f"model.args.{problem['loc'][0]}"
        if problem["type"] == "missing_keyword_only_argument":
            raise InputError(f"The data does not tell the input's size. Set {key}.") from None
        raise InputError(f"{key}: {problem['msg']}, not {problem['input']!r}.") from None


def users_model(section: Model, classes_in_data: int | None = None) -> nn.Module:
    """The user's own object, not a copy, or what their factory makes."""
    source = resolve(section.name)
    if isinstance(source, nn.Module):
        if section.args:
            raise InputError("model.args cannot apply to a model that is already built.")
        return source
    classes = {} if section.num_classes is None else {"num_classes": section.num_classes}
    model = source
    if callable(source):
        model = source(**_arguments_for(source, section.args | classes, classes_in_data))
    if not isinstance(model, nn.Module):
        raise InputError(f"model.name must give a torch.nn.Module, not {type(model).__name__}.")
    return model


def _arguments_for(
    factory: Callable[..., Any], args: dict[str, Any], classes: int | None
) -> dict[str, Any]:
    """`args`, checked against the factory, with the data's `num_classes` if it requires one."""
    try:
        signature = inspect.signature(factory, follow_wrapped=False)
    except (TypeError, ValueError):
        return args
    wanted = signature.parameters.get("num_classes")
    if classes and wanted and wanted.default is wanted.empty:
        args = {"num_classes": classes} | args
    try:
        signature.bind(**args)
    except TypeError as error:
        name = getattr(factory, "__name__", "the model")
        raise InputError(f"model.args do not fit {name}{signature}: {error}.") from None
    return args


def refuse_gradient_hooks(model: object) -> None:
    """Raise InputError if a parameter has a gradient hook, which a copy would drop."""
    for name, weight in model.named_parameters() if isinstance(model, nn.Module) else ():
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            raise InputError(
                f"{name} has a gradient hook, which a copy of the model would lose. Pass a "
                "function or a class that builds the model."
            )


def _materialise(model: nn.Module, input_shape: tuple[int, ...] | None) -> None:
    def has_lazy_layers() -> bool:
        return any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers())))

    message = "model: its lazy layers have no size yet. Call it on one batch before passing it."
    if has_lazy_layers() and input_shape is not None:
        try:
            run_on_zeros(model, input_shape)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"{message} (On zeros of shape {input_shape}: {error})") from error
    if has_lazy_layers():
        raise InputError(message)
