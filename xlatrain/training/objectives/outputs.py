"""Getting a model's outputs: for prediction, and with their targets for metrics."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import nn

from xlatrain.data.targets import target_in
from xlatrain.errors import InputError
from xlatrain.hf.wrappers import (
    LABELS,
    call_with,
    hf_model_in,
    is_plain,
    needs_labels,
    without_peft,
)
from xlatrain.training.state import HALVES
from xlatrain.trees import Tree

_Parameter = inspect.Parameter


def call_model(model: Any, examples: Any, arguments: int | None) -> Tree:
    """The outputs for a batch that may still have its targets.

    The model gets the first `arguments` parts of a tuple, or with None as many as it takes.
    """
    parameters = inspect.signature(without_peft(model).forward).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    if isinstance(examples, dict) and hf_model_in(model):
        unused = () if needs_labels(model) else LABELS
        return _without_losses(
            call_with(model, {k: v for k, v in examples.items() if k not in unused})
        )
    if isinstance(examples, dict):
        takes_any = _Parameter.VAR_KEYWORD in kinds
        return _without_losses(
            model(**{k: v for k, v in examples.items() if takes_any or k in parameters})
        )
    if not isinstance(examples, tuple | list):
        return only_tensors(model(examples))
    if arguments is None and _Parameter.VAR_POSITIONAL not in kinds:
        arguments = sum(kind < _Parameter.VAR_POSITIONAL for kind in kinds)
    return only_tensors(model(*examples[:arguments]))


def _without_losses(output: Any) -> Tree:
    """A model that is given its labels also returns its loss, which is no example's own."""
    output = only_tensors(output)
    if isinstance(output, dict):
        return {name: part for name, part in output.items() if getattr(part, "ndim", 1)}
    if isinstance(output, tuple):
        kept = tuple(part for part in output if getattr(part, "ndim", 1))
        return kept[0] if len(kept) == 1 < len(output) else kept
    return output


def logits_in(output: Any) -> Any:
    """The scores in what a Hugging Face model gives, or a module that imitates one."""
    output = _without_losses(output)
    return output["logits"] if isinstance(output, dict) and "logits" in output else output


def next_token_aligned(model: Any, logits: Any, labels: Any) -> tuple[Any, Any]:
    """In a causal model each position predicts the next token. Any other's are left alone."""
    inner = hf_model_in(model)
    is_causal = inner and inner.can_generate() and not inner.config.is_encoder_decoder
    if is_causal and getattr(logits, "ndim", 0) == 3 and logits.shape[:2] == labels.shape:
        return logits[:, :-1], labels[:, 1:]
    return logits, labels


@contextmanager
def recording_outputs(model: nn.Module) -> Iterator[list[Tree]]:
    """Yield a list, to which each call of the model appends its output."""
    outputs: list[Tree] = []
    with model.register_forward_hook(lambda _, __, output: outputs.append(only_tensors(output))):
        yield outputs


def outputs_and_targets(model: Any, outputs: list[Tree], examples: Any) -> tuple[Tree, Tree]:
    """The output of the objective's one call of the model, and the batch's target."""
    target = target_in(examples)
    if len(outputs) != 1 or target is None:
        found = "the batch has no target" if target is None else f"it made {len(outputs)} calls"
        raise InputError(
            "eval.metrics and eval.keep_outputs take the objective's one call of the model, and "
            f"the batch's last part or `labels`, but {found}. Have the objective return "
            "`outputs` and `targets` beside `loss`."
        )
    output = outputs[0]
    if isinstance(output, dict) and "logits" in output:
        output = output["logits"]
    if is_plain(model) or (isinstance(examples, dict) and hf_model_in(model)):
        return next_token_aligned(model, logits_in(output), only_tensors(target))
    return output, only_tensors(target)


def upcast(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def only_tensors(output: Any) -> Tree:
    """Keep only tensors. Anything else, such as a transformer's cache, would be the trace's."""
    if isinstance(output, torch.Tensor):
        return upcast(output)
    if isinstance(output, dict) or is_dataclass(output):
        parts = output if isinstance(output, dict) else vars(output)
        return {k: part for k, v in parts.items() if (part := only_tensors(v)) is not None}
    return tuple(map(only_tensors, output)) if isinstance(output, list | tuple) else None
