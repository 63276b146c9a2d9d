"""The usual step: `train_step`, with the gradients and the update traced as two graphs."""

from functools import partial
from typing import Any

import torch

from xlatrain.backends.protocols import Graph
from xlatrain.compiled.function import CompiledFunction, StateFunction
from xlatrain.compiled.state import PackedState
from xlatrain.training.step.batches import DeviceChunk
from xlatrain.training.step.programs import NOT_PRIMED, CompiledStep, TracedStep
from xlatrain.training.step.train_step import (
    FusedParts,
    HostInputs,
    SplitParts,
    StepResult,
    for_all_reduce,
    train_step,
)

_GATHERS_ALL = (
    "This step is not one program on all cores, so under fsdp each core gathers the whole model "
    "for it. That is right, but saves little memory."
)


class StandardStep(CompiledStep):
    """`train_step`, over the recipe's objective and optimizers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        update, model, dtype = self.update, self.forward.model, self.recipe.reduce_dtype
        self.main, from_host = self.gradient_functions()
        self.optimizer = self.compiler.function("The optimizer", update, update.python_state)
        if not update.is_primed and not self.optimizer.is_retraced:
            self.optimizer.give_up(NOT_PRIMED)
        self._split = SplitParts(self.worker, model, dtype, from_host, self.optimizer, self.table)

    def gradient_functions(self) -> tuple[CompiledFunction, CompiledFunction]:
        """What computes the gradients in a fused step, and in a split one."""
        gradients = partial(self.forward.gradients, reduction=self.reduction)
        fused = self.compiled(gradients)
        # A split step is given whole weights, and a fused one shards.
        return fused, self.compiled(gradients) if self.placement.gathering else fused

    def compiled(self, gradients: StateFunction) -> CompiledFunction:
        taints = self.forward.python_state
        return self.compiler.function("The training step", gradients, taints=taints)

    @property
    def is_retraced(self) -> bool:
        return self.main.is_retraced or self.optimizer.is_retraced

    def first_batch(self, chunk: DeviceChunk) -> Any:
        """What `main` is traced on."""
        return chunk.batches(0)[0]

    def trace(self, state: PackedState, chunk: DeviceChunk) -> TracedStep | None:
        def arguments() -> tuple[Any, ...]:
            return self.first_batch(chunk), self.table, self.backend.upload(torch.tensor(0))

        gradients = self.main.graph(chunk.batch_signatures[0], state.of_model(), arguments)
        if gradients is None or (update := self._trace_update(state, gradients)) is None:
            return None
        return lambda named, *inputs: train_step(
            FusedParts(self.backend, self.recipe.reduce_dtype, gradients, update, *inputs), named
        )

    def run_from_host(
        self, state: PackedState, inputs: HostInputs
    ) -> tuple[PackedState, StepResult]:
        self._split.inputs = inputs
        outcome = train_step(self._split, state)
        if self.placement.gathering:
            self.worker.notice(_GATHERS_ALL)
            # Evaluation gathers in one order if it is retraced, and in another if it is replayed.
            reaches = self.forward.python_state
            reaches.may_change = any(self.worker.all_gather(reaches.may_change))
        return outcome

    def _trace_update(self, state: PackedState, gradients: Graph) -> Graph | None:
        dtype, used = self.recipe.reduce_dtype, gradients.result_placeholders()[1].gradients

        def trial() -> tuple[Any, ...]:
            ones = {name: torch.ones((), dtype=g.dtype) for name, g in used.items()}
            ones = {n: one.expand(used[n].shape) for n, one in for_all_reduce(ones, dtype).items()}
            numbers = torch.tensor(1.0), self.scalars(0, 1).scheduled[0]
            return self.placement.upload(ones), *self.backend.upload(numbers)

        return self.optimizer.graph(tuple(used), state.only("weights", "optimizer"), trial)
