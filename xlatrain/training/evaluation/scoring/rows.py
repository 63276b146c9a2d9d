"""Outputs and targets of any shape as a table, with a row for each example, pixel or token."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from xlatrain.errors import InputError
from xlatrain.recipe.lookup import is_builtin, resolve
from xlatrain.recipe.schema import Loss
from xlatrain.trees import Tree


class Rows(NamedTuple):
    """Scores shaped (rows, outputs), and targets of that shape or else a class for each row."""

    scores: torch.Tensor
    targets: torch.Tensor

    @property
    def are_classes(self) -> bool:
        return self.targets.ndim == 1


@dataclass(frozen=True)
class Convention:
    """What the loss and the model tell about the outputs."""

    # A target shaped like the scores is one class, as a distribution.
    is_exclusive: bool = False
    are_logits: bool = False
    classes_last: bool = False
    ignored: int = -100

    @classmethod
    def of(cls, section: Loss | None, classes_last: bool) -> Self:
        if section is None:
            return cls(classes_last=classes_last)
        loss: Any = section.name if is_builtin(section.name) else resolve(section.name)
        kind = loss if isinstance(loss, type) else type(loss)
        return cls(
            loss in ("cross_entropy", "nll") or issubclass(kind, nn.CrossEntropyLoss),
            loss == "bce_with_logits" or issubclass(kind, nn.BCEWithLogitsLoss),
            classes_last,
            section.args.get("ignore_index", getattr(loss, "ignore_index", -100)),
        )

    def rows(self, output: Tree, target: Tree) -> Rows:
        if isinstance(output, dict) and "out" in output:  # torchvision's segmentation models.
            output = output["out"]
        if not (isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)):
            raise InputError(
                "eval.metrics: built-in metrics need one tensor of outputs and one of targets. "
                "Have an objective return `outputs` and `targets`, or give a function of your own."
            )
        if output.squeeze().shape == target.squeeze().shape:
            return self._of_one_shape(output, target.reshape(output.shape))
        if target.ndim == output.ndim > 1 and target.shape[1] == 1:
            target = target[:, 0]
        for axis in (-1, 1) if self.classes_last else (1, -1):
            if output.ndim > 1 and (scores := output.movedim(axis, -1)).shape[:-1] == target.shape:
                return Rows(scores.flatten(0, -2), target.flatten().long())
        raise InputError(
            f"eval.metrics: outputs of shape {list(output.shape)} do not fit targets of shape "
            f"{list(target.shape)}. Have an objective return `outputs` and `targets`."
        )

    def _of_one_shape(self, output: torch.Tensor, target: torch.Tensor) -> Rows:
        # One number for each example, or a mask with no axis of channels.
        if output.ndim == 1 or (output.ndim == 3 and not (self.is_exclusive or self.classes_last)):
            return Rows(output.reshape(-1, 1), target.reshape(-1, 1).float())
        axis = -1 if self.classes_last else 1
        scores, targets = (t.movedim(axis, -1).flatten(0, -2).float() for t in (output, target))
        is_one_class = self.is_exclusive and not self.classes_last and scores.shape[1] > 1
        return Rows(scores, targets.argmax(1) if is_one_class else targets)
