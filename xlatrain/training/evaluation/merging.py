"""Merging the cores' states into the one model that is validated and saved."""

import torch

from xlatrain.backends.protocols import Program
from xlatrain.compiled.state import PackedState, TrainState
from xlatrain.optim.averaging import averaged
from xlatrain.training.build import Inputs
from xlatrain.training.evaluation.passes import DataPass, from_all_replicas
from xlatrain.training.feeds import Feeds
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.training.step.update import Update
from xlatrain.trees import Named, map_tensors
from xlatrain.worker.identity import Worker

# Before the end of a run, BatchNorm's statistics are refreshed on this many batches a core.
# At the end it is an epoch, or as many batches as the run had steps: a stream may never end.
_REFRESH_BATCHES = 32
# A normalization layer's. Any other buffer, such as a queue, may mean nothing once averaged.
_STATISTICS = ("running_mean", "running_var")


class Merger:
    """Averages the cores' running statistics, and picks the EMA or SWA weights if there are any."""

    def __init__(
        self,
        worker: Worker,
        seed: int,
        inputs: Inputs,
        forward: Forward,
        update: Update,
        compiler: StepCompiler,
        feeds: Feeds,
    ) -> None:
        self._worker, self._compiler, self._packing = worker, compiler, compiler.packing
        self._seed, self._initial_buffers = seed, inputs.initial_state().buffers
        self.averages_weights = update.averages_weights
        self._pick_average: Program | None = None
        self._refresh: DataPass | None = None
        if forward.objective is not None and self.averages_weights and forward.norms:
            name, feed = "Refreshing BatchNorm", feeds.of(inputs.data.train)
            self._refresh = DataPass(worker, compiler, name, forward.statistics, feed)

    def changed_buffers(self, state: PackedState) -> list[Named]:
        """For each core, the buffers that training has moved."""
        mine = self._packing.download(state.only("buffers")).buffers
        moved = {n: b.clone() for n, b in mine.items() if not b.equal(self._initial_buffers[n])}
        return self._worker.from_replicas(moved)

    def merge_buffers(self, by_core: list[Named]) -> Named:
        """Average the cores' running statistics, and take every other buffer from core 0."""
        buffers = self._initial_buffers | by_core[0]
        for name in {name for changed in by_core for name in changed}:
            if name.rpartition(".")[2] in _STATISTICS:
                copies = torch.stack([c.get(name, self._initial_buffers[name]) for c in by_core])
                buffers[name] = copies.double().mean(0).to(copies.dtype)
        return buffers

    def model(self, state: PackedState, step: int, final: bool) -> PackedState:
        """The weights, or their average if an optimizer keeps one, with the merged buffers."""
        weights, buffers = self._weights(state), self.merge_buffers(self.changed_buffers(state))

        def with_buffers() -> PackedState:
            uploaded = self._packing.upload(TrainState({}, buffers, {}, {}))
            return uploaded._replace(weights=weights, frozen=state.frozen)

        if self._refresh is not None:
            buffers |= self._fresh_statistics(self._refresh, with_buffers(), step, final)
        return with_buffers()

    def _weights(self, state: PackedState) -> list[torch.Tensor]:
        if not self.averages_weights:
            return state.weights

        def pick(state: PackedState) -> PackedState:
            named = self._packing.unpack(state)
            weights = averaged(named.weights, named.optimizer)
            return self._packing.pack(TrainState(weights, {}, {}, {}))

        state = state.changing()
        if self._pick_average is None:
            self._pick_average = self._compiler.program(pick, state)
        return self._pick_average(state).weights

    def _fresh_statistics(
        self, refresh: DataPass, model: PackedState, step: int, final: bool
    ) -> Named:
        """Measure BatchNorm's statistics anew: the live weights' are wrong for their average."""

        def my_totals() -> tuple[int, Named]:
            count = 0
            totals: Named = {}
            chunks = refresh.feed.epoch(0, 0, max(step * final, _REFRESH_BATCHES))
            for _, result in refresh(model, chunks, step, self._seed):
                count += 1
                found = map_tensors(torch.Tensor.double, result.output)
                totals = {name: t + totals.get(name, 0) for name, t in found.items()}
            return count, totals

        counts, totals = zip(*from_all_replicas(self._worker, my_totals), strict=True)
        return {
            name: torch.stack([t[name] for t in totals]).sum(0).div(sum(counts)).to(like.dtype)
            for name, like in self._initial_buffers.items()
            if name in totals[0]
        }
