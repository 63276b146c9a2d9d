"""The training step, written once, and the two ways in which its parts can run.

Fused, the parts are graphs inside one program. Split, each is a program of its own or is retraced,
and only the all-reduce is shared: so cores whose graphs differ still cannot hang.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from xlatrain.backends.protocols import Backend, Body, Graph, Program
from xlatrain.compiled.asserts import Asserts
from xlatrain.compiled.function import CompiledFunction
from xlatrain.compiled.state import NamedState, PackedState, TrainState
from xlatrain.compiled.transforms.loops import scan
from xlatrain.data.loading.table import Table
from xlatrain.optim.schedules import Values
from xlatrain.training.objectives.metrics import Sums
from xlatrain.training.state import DeviceModel
from xlatrain.training.step.batches import Batch, StepScalars
from xlatrain.training.step.forward import BatchResult
from xlatrain.trees import Named, Signature, map_tensors, signature_of
from xlatrain.worker.identity import Worker


class StepResult(NamedTuple):
    """What a step reports. That of a fused execution has a row for each step."""

    # Averaged over the cores.
    sums: Sums
    asserts: list[Asserts]


class Totals(NamedTuple):
    """What the rounds of accumulation add up, and the cores then average in one all-reduce."""

    gradients: Named
    sums: Sums

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(_add, self, other))


# What passes from one round of accumulation to the next: the model's buffers, and the totals.
Carry = tuple[Any, Totals]


class StepParts(Protocol):
    """What `train_step` is made of."""

    def zero_totals(self) -> Totals: ...

    def for_each_batch(self, body: Body, carry: Carry) -> tuple[Carry, list[Asserts]]: ...

    def forward_backward(self, state: Any, batch: Any) -> tuple[Any, BatchResult]: ...

    def add(self, first: Totals, second: Totals) -> Totals: ...

    def optimizer_step(self, state: Any, totals: Totals) -> tuple[Any, Sums]:
        """`xm.optimizer_step`: average `totals` over the cores, then update."""


def train_step(parts: StepParts, state: TrainState[Any]) -> tuple[TrainState[Any], StepResult]:
    """Accumulate the gradients of this step's batches, all-reduce them, and update the weights."""

    def accumulate(carry: Carry, batch: Any) -> tuple[Carry, Asserts]:
        buffers, totals = carry
        changes, result = parts.forward_backward(state._replace(buffers=buffers), batch)
        totals = parts.add(totals, Totals(result.gradients or {}, result.sums or {}))
        return (changes.buffers, totals), result.asserts

    start = state.buffers, parts.zero_totals()
    (buffers, totals), asserts = parts.for_each_batch(accumulate, start)
    changes, sums = parts.optimizer_step(state, totals)
    return state.updated(changes._replace(buffers=buffers)), StepResult(sums, asserts)


def for_all_reduce(gradients: Named, reduce_dtype: str) -> Named:
    """Cast the gradients to the recipe's `reduce_dtype`."""
    if reduce_dtype != "bf16":
        return gradients
    return {name: g if g.is_complex() else g.bfloat16() for name, g in gradients.items()}


class FusedParts:
    """One step's parts as graphs, for use inside a trace."""

    def __init__(
        self,
        backend: Backend,
        reduce_dtype: str,
        gradients: Graph,
        update: Graph,
        batches: Batch,
        scalars: StepScalars,
        table: Table | None,
    ) -> None:
        self._backend, self._reduce_dtype = backend, reduce_dtype
        self._gradients, self._update = gradients, update
        self._batches, self._scalars, self._table = batches, scalars, table

    def zero_totals(self) -> Totals:
        result = self._gradients.result_placeholders()[1]
        return map_tensors(torch.zeros_like, Totals(result.gradients, result.sums))

    def for_each_batch(self, body: Body, carry: Carry) -> tuple[Carry, list[Asserts]]:
        carry, asserts = scan(self._backend, body, carry, (self._batches, self._scalars.seeds))
        return carry, [asserts]

    def forward_backward(
        self, state: NamedState, batch: tuple[Batch, torch.Tensor]
    ) -> tuple[NamedState, BatchResult]:
        (examples, seed), model = batch, state.of_model()
        return self._gradients(model, examples, self._table, self._scalars.number, seed=seed)

    def add(self, first: Totals, second: Totals) -> Totals:
        return first.plus(second)

    def optimizer_step(self, state: NamedState, totals: Totals) -> tuple[NamedState, Sums]:
        def update(mean: Totals) -> tuple[NamedState, Sums]:
            arguments = mean.gradients, mean.sums["loss"][1], self._scalars.scheduled
            held = state.only("weights", "optimizer")
            changes, norms = self._update(held, *arguments, seed=self._scalars.shared_seed)
            return changes, mean.sums | norms

        totals = totals._replace(gradients=for_all_reduce(totals.gradients, self._reduce_dtype))
        return self._backend.optimizer_step(totals, update)


class HostInputs(NamedTuple):
    """One step's inputs, for parts that the host drives."""

    batches: list[Batch]
    signatures: list[Signature]
    # On the host.
    scalars: StepScalars
    scheduled: Values


class SplitParts:
    """A step's parts as separate programs. Set `inputs` before each step."""

    inputs: HostInputs

    def __init__(
        self,
        worker: Worker,
        model: DeviceModel,
        reduce_dtype: str,
        gradients: CompiledFunction,
        update: CompiledFunction,
        table: Table | None,
    ) -> None:
        self._gradients, self._update, self._table = gradients, update, table
        self._backend, self._worker = worker.backend, worker
        self._placement, self._reduce_dtype = model.placement, reduce_dtype
        self._trainable = {n: w for n, w in model.cpu_model.named_parameters() if w.requires_grad}

    def zero_totals(self) -> Totals:
        return Totals({}, {})

    def for_each_batch(self, body: Body, carry: Carry) -> tuple[Carry, list[Asserts]]:
        asserts = []
        for round_ in range(len(self.inputs.batches)):
            carry, found = body(carry, round_)
            asserts.append(found)
        return carry, asserts

    def forward_backward(self, state: PackedState, batch: int) -> tuple[PackedState, BatchResult]:
        batches, signatures, scalars, _ = self.inputs
        arguments = batches[batch], self._table, self._backend.upload(scalars.number)
        model = self._placement.gathered(state.of_model())  # While all cores are in step.
        seed = int(scalars.seeds[batch])
        changes, result = self._gradients(signatures[batch], seed, model, *arguments)
        if self._placement.stacks and result.gradients:
            # Another batch, or another core, may have gradients for only some of a stack's layers.
            totals = self._run(self._unstacked, Totals(result.gradients, {}))
            result = result._replace(gradients=totals.gradients)
        return changes, result

    def add(self, first: Totals, second: Totals) -> Totals:
        return self._run(Totals.plus, first, second) if first.sums else second

    def optimizer_step(self, state: PackedState, totals: Totals) -> tuple[PackedState, Sums]:
        mean, normalizer = self._run(self._all_reduce, self._completed(totals), together=True)
        _, _, scalars, on_host = self.inputs
        held, seed = state.only("weights", "optimizer"), int(scalars.shared_seed)
        arguments = mean.gradients, normalizer, self._backend.upload(scalars.scheduled)
        changes, norms = self._update(
            tuple(mean.gradients), seed, held, *arguments, on_host=on_host
        )
        return changes, mean.sums | norms

    def _unstacked(self, totals: Totals) -> Totals:
        placement = self._placement
        return totals._replace(gradients=placement.pin(placement.stacks.unstack(totals.gradients)))

    def _all_reduce(self, totals: Totals) -> tuple[Totals, torch.Tensor]:
        totals = totals._replace(gradients=for_all_reduce(totals.gradients, self._reduce_dtype))
        mean = self._backend.optimizer_step(totals, lambda mean: mean)
        return mean._replace(gradients=self._placement.pin(mean.gradients)), mean.sums["loss"][1]

    def _completed(self, totals: Totals) -> Totals:
        """Add zeros for what only other cores have. A parameter that none used is left alone."""
        everyones = self._worker.all_gather((list(totals.gradients), list(totals.sums)))
        used = {name for names, _ in everyones for name in names}
        weights: Named = {name: w for name, w in self._trainable.items() if name in used}
        metrics = {name: torch.zeros(2) for _, names in everyones for name in names}
        return Totals(self._filled(totals.gradients, weights), self._filled(totals.sums, metrics))

    def _filled(self, found: Named, wanted: Named) -> Named:
        zeros = {name: torch.zeros_like(t) for name, t in wanted.items() if name not in found}
        zeros = (self._placement if self._placement.mesh else self._backend).upload(zeros)
        return {name: found[name] if name in found else zeros[name] for name in wanted}

    def _run(self, function: Callable[..., Any], *arguments: Totals, together: bool = False) -> Any:
        def build() -> Program:
            with self._worker.long_phase("compiling"):
                program = self._backend.compile(function, *arguments)
                if together:
                    self._worker.all_gather(None)
            return program

        key = function.__name__, signature_of(arguments)
        return self._update.find_shared(key, build)(*arguments)


def _add(first: Named, second: Named) -> Named:
    return first | second | {name: first[name] + second[name] for name in first if name in second}
