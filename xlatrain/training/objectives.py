"""From a model and a batch to a loss and metrics."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from xlatrain.errors import InputError
from xlatrain.hf.library import is_hf_model
from xlatrain.hf.objective import OwnLoss
from xlatrain.recipe.lookup import resolve
from xlatrain.recipe.schema import Recipe
from xlatrain.training.losses import Supervised
from xlatrain.training.model import own_copy
from xlatrain.training.scores import Scores, as_scores
from xlatrain.trees import Tree


def build_objective(recipe: Recipe, examples: int | None) -> Callable[..., Scores]:
    """Gives `objective(model, batch, step=..., indices=...)`."""
    if recipe.objective is None:
        assert recipe.loss is not None
        return Automatic(Supervised(recipe.loss, recipe.data.mixup), OwnLoss(recipe))
    function = own_copy(resolve(recipe.objective.name))
    parameters = inspect.signature(getattr(function, "forward", function)).parameters
    arguments = dict(recipe.objective.args)
    if "dataset_size" in parameters:
        if examples is None:
            raise InputError("The objective takes dataset_size, but the data set has no __len__.")
        arguments["dataset_size"] = examples
    wanted = tuple(name for name in ("step", "indices") if name in parameters)
    return Custom(partial(function, **arguments), wanted)


@dataclass
class Automatic:
    """A Hugging Face model computes its own loss from a dict. Any other is scored on a target."""

    supervised: Supervised
    own_loss: OwnLoss

    def __call__(self, model: nn.Module, batch: Tree, **context: torch.Tensor) -> Scores:
        if is_hf_model(model) and isinstance(batch, dict):
            return self.own_loss(model, batch)
        return self.supervised(model, batch, **context)


@dataclass
class Custom:
    function: Callable[..., Any]
    wanted: tuple[str, ...]

    def __call__(self, model: nn.Module, batch: Tree, **context: torch.Tensor) -> Scores:
        return as_scores(self.function(model, batch, **{n: context[n] for n in self.wanted}))
