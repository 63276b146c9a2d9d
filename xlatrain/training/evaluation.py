"""The one model that the cores' copies stand for, and its scores."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from xlatrain.backends.xla.program import Program
from xlatrain.optim.averaging import averaged
from xlatrain.training.layout import State
from xlatrain.training.model import tensors_of
from xlatrain.training.replica import Replica
from xlatrain.training.scores import add_up, means
from xlatrain.training.sweep import Stopped, Sweep
from xlatrain.trees import Named, map_tensors

T = TypeVar("T")

# Before the end of a run, BatchNorm's statistics are refreshed on this many batches a core.
# At the end it is an epoch, or as many batches as the run had steps: a stream may never end.
_REFRESH_BATCHES = 32


class Evaluator:
    def __init__(self, replica: Replica, averages_weights: bool = False) -> None:
        self._replica, self._worker, self._layout = replica, replica.worker, replica.layout
        self.averages_weights = averages_weights
        self._initial_buffers = tensors_of(replica.host)["buffers"]
        self._pick_average: Program | None = None
        # Of the last evaluation: rows are the true classes, and columns the predicted ones.
        self.confusion: list[list[int]] | None = None
        forward, data = replica.forward, replica.data
        self._validation = self._refresh = None
        if data.val is not None:
            self._validation = Sweep(replica, "Evaluation", forward.scores, replica.feed(data.val))
        if averages_weights and forward.norms:
            feed = replica.feed(data.train)
            self._refresh = Sweep(replica, "Refreshing BatchNorm", forward.statistics, feed)

    def changed_buffers(self, state: State) -> list[Named]:
        """For each core, the buffers that training has moved."""
        mine = self._layout.download({"buffers": state["buffers"]})["buffers"]
        moved = {n: b.clone() for n, b in mine.items() if not b.equal(self._initial_buffers[n])}
        return self._worker.from_replicas(moved)

    def mean_buffers(self, by_core: list[Named]) -> Named:
        """Counters and flags are core 0's."""
        buffers = dict(self._initial_buffers)
        for name in {name for changed in by_core for name in changed}:
            copies = torch.stack([changed.get(name, buffers[name]) for changed in by_core])
            is_real = copies.is_floating_point()
            buffers[name] = copies.double().mean(0).to(copies.dtype) if is_real else copies[0]
        return buffers

    def model(self, state: State, step: int, final: bool) -> State:
        """Averaged weights if the optimizer keeps them, with the cores' buffers averaged."""
        buffers = self.mean_buffers(self.changed_buffers(state))
        model = {"weights": self._weights(state), **self._layout.upload({"buffers": buffers})}
        if self._refresh is not None:
            buffers |= self._fresh_statistics(self._refresh, model, step, final)
            model |= self._layout.upload({"buffers": buffers})
        return model

    def score(self, model: State, step: int) -> dict[str, float]:
        """Empty without validation data."""
        if (sweep := self._validation) is None:
            return {}

        def my_totals() -> tuple[int, dict[str, list[float]], Any]:
            chunks = sweep.feed.in_order(self._replica.recipe.eval.max_examples)
            examples, rows, confusion = 0, [], 0
            for size, result in sweep(model, chunks, step):
                examples += size
                rows.append({name: pair.tolist() for name, pair in result["sums"].items()})
                for classes, (labels, guesses) in result.get("guesses", {}).items():
                    cells = (labels * classes + guesses)[labels >= 0]
                    confusion += cells.bincount(minlength=classes**2).view(classes, classes)
            return examples, add_up(rows), confusion

        counts, totals, confusions = zip(*self._from_all_cores(my_totals), strict=True)
        confusion = sum(confusions)
        self.confusion = confusion.tolist() if isinstance(confusion, torch.Tensor) else None
        return {**means(totals, "val_"), "val_examples": sum(counts)}

    def _weights(self, state: State) -> list[torch.Tensor]:
        if not self.averages_weights:
            return state["weights"]

        def pick(state: State) -> State:
            groups = self._layout.unpack(state)
            return self._layout.pack({"weights": averaged(groups["weights"], groups["slots"])})

        if self._pick_average is None:
            with self._worker.long_phase("compiling"):
                self._pick_average = Program(pick, state)
        return self._pick_average(state)["weights"]

    def _fresh_statistics(self, sweep: Sweep, model: State, step: int, final: bool) -> Named:
        """Statistics gathered under the live weights are wrong for their average."""

        def my_totals() -> tuple[int, Named]:
            count = 0
            totals: Named = {}
            chunks = sweep.feed.epoch(0, 0, max(step * final, _REFRESH_BATCHES))
            for _, result in sweep(model, chunks, step):
                count += 1
                found = map_tensors(torch.Tensor.double, result["statistics"])
                totals = {name: t + totals.get(name, 0) for name, t in found.items()}
            return count, totals

        counts, totals = zip(*self._from_all_cores(my_totals), strict=True)
        return {
            name: torch.stack([t[name] for t in totals]).sum(0).div(sum(counts)).to(like.dtype)
            for name, like in self._initial_buffers.items()
            if name in totals[0]
        }

    def _from_all_cores(self, work: Callable[[], T]) -> list[T]:
        """If any core was stopped, all are."""
        try:
            mine: T | None = work()
        except Stopped:
            mine = None
        with self._worker.waiting_for_hosts():
            results = self._worker.from_replicas(mine)
        if any(result is None for result in results):
            raise Stopped
        return results  # type: ignore[return-value]
