"""The recipe's `step`: a user's function that calls `backward()` and its optimizers itself."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from xlatrain.compiled.capture.python_state import PythonState
from xlatrain.compiled.state import NamedState, PackedState
from xlatrain.compiled.transforms.placement import Placement
from xlatrain.data.loading.table import Table
from xlatrain.errors import InputError
from xlatrain.optim.schedules import Values
from xlatrain.recipe.schema import Recipe
from xlatrain.training.objectives.metrics import Scores, Sums, weigh
from xlatrain.training.objectives.reductions import Reduction
from xlatrain.training.step.batches import Batch, DeviceChunk, StepScalars
from xlatrain.training.step.programs import NOT_PRIMED, CompiledStep, TracedStep
from xlatrain.training.step.standard_step import StandardStep
from xlatrain.training.step.train_step import HostInputs, StepResult, for_all_reduce
from xlatrain.training.step.update import ScheduledOptimizer
from xlatrain.training.step.whole_batch.forward import WholeBatchForward
from xlatrain.training.step.whole_batch.step import WholeBatchStep
from xlatrain.trees import map_tensors
from xlatrain.worker.identity import Worker

_MUST_REPLAY = (
    "On several cores a `step` must be replayed, or its all-reduces could hang. With cores: 1 it "
    "can be traced at every step."
)
_NOT_FUSED = (
    "On several cores a `step` must be one program, as it holds the all-reduces, but the cores' "
    "batches differ in shape or the step depends on the core. Pad the batches to a fixed length."
)


def step_type(recipe: Recipe, reduction: Reduction) -> type[CompiledStep]:
    """Which of the three kinds of step a run takes."""
    if recipe.step:
        return OwnStep
    return WholeBatchStep if reduction.kind == "whole" else StandardStep


class StepOptimizer:
    """What a user's step gets for each of the recipe's `optimizers`."""

    def __init__(
        self, optimizer: ScheduledOptimizer, worker: Worker, placement: Placement, reduce_dtype: str
    ) -> None:
        self._optimizer, self._worker = optimizer, worker
        self._placement, self._reduce_dtype = placement, reduce_dtype
        # The norm to log, of its last step.
        self.norm: Sums = {}
        self.param_groups, self.state = optimizer.optimizer.param_groups, optimizer.optimizer.state

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._optimizer.optimizer.zero_grad(set_to_none)

    def step(self) -> None:
        """Average its parameters' gradients over the cores, clip them, and update."""
        backend, weights = self._worker.backend, self._optimizer.weights
        gradients = {name: w.grad for name, w in weights.items() if w.grad is not None}
        if not gradients:
            raise InputError(
                f"{self._optimizer.key}: step() found no gradient. Call backward() first, on a "
                "loss that depends on the parameters that its `match` names."
            )
        same_everywhere = _NoRandomDraws() if self._worker.replicas > 1 else nullcontext()
        with torch.autocast(backend.device().type, enabled=False), same_everywhere:
            gradients = for_all_reduce(self._placement.pin(gradients), self._reduce_dtype)
            self.norm = backend.optimizer_step(gradients, self._optimizer.step)


class _NoRandomDraws(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in operation.tags:
            raise InputError(
                "An optimizer draws random numbers. Inside a `step` each core would draw its own, "
                "and their weights would drift apart. Set parallel: spmd, or use an objective."
            )
        return operation(*args, **(kwargs or {}))


class OwnStep(CompiledStep):
    """Traces the user's whole step, its all-reduces included, as one graph."""

    def __post_init__(self) -> None:
        super().__post_init__()
        model, optimizers = self.forward.python_state, self.update.python_state
        self.reaches = reaches = PythonState(model.roots | optimizers.roots, optimizers.managed)
        is_alone = self.worker.hardware.cores == 1
        if not is_alone and self.recipe.capture is False:
            raise InputError(f"capture is false. {_MUST_REPLAY}")
        mode = self.recipe.capture if is_alone else True
        self.main = self.compiler.function(
            "The step", self._whole_step, reaches, mode=mode, taints=model
        )
        self.main.allows_collectives = True
        if not is_alone:
            self.main.way_out = _MUST_REPLAY
        if not self.update.is_primed and not self.main.is_retraced:
            self.main.give_up(NOT_PRIMED)
        self._whole_batch = None
        if self.reduction.kind == "whole":
            self._whole_batch = WholeBatchForward.on_each_core(
                self.forward, self.reduction, self.worker, self.recipe.accumulate
            )

    @property
    def is_retraced(self) -> bool:
        return self.main.is_retraced

    def trace(self, state: PackedState, chunk: DeviceChunk) -> TracedStep | None:
        def first_batch() -> tuple[Any, ...]:
            return self._arguments(self.host_inputs(chunk, 0, 0))

        graph = self.main.graph(chunk.batch_signatures[0], state, first_batch)
        if graph is None:
            return None

        def one_step(
            named: NamedState, batches: Batch, scalars: StepScalars, table: Table | None
        ) -> tuple[NamedState, StepResult]:
            batch = map_tensors(lambda column: column[0], batches)
            numbers = scalars.number, scalars.scheduled
            return graph(named, batch, table, *numbers, seed=scalars.seeds[0])

        return one_step

    def run_from_host(
        self, state: PackedState, inputs: HostInputs
    ) -> tuple[PackedState, StepResult]:
        if self.worker.hardware.cores > 1:
            raise InputError(_NOT_FUSED)
        signature, seed = inputs.signatures[0], int(inputs.scalars.seeds[0])
        arguments = self._arguments(inputs)
        changes, result = self.main(signature, seed, state, *arguments, on_host=inputs.scheduled)
        return state.updated(changes), result

    def _scheduled_settings(self) -> list[Any]:
        optimizers = self.update.optimizers
        return [s.get(o.optimizer.param_groups) for o in optimizers for s in o.curves]

    def _arguments(self, inputs: HostInputs) -> tuple[Any, ...]:
        numbers = inputs.scalars.number, inputs.scalars.scheduled
        return inputs.batches[0], self.table, *self.backend.upload(numbers)

    def _examples(self, batch: Batch, table: Table | None) -> AbstractContextManager[Any]:
        """Yields the examples that the step gets, and their indices."""
        if self._whole_batch:
            return self._whole_batch.joined([batch], table)
        return nullcontext((self.forward.examples(batch, table), batch["indices"]))

    def _whole_step(
        self,
        state: NamedState,
        batch: Batch,
        table: Table | None,
        number: torch.Tensor,
        scheduled: torch.Tensor,
        on_host: Values | None = None,
        wrap: Callable[..., StepOptimizer] = StepOptimizer,
    ) -> tuple[NamedState, StepResult]:
        forward, dtype = self.forward, self.recipe.reduce_dtype
        assert forward.own_step
        optimizers = {
            o.name: wrap(o, self.worker, self.placement, dtype) for o in self.update.optimizers
        }
        with (
            forward.training(state, batch) as asserts,
            self.update.bound(state, scheduled, on_host),
        ):
            settings = self._scheduled_settings()
            with (
                self._examples(batch, table) as (examples, indices),
                # Autocast's cache would go on using a weight from before its update.
                forward.autocast(cache=False),
                forward.refusing_changed_weights(state.frozen),
            ):
                returned = forward.own_step.call(
                    forward.model.module, optimizers, examples, step=number, indices=indices
                )
            if any(map(operator.is_not, settings, self._scheduled_settings())):
                raise InputError("The step sets a learning rate. Give that optimizer a `schedule`.")
            scores, replicas = Scores.of(returned, "A step"), forward.batches_in_step
            _, sums = weigh(self.reduction.weigh_loss(scores, len(indices), replicas), len(indices))
            sums = self._whole_batch.for_one_batch(sums) if self._whole_batch else sums
            sums = self.backend.optimizer_step(sums, lambda mean: mean)
            sums |= {name: pair for o in optimizers.values() for name, pair in o.norm.items()}
            result = self.placement.pin_whole(StepResult(sums, [dict(asserts)]))
            changes = self.update.finish(state, scheduled)
            return changes._replace(buffers=forward.model.current_buffers()), result
