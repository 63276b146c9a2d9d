"""From a model and a batch to a loss and metrics."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from xlatrain.backends.protocols import Uploader
from xlatrain.data.targets import target_in
from xlatrain.errors import InputError
from xlatrain.hf.objective import OwnLoss
from xlatrain.hf.wrappers import has_usual_loss, hf_model_in
from xlatrain.recipe.lookup import is_builtin, resolve
from xlatrain.recipe.schema import Named, Recipe
from xlatrain.training.objectives.losses import Supervised
from xlatrain.training.objectives.metrics import Mean, Scores
from xlatrain.training.objectives.outputs import logits_in, next_token_aligned
from xlatrain.training.objectives.reductions import DenominatorWatcher
from xlatrain.training.state import own_copy, trainable_names


@dataclass
class UserFunction:
    """A user's objective or step, which also gets whatever it has a parameter for."""

    function: partial[Any]
    wanted: tuple[str, ...]
    # The parameters that it has, if it is a module, and would have liked trained.
    untrained: list[str]

    @classmethod
    def of(cls, section: Named, examples: int | None, backend: Uploader) -> Self:
        given = resolve(section.name)
        function = own_copy(given, backend)
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
        arguments = dict(section.args)
        if "dataset_size" in parameters:
            if examples is None:
                raise InputError("Your function takes dataset_size, but the data has no __len__.")
            arguments["dataset_size"] = examples
        wanted = tuple(name for name in ("step", "indices") if name in parameters)
        return cls(partial(function, **arguments), wanted, trainable_names(given))

    @property
    def users_code(self) -> Callable[..., Any]:
        return self.function.func

    def call(self, *arguments: Any, **context: torch.Tensor) -> Any:
        return self.function(*arguments, **{name: context[name] for name in self.wanted})


class Custom(UserFunction):
    """The recipe's `objective`."""

    def __call__(self, model: nn.Module, batch: Any, **context: torch.Tensor) -> Scores:
        with DenominatorWatcher(len(context["indices"])) as watcher:
            result = self.call(model, batch, **context)
        return watcher.scores(result)


@dataclass
class Automatic:
    """The recipe's `loss`, or for a Hugging Face model that is given a dict, the model's own."""

    supervised: Supervised
    own_loss: OwnLoss

    @property
    def users_code(self) -> Callable[..., Any]:
        return self.supervised.loss

    @property
    def untrained(self) -> list[str]:
        return self.supervised.untrained

    def __call__(self, model: nn.Module, batch: Any, **context: torch.Tensor) -> Scores:
        if not (isinstance(batch, dict) and hf_model_in(model)):
            return self.supervised(model, batch)
        if has_usual_loss(model):
            return Scores.of(self.own_loss(model, batch))
        # Any other may weigh its classes, add up its examples' losses, or compare examples.
        with DenominatorWatcher(len(context["indices"])) as watcher:
            found = self.own_loss(model, batch)
        if "loss" not in found:
            scores = self._from_outputs(model, found.pop("output"), batch)
            return replace(scores, metrics=scores.metrics | found)
        # `weight` counts the labels of the accuracy, which need not be all that the loss is over.
        accuracy = (
            {"accuracy": Mean(found.pop("accuracy"), found.pop("weight"))}
            if "weight" in found
            else {}
        )
        scores = watcher.scores(found)
        return replace(scores, metrics=accuracy | scores.metrics)

    def _from_outputs(self, model: nn.Module, output: Any, batch: dict[str, Any]) -> Scores:
        """The recipe's loss, for a module that holds a Hugging Face model and gives only scores."""
        if (labels := target_in(batch)) is None or self.supervised.mix:
            raise InputError(
                f"{type(model).__name__} gave no loss for a batch of {', '.join(batch)}. Add "
                "`labels` to the examples and turn mixing off, or set `objective`."
            )
        logits, labels = next_token_aligned(model, logits_in(output), labels)
        if isinstance(logits, torch.Tensor) and labels.ndim == 2 and logits.ndim == 3:
            logits, labels = logits.flatten(0, 1), labels.flatten()  # The classes come last.
        return self.supervised.score(logits, labels)


def build_objective(
    recipe: Recipe, examples: int | None, backend: Uploader
) -> Custom | Automatic | None:
    """Give `objective(model, batch, step=..., indices=...)`. A run with a `step` may have none."""
    if recipe.objective is not None:
        return Custom.of(recipe.objective, examples, backend)
    if recipe.loss is None:
        return None
    return Automatic(Supervised(recipe.loss, recipe.data, backend), OwnLoss(recipe))


def is_known_to_add_up(recipe: Recipe, model: nn.Module) -> bool:
    """Whether the loss is one of ours, or that of a usual Hugging Face head, and needs no trial."""
    if recipe.objective is not None or recipe.loss is None or not is_builtin(recipe.loss.name):
        return False
    return hf_model_in(model) is None or has_usual_loss(model)
