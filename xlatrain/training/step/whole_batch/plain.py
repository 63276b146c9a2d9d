"""Running the recipe's loss, objective or step on one batch in plain PyTorch, for a trial."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from xlatrain.compiled.capture.python_state import PythonState
from xlatrain.compiled.capture.snapshot import Snapshot
from xlatrain.compiled.context import step_context
from xlatrain.recipe.lookup import resolve
from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import seeded
from xlatrain.training.build import Inputs
from xlatrain.training.objectives.metrics import Denominators, Scores
from xlatrain.training.objectives.objective import UserFunction, build_objective
from xlatrain.training.objectives.outputs import upcast
from xlatrain.training.objectives.reductions import DenominatorWatcher
from xlatrain.training.state import own_copy
from xlatrain.training.step.batches import Batch
from xlatrain.training.step.update import IdleOptimizer, Update
from xlatrain.training.step.whole_batch.host import HOST, on_host
from xlatrain.training.step.whole_batch.slicing import named_modules
from xlatrain.training.step.whole_batch.structure import Node, nodes_of
from xlatrain.trees import Tensors, map_tensors

_MOST_GRADIENTS_KEPT = 2**18
# Far enough on for a term that is annealed in to count.
_STEP = 2**16


@dataclass
class Result:
    """What one batch gave. A user's step may differentiate several losses."""

    rows: int
    scores: Scores = field(init=False)
    denominators: list[Denominators] = field(default_factory=list)
    graphs: list[list[Node]] = field(default_factory=list)
    gradients: Tensors = field(default_factory=list)

    @property
    def value(self) -> torch.Tensor:
        assert isinstance(self.scores.loss, torch.Tensor)
        return self.scores.loss.detach().reshape(())

    @property
    def gradient(self) -> torch.Tensor:
        return torch.cat([torch.zeros(0), *self.gradients])

    def note_loss(self, loss: torch.Tensor, denominators: Denominators | None) -> None:
        self.graphs.append(nodes_of(loss))
        self.denominators += [denominators] if denominators else []

    def note_gradients(self, weights: list[nn.Parameter]) -> None:
        """Keep each weight's gradient; of a large one, only values at a regular stride."""
        for weight in (weight for weight in weights if weight.requires_grad):
            stride = weight.numel() // _MOST_GRADIENTS_KEPT | 1
            whole = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            self.gradients.append(whole.detach().flatten()[::stride].clone())


class _StepWatcher(DenominatorWatcher):
    """Also notes each loss that a user's step differentiates."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.rows)
        self._result = result

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.backward:
            self._result.note_loss(args[0], self.denominators(args[0]))
        return super().__torch_function__(function, types, args, kwargs)


class PlainLoss:
    """Gives a batch's `Result`, and leaves all as it found it: the user's globals too.

    With `update` it runs as in training, and with None as in validation. `model` is a `host_model`.
    """

    def __init__(
        self,
        recipe: Recipe,
        inputs: Inputs,
        update: Update | None,
        model: nn.Module,
        draws: TorchDispatchMode,
    ) -> None:
        self._update, is_training = update, update is not None
        self.model, self._draws = model, draws
        size = inputs.train_examples
        # Mixing takes an example's partner from its own batch, on purpose.
        unmixed = recipe.data.model_copy(update={"mixup": 0, "cutmix": 0})
        self._objective = build_objective(recipe.model_copy(update={"data": unmixed}), size, HOST)
        self._step = (
            UserFunction.of(recipe.step, size, HOST) if recipe.step and is_training else None
        )
        transforms = inputs.data.prepare, resolve(recipe.data.device_transform)
        self._transforms = [own_copy(transform, HOST) for transform in transforms if transform]
        function = self._step or self._objective
        self.modules = named_modules([self.model, function and function.users_code])
        self._is_training = is_training
        for module in () if is_training else (*self.modules.values(), *self._transforms):
            if isinstance(module, nn.Module) and module.training:
                module.eval()
        roots = {"model": self.model, "loss": function, "transforms": self._transforms}
        weights = {id(weight): name for name, weight in self.model.named_parameters()}
        self._untouched = Snapshot(PythonState(roots, weights), copies_all=True)

    def __call__(self, batch: Batch, around: AbstractContextManager[None] | None = None) -> Result:
        result = Result(len(batch["indices"]))
        context = {"indices": batch["indices"], "step": torch.tensor(_STEP)}
        try:
            with seeded(0), step_context(None), on_host(self._draws), around or nullcontext():
                examples = map_tensors(lambda tensor: upcast(tensor).clone(), batch["examples"])
                for transform in self._transforms:
                    examples = transform(examples, self._is_training)
                (self._run_step if self._step else self._run_objective)(result, examples, context)
        finally:
            self.model.zero_grad()
            self._untouched.restore()
        return result

    def _run_objective(self, result: Result, examples: Any, context: dict[str, Any]) -> None:
        assert self._objective is not None
        result.scores = scores = self._objective(self.model, examples, **context)
        assert isinstance(scores.loss, torch.Tensor)
        result.note_loss(scores.loss, scores.denominators)
        if scores.normalizer is None and scores.loss.requires_grad:
            scores.loss.backward()
        result.note_gradients(list(self.model.parameters()))

    def _run_step(self, result: Result, examples: Any, context: dict[str, Any]) -> None:
        assert self._step is not None and self._update is not None
        optimizers = {
            ours.name: IdleOptimizer(ours, self.model, result.note_gradients)
            for ours in self._update.optimizers
        }
        with _StepWatcher(result):
            returned = self._step.call(self.model, optimizers, examples, **context)
        result.scores = Scores.of(returned, "A step")
