"""What a core measures about itself: speed, memory, and where its time goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil

from xlatrain.tpu.chips import find_chips
from xlatrain.tpu.specs import spec_for
from xlatrain.training.step.batches import DeviceChunk
from xlatrain.training.step.programs import Execution
from xlatrain.trees import Signature
from xlatrain.worker.clock import SAMPLING, TRAINING
from xlatrain.worker.identity import Worker

# A shorter time says more about waiting than about speed.
_LEAST_SECONDS = 0.5
_ACTIVITIES = (*TRAINING, "compiling")


@dataclass(frozen=True)
class _Mark:
    step: int
    seconds: dict[str, float]
    counted_steps: int
    counted_flops: int


class Gauges:
    """Measures a run, for its records and its summary."""

    def __init__(
        self, worker: Worker, step: int, count_flops: Callable[[DeviceChunk], int]
    ) -> None:
        self._count_flops = count_flops
        self._worker, self._process = worker, psutil.Process()
        self._peak_flops = _peak_flops(worker.hardware.device)
        self._step_flops: dict[Signature, int] = {}
        self._counted_steps = self._counted_flops = 0
        self._compiles, self._training_compiles = self._worker.backend.compiles()[0], 0
        self._warm: _Mark | None = None
        self._mark = self._now(step)
        self.steps_per_second: float | None = None

    def count(self, execution: Execution) -> None:
        if not self._worker.leads_host:
            return
        chunk, steps = execution.chunk, len(execution.rows)
        self._warm = self._warm or self._now(0)
        if chunk.signature not in self._step_flops:
            with self._worker.clock.during("compiling"):
                self._step_flops[chunk.signature] = self._count_flops(chunk) * self._worker.replicas
        self._counted_steps += steps
        self._counted_flops += steps * self._step_flops[chunk.signature]

    def count_compiles(self, in_training: bool) -> None:
        """Count the compiles since the last call, as training's if `in_training`."""
        before, self._compiles = self._compiles, self._worker.backend.compiles()[0]
        self._training_compiles += in_training * (self._compiles - before)

    @contextmanager
    def outside_the_step(self) -> Iterator[None]:
        """What is compiled in here does not count as a recompiled step."""
        self.count_compiles(in_training=True)
        yield
        self.count_compiles(in_training=False)

    def read(self, step: int) -> dict[str, float]:
        """A record's keys for the time since the last reading; none if that is too short."""
        then, now = self._mark, self._now(step)
        spent = _spent(then, now)
        training = sum(spent.get(activity, 0.0) for activity in TRAINING)
        if step == then.step or (training < _LEAST_SECONDS and self.steps_per_second):
            return {}
        self._mark, self.steps_per_second = now, (step - then.step) / training
        total = sum(spent.values())
        reading = {f"{name}_share": round(seconds / total, 4) for name, seconds in spent.items()}
        if flops := now.counted_flops - then.counted_flops:
            rate = flops / (now.counted_steps - then.counted_steps) * self.steps_per_second
            reading["flops_per_second"] = round(rate)
            if self._peak_flops:
                reading["peak_flops_share"] = rate / self._peak_flops / self._worker.hardware.cores
        reading["host_memory_bytes"] = self._process.memory_info().rss
        reading["host_free_bytes"] = psutil.virtual_memory().available
        return reading | self._worker.backend.device_memory()

    def totals(self) -> dict[str, Any]:
        """A summary's keys, so far."""
        totals = {
            "seconds": dict(self._worker.clock.seconds),
            "compiles": self._compiles,
            "training_compiles": self._training_compiles,
            "fallbacks": lazy.fallbacks() if (lazy := self._worker.backend.lazy) else {},
        }
        if self._warm:
            totals["warm_seconds"] = _spent(self._warm, self._now(0))
        if self._counted_flops:
            totals["step_flops"] = self._counted_flops // self._counted_steps
        return totals

    def _now(self, step: int) -> _Mark:
        clock = self._worker.clock
        clock.training_seconds()  # Brings the current activity's time up to date.
        used = (name for name in _ACTIVITIES if name in clock.seconds or name not in SAMPLING)
        seconds = {activity: clock.seconds[activity] for activity in used}
        return _Mark(step, seconds, self._counted_steps, self._counted_flops)


def _spent(then: _Mark, now: _Mark) -> dict[str, float]:
    return {name: seconds - then.seconds.get(name, 0.0) for name, seconds in now.seconds.items()}


def _peak_flops(device: str) -> float | None:
    chips = find_chips() if device == "tpu" else []
    spec = spec_for(chips[0].generation) if chips else None
    return spec.flops_per_core if spec else None
