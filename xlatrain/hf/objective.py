"""The objective of a Hugging Face model: its own loss, weighed by the labels that it covers."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from xlatrain.errors import InputError
from xlatrain.hf.wrappers import call_with, hf_model_in, is_plain, loss_in, with_masked_labels
from xlatrain.recipe.schema import Loss, Recipe


class OwnLoss:
    """An objective that gives a Hugging Face model's own loss, and its accuracy."""

    def __init__(self, recipe: Recipe) -> None:
        assert recipe.loss is not None
        loss = recipe.loss
        self.smoothing = loss.label_smoothing
        is_mixed = recipe.data.mixup or recipe.data.cutmix
        self.is_replaced = bool(loss.name != Loss().name or loss.args or is_mixed)

    def __call__(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        """A module that holds such a model may compute no loss. Its `output` is then given."""
        inner, batch = hf_model_in(model), with_masked_labels(model, batch)
        with _ModelWatcher(inner.config, self.smoothing) as seen:
            loss = loss_in(output := call_with(model, batch))
        if loss is None and not is_plain(model):
            return {"output": output, **_tokens(batch)}
        if self.is_replaced:
            raise InputError(
                "A Hugging Face model computes its own loss, so loss.name, loss.args and "
                "mixing have no effect. Remove them, or set `objective` to your own function."
            )
        if loss is None:
            raise InputError(
                f"{type(model).__name__} gave no loss for a batch of {', '.join(batch)}. Add "
                "`labels` to the examples, or set `objective` to your own function."
            )
        if self.smoothing and not seen.scores:
            raise InputError("loss.label_smoothing: this model's loss is not a cross entropy.")
        scores = {"loss": loss, **seen.scores, **_tokens(batch)}
        if "tokens" in scores and inner.config.is_encoder_decoder and inner.can_generate():
            scores["tokens"] += scores.get("weight", 0)
        return scores


def _tokens(batch: dict[str, Any]) -> dict[str, Any]:
    if (ids := batch.get("input_ids")) is None:
        return {}
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    if mask is None and positions is not None and positions.shape == ids.shape:
        # Packed rows: 0 is padding, but for the one before each example's 1.
        return {"tokens": (positions > 0).sum() + (positions == 1).sum()}
    return {"tokens": ids.numel() if mask is None or mask.ndim > 2 else mask.sum()}


class _ModelWatcher(TorchFunctionMode):
    """Smooths and scores the model's cross entropy, and skips a layer drop whose rate is 0.

    It watches the call itself, since models differ in how they shift and mask labels.
    """

    def __init__(self, config: Any, smoothing: float) -> None:
        super().__init__()
        rates = {rate for key, rate in vars(config).items() if "layerdrop" in key}
        self.drops_no_layer = rates == {0}
        self.smoothing = smoothing
        self.scores: dict[str, Any] = {}

    def for_second_run(self) -> Self:
        """`remat` enters it again, or a recomputed loss would not be smoothed."""
        return self

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # BART, OPT and others draw on the host whether to skip a layer, which no replay could do.
        if self.drops_no_layer and function is torch.rand and args == ([],) and not kwargs:
            return 1.0
        if function is not F.cross_entropy or args[1].is_floating_point():
            return function(*args, **kwargs)
        logits, labels = args[0].float(), args[1]
        if self.smoothing:
            kwargs["label_smoothing"] = self.smoothing
        loss = function(logits, labels, **kwargs)  # First, as a chunked one also finds the argmax.
        if not self.scores:
            counted = labels != kwargs["ignore_index"]
            right = counted & (logits.argmax(1) == labels)
            self.scores = {"weight": counted.sum(), "accuracy": right.sum() / counted.sum()}
        return loss
