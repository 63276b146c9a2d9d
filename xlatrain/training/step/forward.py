"""The model's half of a step: from a batch to gradients, scores or outputs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from xlatrain.compiled.asserts import Asserts
from xlatrain.compiled.capture.python_state import PythonState
from xlatrain.compiled.context import step_context
from xlatrain.compiled.state import NamedState, TrainState
from xlatrain.compiled.transforms.attention.choosing import Attention
from xlatrain.compiled.transforms.remat import modules_to_recompute, recomputing
from xlatrain.data.loading.table import Table, take
from xlatrain.data.splits import Splits
from xlatrain.errors import InputError
from xlatrain.hf.packing import unpacked
from xlatrain.hf.wrappers import without_caches
from xlatrain.models.modes import modes_of, restore_modes
from xlatrain.recipe.lookup import resolve
from xlatrain.recipe.schema import Recipe
from xlatrain.sharding.shards import unfold
from xlatrain.training.objectives.metrics import Predictions, Sum, Sums, weigh
from xlatrain.training.objectives.objective import UserFunction, build_objective
from xlatrain.training.objectives.outputs import (
    call_model,
    only_tensors,
    outputs_and_targets,
    recording_outputs,
    upcast,
)
from xlatrain.training.objectives.reductions import UNTRIED, Reduction
from xlatrain.training.state import DeviceModel, own_copy
from xlatrain.training.step.batches import Batch
from xlatrain.trees import Named, Tree, map_tensors
from xlatrain.worker.identity import Worker

_UNCHANGED: NamedState = TrainState({}, {}, {}, {})
# (outputs, targets, indices) -> what validation keeps of a batch.
Observer = Callable[[Tree, Tree, torch.Tensor], Tree]
Augment = Callable[[Tree], Tree]


class BatchResult(NamedTuple):
    """What one pass of the model over one batch gives."""

    asserts: Asserts
    sums: Sums | None = None
    # Multiplied by the loss's normalizer, so that they add up over batches and cores.
    gradients: Named | None = None
    predictions: Predictions | None = None
    # The loss is a sum over the examples, and no mean.
    is_sum: bool = False
    output: Any = None
    # What a `loss` was given, if it is validated over the whole set.
    scored: Tree = None


class Forward:
    """Runs the model on a batch. `table` is the data set, if that is kept on the device.

    `gradients`, `scores`, `outputs` and `statistics` are functions of the state, to be compiled.
    """

    def __init__(
        self, recipe: Recipe, model: DeviceModel, data: Splits, examples: int | None, worker: Worker
    ) -> None:
        self.model, self._placement, self._backend = model, model.placement, worker.backend
        self._in_bf16 = recipe.precision == "bf16"
        self.batches_in_step = worker.replicas * recipe.accumulate
        self._recomputed = modules_to_recompute(model.module, recipe.remat)
        self._keeps_products = recipe.remat_keeps == "products"
        mesh = model.placement.mesh
        self.attention = Attention(recipe.attention, worker.notice, mesh, worker.within_replica)
        if recipe.attention != "auto" and worker.backend.device().type == "cpu":
            worker.notice(f"attention: {recipe.attention} has no effect under backend: torch.")
        self.objective = build_objective(recipe, examples, worker.backend)
        self.own_step = (
            UserFunction.of(recipe.step, examples, worker.backend) if recipe.step else None
        )
        transforms = (data.prepare, resolve(recipe.data.device_transform))
        self.transforms = [own_copy(t, worker.backend) for t in transforms if t]
        self.norms = [
            module
            for module in model.module.modules()
            if isinstance(module, _BatchNorm) and module.track_running_stats
        ]
        roots: dict[str, Any]
        roots = {"model": model.module, "objective": self.objective, "transform": self.transforms}
        roots |= {"step": self.own_step} if self.own_step else {}
        self.python_state = PythonState(roots, model.names_by_id())

        loss = self.objective and self.objective.users_code
        others = [m for m in (loss, *self.transforms) if isinstance(m, nn.Module)]
        self.modules = [model.module, *others]
        self._training_modes = modes_of(*self.modules)

    def gradients(
        self,
        state: NamedState,
        batch: Batch,
        table: Table | None,
        step: torch.Tensor,
        reduction: Reduction = UNTRIED,
    ) -> tuple[NamedState, BatchResult]:
        with self.training(state, batch) as asserts:
            examples = self.examples(batch, table)
            return self.differentiate(state, examples, batch["indices"], step, asserts, reduction)

    def differentiate(
        self,
        state: NamedState,
        examples: Any,
        indices: torch.Tensor,
        step: torch.Tensor,
        asserts: Asserts,
        reduction: Reduction,
    ) -> tuple[NamedState, BatchResult]:
        """Inside `training`: run the objective and its backward pass."""
        with self.refusing_changed_weights():
            loss, result = self._score(
                examples, indices, step, asserts, reduction, self.batches_in_step
            )
            if not loss.requires_grad:
                raise InputError("The loss does not depend on any parameter that is trained.")
            loss.backward()
            # Weighed afterwards, so that hooks see the gradients that they would in PyTorch.
            normalizer = (result.sums or {})["loss"][1]
            gradients = {
                name: torch.where(normalizer > 0, weight.grad * normalizer, 0)
                for name, weight in self.model.weights.items()
                if weight.grad is not None and name in state.weights
            }
            result = self._placement.pin_whole(result._replace(scored=None))
            changes = _UNCHANGED._replace(buffers=self.model.current_buffers())
            gradients = self._placement.pin_gradients(gradients, state.weights)
            return changes, result._replace(gradients=self._placement.stacks.stack(gradients))

    def scores(
        self,
        state: NamedState,
        batch: Batch,
        table: Table | None,
        step: torch.Tensor,
        reduction: Reduction,
        observe: Observer | None = None,
    ) -> tuple[NamedState, BatchResult]:
        """With `observe`, the result's `output` is what that makes of the outputs and targets."""
        with self._evaluating(state, len(batch["indices"])) as asserts:
            examples = self.examples(batch, table)
            _, result = self._score(
                examples, batch["indices"], step, asserts, reduction, observe=observe
            )
            if not reduction.most_scored_examples:
                result = result._replace(scored=None)
            return _UNCHANGED, self._placement.pin_whole(result)

    def outputs(
        self,
        state: NamedState,
        batch: Batch,
        table: Table | None,
        _: torch.Tensor,
        arguments: int | None,
        augment: Augment | None = None,
    ) -> tuple[NamedState, BatchResult]:
        """Call the model on the first `arguments` parts of each example."""
        with self._evaluating(state, len(batch["indices"])) as asserts:
            examples = self.examples(batch, table, augment)
            with self.autocast():
                output = call_model(self.model.module, examples, arguments)
            return _UNCHANGED, self._placement.pin_whole(BatchResult(dict(asserts), output=output))

    def statistics(
        self, state: NamedState, batch: Batch, table: Table | None, step: torch.Tensor
    ) -> tuple[NamedState, BatchResult]:
        """Give each BatchNorm's mean and variance over this batch alone, by buffer name."""
        momenta = [norm.momentum for norm in self.norms]
        names = self.model.names_by_id()
        try:
            for norm in self.norms:
                norm.momentum = 1.0
            with self.training(state, batch) as asserts, torch.no_grad():
                self._score(self.examples(batch, table), batch["indices"], step, asserts)
                tracked = (t for norm in self.norms for t in (norm.running_mean, norm.running_var))
                found = {names[id(tensor)]: tensor.clone() for tensor in tracked}  # type: ignore[union-attr]
                result = BatchResult(dict(asserts), output=found)
                return _UNCHANGED, self._placement.pin_whole(result)
        finally:
            for norm, momentum in zip(self.norms, momenta, strict=True):
                norm.momentum = momentum

    @contextmanager
    def training(self, state: NamedState, batch: Batch) -> Iterator[Asserts]:
        """Have the model hold `state`, in training mode. Yields its device-side asserts."""
        with (
            self._holding(state, len(batch["indices"])) as asserts,
            self.recomputing(self._recomputed, self._keeps_products),
        ):
            yield asserts

    @contextmanager
    def generating(self, state: NamedState, rows: int) -> Iterator[Asserts]:
        """Have the model hold `state` as in evaluation, to decode so many rows at once."""
        with self._evaluating(state, rows) as asserts, self.autocast(), unpacked():
            yield asserts

    @contextmanager
    def recomputing(self, modules: list[nn.Module], keeps_products: bool = False) -> Iterator[None]:
        uncached = without_caches(self.model.module) if modules else nullcontext()
        with uncached, recomputing(modules, keeps_products):
            yield

    def examples(self, batch: Batch, table: Table | None, augment: Augment | None = None) -> Any:
        """The batch as the user's code gets it: after the transforms, or else after `augment`."""
        examples = unfold(batch["examples"]) if table is None else take(table, batch["indices"])
        examples = map_tensors(upcast, examples)
        if augment:
            return augment(examples)
        for transform in self.transforms:
            examples = transform(examples, self.model.module.training)
        return examples

    def autocast(self, cache: bool = True) -> torch.autocast:
        return torch.autocast(self._backend.device().type, torch.bfloat16, self._in_bf16, cache)

    def _score(
        self,
        examples: Any,
        indices: torch.Tensor,
        step: torch.Tensor,
        asserts: Asserts,
        reduction: Reduction = UNTRIED,
        batches: int = 1,
        observe: Observer | None = None,
    ) -> tuple[torch.Tensor, BatchResult]:
        assert self.objective is not None
        model, observed = self.model.module, None
        recording: Any = recording_outputs(model) if observe else nullcontext()
        with self.autocast(), recording as outputs:
            scores = self.objective(model, examples, step=step, indices=indices)
        if observe:
            named = only_tensors(scores.compared)
            compared = named or outputs_and_targets(model, outputs, examples)
            observed = observe(compared[0], compared[1], indices)
        scores = reduction.weigh_loss(scores, len(indices), batches)
        loss, sums = weigh(scores, len(indices), batches)
        all_asserts, is_sum = asserts | scores.asserts, isinstance(scores.loss, Sum)
        return loss, BatchResult(
            all_asserts, sums, None, scores.predictions, is_sum, observed, scores.scored
        )

    @contextmanager
    def _evaluating(self, state: NamedState, rows: int) -> Iterator[Asserts]:
        # The mode changes while the weights are bound, as a module may merge some in `eval()`.
        with self._holding(state, rows) as asserts, torch.no_grad():
            for module in self.modules:
                module.eval()
            with self.refusing_changed_weights():
                yield asserts

    @contextmanager
    def _holding(self, state: NamedState, rows: int) -> Iterator[Asserts]:
        model = self.model
        splitting = self._placement.splitting_activations(model.module, rows)
        context = step_context(self._backend, self.attention, self._placement.batch_shards)
        with model.bound(state), splitting, context as step:
            try:
                yield step.asserts
            finally:
                with torch.no_grad():
                    restore_modes(self._training_modes)

    @contextmanager
    def refusing_changed_weights(self, names: Iterable[str] | None = None) -> Iterator[None]:
        weights = self.model.weights
        versions = {name: weights[name]._version for name in (weights if names is None else names)}
        yield
        for name, version in versions.items():
            if weights[name]._version != version:
                raise InputError(
                    f"The model changes its parameter {name} in place during the forward pass, "
                    "so the cores' weights could drift apart. Make it a buffer, or change it "
                    "in your optimizer's step."
                )
