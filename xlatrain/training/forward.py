"""The model's half of a step: from a batch to gradients, scores or outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from xlatrain.compiled.operations.corrections import Corrections, corrected
from xlatrain.compiled.remat import modules_to_recompute, recomputing
from xlatrain.compiled.safety.python_state import PythonState
from xlatrain.data.feed.table import take
from xlatrain.data.splits import Splits
from xlatrain.errors import InputError
from xlatrain.recipe.lookup import resolve
from xlatrain.recipe.schema import Recipe
from xlatrain.sharding.folding import unfold
from xlatrain.training.layout import Groups
from xlatrain.training.model import HALVES, DeviceModel, own_copy
from xlatrain.training.objectives import build_objective
from xlatrain.training.scores import Guesses, weigh
from xlatrain.trees import Tree, map_tensors


class Forward:
    """Each method takes `(groups, batch, table, step)`, and gives changed groups and a result."""

    def __init__(self, recipe: Recipe, model: DeviceModel, data: Splits, examples: int | None):
        self._model, self._placement = model, model.placement
        self._in_bf16 = recipe.precision == "bf16"
        self._recomputed = modules_to_recompute(model.module, recipe.remat)
        self.objective = build_objective(recipe, examples)
        transforms = (data.prepare, resolve(recipe.data.device_transform))
        self.transforms = [own_copy(transform) for transform in transforms if transform]
        self.norms = [
            module
            for module in model.module.modules()
            if isinstance(module, _BatchNorm) and module.track_running_stats
        ]
        roots = {"model": model.module, "objective": self.objective, "transform": self.transforms}
        self.python_state = PythonState(roots, model.names_by_id())

    def gradients(self, groups: Groups, *inputs: Tree) -> tuple[Groups, Tree]:
        with (
            self._running(groups, inputs[0], training=True),
            recomputing(self._recomputed, corrected),
        ):
            loss, result = self._score(*inputs)
            if not loss.requires_grad:
                raise InputError("The loss does not depend on any parameter that is trained.")
            loss.backward()
            # Weighed afterwards, so that hooks see the gradients that they would in PyTorch.
            share = result["sums"]["loss"][1]
            gradients = {
                name: torch.where(share > 0, weight.grad * share, 0)
                for name, weight in self._model.weights.items()
                if weight.grad is not None
            }
            result["gradients"] = self._placement.pin(gradients)
            return {"buffers": self._model.current_buffers()}, result

    def scores(self, groups: Groups, *inputs: Tree) -> tuple[Groups, Tree]:
        with self._running(groups, inputs[0], training=False), torch.no_grad():
            return {}, self._score(*inputs)[1]

    def outputs(
        self, groups: Groups, batch: Tree, table: Tree, _: Any, arguments: int | None
    ) -> tuple[Groups, Tree]:
        """The model gets the first `arguments` parts of each example."""
        model = self._model.module
        with self._running(groups, batch, training=False), torch.no_grad():
            with self._tracing(batch, table) as (examples, corrections):
                if isinstance(examples, dict):
                    output = model(**examples)
                elif isinstance(examples, tuple | list):
                    output = model(*examples[:arguments])
                else:
                    output = model(examples)
            result = {"output": _tensors_in(output), "bad_indices": corrections.bad_indices}
            return {}, self._placement.pin_whole(result)

    def statistics(self, groups: Groups, *inputs: Tree) -> tuple[Groups, Tree]:
        """Each BatchNorm's mean and variance over this batch alone."""
        momenta = [norm.momentum for norm in self.norms]
        names = self._model.names_by_id()
        try:
            for norm in self.norms:
                norm.momentum = 1.0
            with self._running(groups, inputs[0], training=True), torch.no_grad():
                bad_indices = self._score(*inputs)[1]["bad_indices"]
                tracked = (t for norm in self.norms for t in (norm.running_mean, norm.running_var))
                found = {names[id(tensor)]: tensor.clone() for tensor in tracked}  # type: ignore[union-attr]
                return {}, {
                    "statistics": self._placement.pin_whole(found),
                    "bad_indices": bad_indices,
                }
        finally:
            for norm, momentum in zip(self.norms, momenta, strict=True):
                norm.momentum = momentum

    def _score(self, batch: Tree, table: Tree, step: torch.Tensor) -> tuple[torch.Tensor, Tree]:
        indices = batch["indices"]
        with self._tracing(batch, table) as (examples, corrections):
            scores = self.objective(self._model.module, examples, step=step, indices=indices)
        loss, sums = weigh(scores, len(indices))
        result = {"sums": sums, "bad_indices": corrections.bad_indices}
        if isinstance(guesses := scores.get("guesses"), Guesses):
            result["guesses"] = {guesses.classes: guesses.pairs}
        return loss, self._placement.pin_whole(result)

    @contextmanager
    def _running(self, groups: Groups, batch: Tree, training: bool) -> Iterator[None]:
        module = self._model.module
        module.train(training)
        splitting = self._placement.splitting_activations(module, len(batch["indices"]))
        # Autograd's threads number their nodes apart, so gradients of gradients would be added
        # up in another order at each trace.
        on_this_thread = torch.autograd.set_multithreading_enabled(False)
        with on_this_thread, self._model.bound(groups), splitting:
            versions = {name: weight._version for name, weight in self._model.weights.items()}
            yield
            for name, weight in self._model.weights.items():
                if weight._version != versions[name]:
                    raise InputError(
                        f"The model changes its parameter {name} in place during the forward pass, "
                        "so the cores' weights could drift apart. Make it a buffer, or change it "
                        "in your optimizer's step."
                    )

    @contextmanager
    def _tracing(self, batch: Tree, table: Tree) -> Iterator[tuple[Tree, Corrections]]:
        examples = unfold(batch["examples"]) if table is None else take(table, batch["indices"])
        examples = map_tensors(_widened, examples)
        with corrected() as corrections:
            for transform in self.transforms:
                examples = transform(examples, self._model.module.training)
            with torch.autocast("xla", torch.bfloat16, enabled=self._in_bf16):
                yield examples, corrections


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def _tensors_in(output: Any) -> Tree:
    """Anything else, such as a transformer's cache, would be left over from tracing."""
    if isinstance(output, torch.Tensor):
        return _widened(output)
    if isinstance(output, dict) or is_dataclass(output):
        parts = output if isinstance(output, dict) else vars(output)
        return {k: part for k, v in parts.items() if (part := _tensors_in(v)) is not None}
    return tuple(map(_tensors_in, output)) if isinstance(output, list | tuple) else None
