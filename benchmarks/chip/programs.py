"""Each twin's program. Call these in a process that has not loaded torch_xla."""

from typing import Any

import jax
import optax
import torch
import torchvision
import transformers

from benchmarks.twins import gpt, resnet
from benchmarks.twins.llama import Llama, stacked
from benchmarks.twins.t5 import T5
from benchmarks.twins.training import Twin, lower, mesh_of, shapes_of
from xlatrain.data.sources.text.loading import example_batch
from xlatrain.recipe.schema import Recipe
from xlatrain.tpu.compiler import HloProgram


def llama(recipe: Recipe, cores: int, **form: Any) -> HloProgram:
    """`form` has options of `Llama`, and the type in which the `weights` are kept."""
    model, kept = (
        _on_meta(transformers.AutoModelForCausalLM, recipe),
        form.pop("weights", "float32"),
    )
    loss = Llama(model.config, mesh_of(cores) if recipe.parallel != "replicas" else None, **form)
    weights = {name: shape.update(dtype=kept) for name, shape in shapes_of(model).items()}
    weights = jax.eval_shape(stacked, weights) if loss.scans else weights
    batch = {"input_ids": _text(recipe)["input_ids"]}
    twin = Twin(loss, weights, batch, _optimizer(recipe))
    return lower(twin, cores, recipe.parallel, "cpu" if loss.interprets else "tpu")


def t5(recipe: Recipe, cores: int) -> HloProgram:
    model = _on_meta(transformers.AutoModelForSeq2SeqLM, recipe)
    twin = Twin(T5(model.config), shapes_of(model), _text(recipe), _optimizer(recipe))
    return lower(twin, cores, recipe.parallel)


def resnet50(recipe: Recipe, cores: int) -> HloProgram:
    with torch.device("meta"):
        model = torchvision.models.resnet50()
    statistics = {
        name: jax.ShapeDtypeStruct(buffer.shape, "float32")
        for name, buffer in model.named_buffers()
        if buffer.is_floating_point()
    }
    rows, side = recipe.batch_size, recipe.data.image_size
    batch = {"images": jax.ShapeDtypeStruct((rows, side, side, 3), "uint8"), "labels": _ids(rows)}
    weights = jax.eval_shape(resnet.channels_last, shapes_of(model))
    twin = Twin(resnet.loss, weights, batch, _optimizer(recipe), statistics)
    return lower(twin, cores, recipe.parallel)


def plain_gpt(cores: int, width: int, depth: int, tokens: int = 2048) -> HloProgram:
    batch = {"input_ids": _ids(1, tokens + 1)}
    return lower(Twin(gpt.loss, gpt.shapes(width, depth), batch, optax.sgd(1e-4)), cores, "spmd")


def _on_meta(auto_class: Any, recipe: Recipe) -> torch.nn.Module:
    with torch.device("meta"):
        return auto_class.from_config(transformers.AutoConfig.for_model(**recipe.model.args))


def _text(recipe: Recipe) -> dict[str, jax.ShapeDtypeStruct]:
    example = example_batch(recipe.data, recipe.model, recipe.batch_size)
    return {name: _ids(*rows.shape) for name, rows in example.items()}


def _ids(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "int32")


def _optimizer(recipe: Recipe) -> optax.GradientTransformation:
    section = recipe.optimizer
    lr, decay = section.lr, section.weight_decay or 0.0
    rules = {
        "adamw": optax.adamw(lr, weight_decay=decay),
        "adafactor": optax.adafactor(lr),
        "sgd": optax.chain(optax.add_decayed_weights(decay), optax.sgd(lr, section.momentum)),
    }
    clipping = [optax.clip_by_global_norm(section.clip_norm)] if section.clip_norm else []
    return optax.chain(*clipping, rules[section.name])
