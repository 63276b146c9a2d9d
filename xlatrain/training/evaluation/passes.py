"""Running the model over a core's batches, with no change to the state."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise, zip_longest
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch

from xlatrain.backends.protocols import Graph, Program
from xlatrain.compiled.asserts import raise_if_failed
from xlatrain.compiled.function import StateFunction
from xlatrain.compiled.state import PackedState
from xlatrain.compiled.transforms.loops import LoopStyle, scan
from xlatrain.data.loading.base import BatchSource
from xlatrain.data.loading.buckets import Lengths
from xlatrain.data.loading.chunks import Chunk, pad_rows
from xlatrain.data.loading.table import Table
from xlatrain.seeding import Purpose, derive
from xlatrain.training.lockstep import take_turns
from xlatrain.training.step.batches import Batch, DeviceChunk, to_device
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.executions import loop_bounds
from xlatrain.training.step.forward import BatchResult
from xlatrain.trees import flatten, map_tensors
from xlatrain.worker.identity import Worker

T = TypeVar("T")
# Batches with their seeds.
Rows = tuple[Batch, torch.Tensor]


class Stopped(Exception):
    """A signal has asked the run to stop, and all cores have agreed to."""


def from_all_replicas(worker: Worker, work: Callable[[], T]) -> list[T]:
    """Do `work` and give every replica's result. If any core was stopped, all raise Stopped."""
    try:
        mine: T | None = work()
    except Stopped:
        mine = None
    with worker.waiting_for_hosts():
        results = worker.from_replicas(mine)
    if any(result is None for result in results):
        raise Stopped
    return results  # type: ignore[return-value]


class _Launched(NamedTuple):
    """An execution's results, still on the device."""

    batch_size: int
    # The rows of `results` that it fills, or None if those are one batch's.
    rows: range | None
    results: BatchResult
    began: float
    # The padding that was added to each of its batches.
    added: Sequence[Lengths]


class DataPass:
    """Applies one of `Forward`'s functions to each batch of a feed, many in one execution."""

    def __init__(
        self,
        worker: Worker,
        compiler: StepCompiler,
        name: str,
        function: StateFunction,
        feed: BatchSource,
    ) -> None:
        self._worker, self._backend, self._compiler = worker, worker.backend, compiler
        self._function, self.feed = compiler.function(name, function), feed
        self._batches_done, self._seconds, self._read_at = 0, 0.0, 0.0

    def __call__(
        self, state: PackedState, chunks: Iterator[Chunk], step: int, seed: int
    ) -> Iterator[tuple[int, BatchResult]]:
        """Yield each batch's size and its result, on the host."""
        # Each execution is read once the next is launched, so the device is never left idle.
        launches = chain(self._launches(state, chunks, step, seed), [None])
        for launched, _ in pairwise(launches):
            if launched is None:
                continue
            for result, added in zip_longest(self._read(launched), launched.added):
                raise_if_failed(result.asserts)
                yield launched.batch_size, self._unpadded(result, added)

    def _unpadded(self, result: BatchResult, added: Lengths | None) -> BatchResult:
        if not (self.feed.padding and added):
            return result
        kept = self.feed.padding.unpadded({"output": result.output, "scored": result.scored}, added)
        return result._replace(**kept)

    def _launches(
        self, state: PackedState, chunks: Iterator[Chunk], step: int, seed: int
    ) -> Iterator[_Launched | None]:
        """Launch each execution and yield it. None asks for the last one to be read at once."""
        worker, number = self._worker, self._backend.upload(torch.tensor(step))
        position = 0
        for chunk, is_mine in self._turns(chunks):
            # By the batch's place among all cores' batches, so the same on any number of cores.
            places = [worker.replica + (position + i) * worker.replicas for i in range(chunk.steps)]
            seeds = [derive(seed, Purpose.EVALUATION, place) for place in places]
            position += chunk.steps * is_mine
            if chunk.bucket:
                chunk.pad_for(worker.in_lockstep(chunk.bucket))
            for launched in self._launch(state, chunk, seeds, number):
                if launched and any(worker.in_lockstep(worker.tick())):
                    raise Stopped
                yield launched if is_mine else None

    def _turns(self, chunks: Iterator[Chunk]) -> Iterator[tuple[DeviceChunk, bool]]:
        worker, placement = self._worker, self._compiler.packing.placement

        def borrow(chunk: Chunk) -> DeviceChunk:
            on_device = DeviceChunk(chunk, self.feed, placement)
            on_device.parts = on_device.upload_parts()
            return on_device

        own = to_device(chunks, self.feed, placement, worker.clock)
        return take_turns(worker, own, attrgetter("form", "steps"), attrgetter("as_loaded"), borrow)

    def graph(self, state: PackedState, chunk: DeviceChunk, number: torch.Tensor) -> Graph | None:
        def first_batch() -> tuple[Any, ...]:
            return *chunk.batches(0), self.feed.table, number

        return self._function.graph(chunk.batch_signatures[0], state, first_batch)

    def compile(
        self, graph: Graph, state: PackedState, rows: Rows, number: torch.Tensor
    ) -> Program:
        """Compile `graph` in a loop over a chunk."""
        backend, style = self._backend, self._compiler.executions.style(graph)

        def batches(
            state: PackedState,
            rows: Rows,
            table: Table | None,
            step: torch.Tensor,
            bounds: torch.Tensor,
        ) -> BatchResult:
            named = self._compiler.packing.unpack(state)

            def one_batch(_: None, row: Rows) -> tuple[None, BatchResult]:
                batch = map_tensors(lambda column: column[0], row[0])
                return None, graph(named, batch, table, step, seed=row[1])[1]

            return scan(backend, one_batch, None, rows, bounds, style)[1]

        bounds = loop_bounds(backend, 0, 1)
        return self._compiler.program(batches, state, rows, self.feed.table, number, bounds)

    def _launch(
        self, state: PackedState, chunk: DeviceChunk, seeds: list[int], number: torch.Tensor
    ) -> Iterator[_Launched | None]:
        backend, executions, table = self._backend, self._compiler.executions, self.feed.table
        rows = chunk.parts[0], backend.upload(pad_rows(torch.tensor(seeds), chunk.rows))

        def build() -> tuple[Program, LoopStyle] | None:
            if (graph := self.graph(state, chunk, number)) is None:
                return None
            return self.compile(graph, state, rows, number), executions.style(graph)

        if (key := ("loop", chunk.signature)) not in self._function.programs:
            yield None  # Or its time would include the compiler's.
        found = self._function.find_program(key, build)
        if not self._function.cores_agree(state, found[0] if found else None) or found is None:
            for row, seed in enumerate(seeds):
                (batch,), (signature,) = chunk.batches(row), chunk.batch_signatures
                _, result = self._function(signature, seed, state, batch, table, number)
                added = chunk.added[row : row + 1]
                yield _Launched(chunk.batch_size, None, result, time.perf_counter(), added)
                yield None  # The next batch's Python may change these very tensors.
            return

        (program, style), start = found, 0
        while start < chunk.steps:
            most = executions.most_steps(self._batches_done, self._seconds)
            most = 1 if style is LoopStyle.SINGLE else most
            stop = int(min(start + min(self._worker.in_lockstep(most)), chunk.steps))
            began = time.perf_counter()
            results = program(state, rows, table, number, loop_bounds(backend, start, stop))
            rows_run, added = range(start, stop), chunk.added[start:stop]
            yield _Launched(chunk.batch_size, rows_run, results, began, added)
            start = stop

    def _read(self, launched: _Launched) -> list[BatchResult]:
        results = self._backend.download(launched.results)
        if launched.rows is None:
            return [results]
        began, self._read_at = max(launched.began, self._read_at), time.perf_counter()
        self._batches_done += len(launched.rows)
        self._seconds += self._read_at - began
        skeleton, columns = flatten(results)
        return [skeleton.fill([column[row] for column in columns]) for row in launched.rows]
