"""The objective that a `loss` stands for."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from xlatrain.backends.xla.transfer import upload
from xlatrain.errors import InputError
from xlatrain.recipe.lookup import is_builtin, resolve
from xlatrain.recipe.schema import Loss
from xlatrain.training.model import own_copy
from xlatrain.training.scores import Guesses, Mean, Scores, as_scores
from xlatrain.trees import Tree, map_tensors

_LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "cross_entropy": F.cross_entropy,
    "nll": F.nll_loss,
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
    "bce_with_logits": F.binary_cross_entropy_with_logits,
}
_CLASSIFYING = ("cross_entropy", "nll")
_MIXUP_QUANTILES = 1024
_MOST_CLASSES_SHOWN = 100


class Supervised:
    """`loss(model(*inputs), target)` for a batch `(*inputs, target)`."""

    def __init__(self, section: Loss, mixup: float) -> None:
        self.name = section.name if is_builtin(section.name) else None
        self.options = dict(section.args)
        if self.name is None:
            loss = resolve(section.name)
            if isinstance(loss, type):
                loss, self.options = loss(**self.options), {}
            self.loss = own_copy(loss)
        else:
            self.loss = _LOSSES[self.name]
            self.options = _builtin_options(section)
        # Beta's sampler does not run on the device, so a draw picks one of its quantiles.
        self.mixing_shares = upload(_beta_quantiles(mixup)) if mixup else None

    def __call__(self, model: nn.Module, batch: Tree, **_: torch.Tensor) -> Scores:
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise InputError(
                "A loss needs examples of the form (input, target). For any other kind, set "
                "`objective` to a function of (model, batch)."
            )
        *inputs, target = batch
        if self.mixing_shares is None or not model.training:
            return self._score(model(*inputs), target)
        pick = torch.randint(_MIXUP_QUANTILES, (1,), device=target.device)
        share = self.mixing_shares.index_select(0, pick)[0]
        share = torch.maximum(share, 1 - share)  # So that accuracy is of the stronger label.
        output = model(*(share * x + (1 - share) * x.roll(1, 0) for x in inputs))
        own, other = self._score(output, target), self._score(output, target.roll(1, 0))
        return own | {"loss": share * own["loss"] + (1 - share) * other["loss"]}

    def _score(self, output: Tree, target: Any) -> Scores:
        output = map_tensors(lambda t: t.float() if t.is_floating_point() else t, output)
        with torch.autocast("xla", enabled=False):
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
        scores = as_scores(self.loss(output, target, **self.options))
        if not _are_classes(output, target):
            return scores
        ignored = getattr(self.loss, "ignore_index", -100)
        labelled = _label_scores(output, target, ignored, getattr(self.loss, "weight", None))
        # Only PyTorch's own losses are known to average over the labels that count.
        if type(self.loss) not in (nn.CrossEntropyLoss, nn.NLLLoss):
            labelled = {"accuracy": labelled["accuracy"]}
        return labelled | scores

    def _score_classes(self, output: torch.Tensor, target: torch.Tensor) -> Scores:
        if target.is_floating_point() and target.shape == output.shape:
            right = output.argmax(1) == target.argmax(1)
            loss = self.loss(output, target, **self.options)
            return {"loss": loss, "accuracy": right.float().mean()}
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
        scores = {"loss": loss, **_label_scores(output, target, ignored, weights)}
        if output.ndim == 2 and output.shape[1] <= _MOST_CLASSES_SHOWN and not output.requires_grad:
            labels = torch.where(target == ignored, -1, target)
            scores["guesses"] = Guesses(torch.stack([labels, output.argmax(1)]), output.shape[1])
        return scores

    def _score_values(self, output: torch.Tensor, target: torch.Tensor) -> Scores:
        # Broadcasting (n, 1) against (n,) would compare every output with every target.
        if output.squeeze().shape != target.squeeze().shape:
            raise InputError(
                f"{self.name} needs an output and a target of one shape, but got "
                f"{list(output.shape)} and {list(target.shape)}."
            )
        target = target.reshape(output.shape).float()
        scores = {"loss": self.loss(output, target, **self.options)}
        if self.name == "bce_with_logits":
            scores["accuracy"] = ((output > 0) == (target > 0.5)).float().mean()
        return scores


def _builtin_options(section: Loss) -> dict[str, Any]:
    options = dict(section.args)
    known = list(inspect.signature(_LOSSES[section.name]).parameters)[2:]
    allowed = [name for name in known if name not in ("size_average", "reduce", "reduction")]
    for name in options:
        if name not in allowed:
            raise InputError(f"loss.args: {section.name} takes {allowed}, not '{name}'.")
        if name in ("weight", "pos_weight"):
            options[name] = upload(torch.as_tensor(options[name], dtype=torch.float32))
    if section.label_smoothing:
        options["label_smoothing"] = section.label_smoothing
    return options


def _are_classes(output: Any, target: Any) -> bool:
    if not isinstance(output, torch.Tensor) or not isinstance(target, torch.Tensor):
        return False
    one_per_score = output.ndim > 1 and target.shape == (output.shape[0], *output.shape[2:])
    return one_per_score and not target.is_floating_point()


def _label_scores(
    output: torch.Tensor, target: torch.Tensor, ignored: int, class_weights: torch.Tensor | None
) -> Scores:
    """The loss is a mean over `weight`, which class weights move away from the labels' count."""
    counts = (target != ignored).float()
    count = counts.sum()
    accuracy = ((output.argmax(1) == target) * counts).sum() / count
    weight = count
    if isinstance(class_weights, torch.Tensor):
        weight = (class_weights[target.clamp(0, len(class_weights) - 1)] * counts).sum()
    return {"weight": weight, "accuracy": Mean(accuracy, count)}


@cache
def _beta_quantiles(alpha: float) -> torch.Tensor:
    draws = np.random.default_rng(0).beta(alpha, alpha, 256 * _MIXUP_QUANTILES)
    middles = (np.arange(_MIXUP_QUANTILES) + 0.5) / _MIXUP_QUANTILES
    return torch.tensor(np.quantile(draws, middles), dtype=torch.float32)
