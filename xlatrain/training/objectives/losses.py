"""The recipe's `loss`, applied to the model's output and the batch's target."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from xlatrain.backends.protocols import Uploader
from xlatrain.errors import InputError
from xlatrain.recipe.lookup import is_builtin, resolve
from xlatrain.recipe.schema import Data, Loss
from xlatrain.training.objectives.metrics import Mean, Predictions, Scores
from xlatrain.training.objectives.mixing import Mixer
from xlatrain.training.objectives.reductions import DenominatorWatcher, label_normalizer
from xlatrain.training.state import own_copy, trainable_names
from xlatrain.trees import Tree, flatten, map_tensors

_LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "cross_entropy": F.cross_entropy,
    "nll": F.nll_loss,
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
    "bce_with_logits": F.binary_cross_entropy_with_logits,
}
_CLASSIFYING = ("cross_entropy", "nll")
_MOST_CLASSES_SHOWN = 100


class Supervised:
    """Scores `loss(model(*inputs), target)` for a batch `(*inputs, target)`."""

    def __init__(self, section: Loss, data: Data, backend: Uploader) -> None:
        self.name = section.name if is_builtin(section.name) else None
        self.options = dict(section.args)
        self._device_type = backend.device().type
        self.untrained: list[str] = []
        if self.name is None:
            loss = resolve(section.name)
            if isinstance(loss, type):
                loss, self.options = loss(**self.options), {}
            self.loss, self.untrained = own_copy(loss, backend), trainable_names(loss)
        else:
            self.loss = _LOSSES[self.name]
            self.options = _builtin_options(section, backend)
        self.mix = Mixer(data, backend) if data.mixup or data.cutmix else None

    def __call__(self, model: nn.Module, batch: Tree) -> Scores:
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise InputError(
                "A loss needs examples of the form (input, target). For any other kind, set "
                "`objective` to a function of (model, batch)."
            )
        *inputs, target = batch
        if self.mix is None or not model.training:
            return self.score(model(*inputs), target)
        mixed, *targets, share = self.mix(inputs, target)
        output = model(*mixed)
        own, other = (self.score(output, target) for target in targets)
        return replace(own, loss=share * own.loss + (1 - share) * other.loss)  # type: ignore[operator]

    def score(self, output: Tree, target: Any) -> Scores:
        output = map_tensors(lambda t: t.float() if t.is_floating_point() else t, output)
        with torch.autocast(self._device_type, enabled=False):
            if self.name is None:
                return self._score_with_users_loss(output, target)
            output = getattr(output, "logits", output)
            if not isinstance(output, torch.Tensor) or not isinstance(target, torch.Tensor):
                raise InputError(
                    f"{self.name} needs one tensor from the model and one as the target, but got "
                    f"{type(output).__name__} and {type(target).__name__}. Use an `objective`."
                )
            if self.name in _CLASSIFYING:
                return self._score_classes(output, target)
            return self._score_values(output, target)

    def _score_with_users_loss(self, output: Tree, target: Any) -> Scores:
        size = next((len(part) for part in flatten(target)[1] if part.ndim), 1)
        with DenominatorWatcher(size) as watcher:
            returned = self.loss(output, target, **self.options)
        scores = replace(watcher.scores(returned, "A loss"), scored=(output, target))
        if _are_classes(output, target):
            ignored = getattr(self.loss, "ignore_index", watcher.ignore_index)
            accuracy = _accuracy(output, target, -100 if ignored is None else ignored)
            scores.metrics = {"accuracy": accuracy} | scores.metrics
        return scores

    def _score_classes(self, output: torch.Tensor, target: torch.Tensor) -> Scores:
        if target.is_floating_point() and target.shape == output.shape:
            right = output.argmax(1) == target.argmax(1)
            loss = self.loss(output, target, **self.options)
            return Scores(loss, {"accuracy": right.float().mean()})
        if output.ndim == 2 and target.shape == (len(output), 1):
            target = target[:, 0]
        if not _are_classes(output, target):
            raise InputError(
                f"{self.name} needs scores shaped (batch, classes, ...) and whole-number labels "
                f"shaped (batch, ...), but got {list(output.shape)} and {target.dtype} "
                f"{list(target.shape)}. For regression, set loss: mse."
            )
        target = target.long()
        ignored, weights = self.options.get("ignore_index", -100), self.options.get("weight")
        loss = self.loss(output, target, **self.options)
        accuracy = _accuracy(output, target, ignored)
        scores = Scores(loss, {"accuracy": accuracy}, label_normalizer(target, ignored, weights))
        if output.ndim == 2 and output.shape[1] <= _MOST_CLASSES_SHOWN and not output.requires_grad:
            labels = torch.where(target == ignored, -1, target)
            scores.predictions = Predictions(labels, output.argmax(1), output.shape[1])
        return scores

    def _score_values(self, output: torch.Tensor, target: torch.Tensor) -> Scores:
        # Broadcasting (n, 1) against (n,) would compare every output with every target.
        if output.squeeze().shape != target.squeeze().shape:
            raise InputError(
                f"{self.name} needs an output and a target of one shape, but got "
                f"{list(output.shape)} and {list(target.shape)}."
            )
        target = target.reshape(output.shape).float()
        scores = Scores(self.loss(output, target, **self.options))
        if self.name == "bce_with_logits":
            scores.metrics["accuracy"] = ((output > 0) == (target > 0.5)).float().mean()
        return scores


def _builtin_options(section: Loss, backend: Uploader) -> dict[str, Any]:
    options = dict(section.args)
    known = list(inspect.signature(_LOSSES[section.name]).parameters)[2:]
    allowed = [name for name in known if name not in ("size_average", "reduce", "reduction")]
    for name in options:
        if name not in allowed:
            raise InputError(f"loss.args: {section.name} takes {allowed}, not '{name}'.")
        if name in ("weight", "pos_weight"):
            options[name] = backend.upload(torch.as_tensor(options[name], dtype=torch.float32))
    if section.label_smoothing:
        options["label_smoothing"] = section.label_smoothing
    return options


def _are_classes(output: Any, target: Any) -> bool:
    if not isinstance(output, torch.Tensor) or not isinstance(target, torch.Tensor):
        return False
    one_per_score = output.ndim > 1 and target.shape == (output.shape[0], *output.shape[2:])
    return one_per_score and not target.is_floating_point()


def _accuracy(output: torch.Tensor, target: torch.Tensor, ignored: int) -> Mean:
    counted = (target != ignored).float()
    return Mean(((output.argmax(1) == target) * counted).sum() / counted.sum(), counted.sum())
