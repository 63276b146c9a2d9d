"""Running the model over a core's batches, with no collective and no change to the state."""

import time
from collections.abc import Iterator
from functools import partial

import torch

from xlatrain.backends.xla.graph import Graph
from xlatrain.backends.xla.loops import is_slow_in_a_loop, scan
from xlatrain.backends.xla.program import Program
from xlatrain.backends.xla.transfer import download, upload
from xlatrain.data.feed.chunks import Chunk, pad_rows
from xlatrain.data.feed.feeding import Feed
from xlatrain.seeding import Purpose, derive
from xlatrain.training.layout import Layout, State
from xlatrain.training.replica import Replica
from xlatrain.training.scores import refuse_bad_indices
from xlatrain.training.stage import Part
from xlatrain.training.windows import DeviceChunk, pace, to_device, window
from xlatrain.trees import Signature, Tree, flatten, map_tensors


class Stopped(Exception):
    """The run was asked to stop in the middle of a sweep."""


class Sweep:
    def __init__(self, replica: Replica, name: str, part: Part, feed: Feed) -> None:
        self._worker, self._layout, self._seed = replica.worker, replica.layout, replica.recipe.seed
        self._stage, self.feed = replica.stage(name, part), feed
        self._programs: dict[Signature, Program] = {}
        self._batches_done, self._seconds = 0, 0.0

    def __call__(
        self, state: State, chunks: Iterator[Chunk], step: int
    ) -> Iterator[tuple[int, Tree]]:
        """Each batch's size and its result, on the host."""
        counter = upload(torch.tensor(step))
        position = 0
        for chunk in to_device(chunks, self.feed, self._layout.placement, self._worker):
            # By the batch's place among all cores' batches, so the same on any number of cores.
            places = range(position, position + chunk.steps)
            ordinal, cores = self._worker.replica, self._worker.replicas
            seeds = [derive(self._seed, Purpose.EVALUATION, ordinal + p * cores) for p in places]
            position += chunk.steps
            for result in self._run(state, chunk, seeds, counter):
                if any(self._worker.within_replica(self._worker.tick())):
                    raise Stopped
                refuse_bad_indices(result["bad_indices"])
                yield chunk.batch_size, result

    def _run(
        self, state: State, chunk: DeviceChunk, seeds: list[int], counter: torch.Tensor
    ) -> Iterator[Tree]:
        table, (form,) = self.feed.table, chunk.batch_forms
        graph = self._stage.graph(form, state, lambda: (*chunk.batches(0), table, counter))
        if graph is None:
            for row, seed in enumerate(seeds):
                yield download(
                    self._stage(form, seed, state, *chunk.batches(row), table, counter)[1]
                )
            return

        rows = chunk.parts[0], upload(pad_rows(torch.tensor(seeds), chunk.rows))
        one_row = self.feed.is_paced and is_slow_in_a_loop(graph)
        if chunk.form not in self._programs:
            with self._worker.long_phase("compiling"):
                run = partial(sweep_batches, graph, self._layout, one_row=one_row)
                self._programs[chunk.form] = Program(run, state, rows, table, counter, window(0, 1))
        start = 0
        while start < chunk.steps:
            most = pace(self._batches_done, self._seconds) if self.feed.is_paced else chunk.steps
            most = min(self._worker.within_replica(most))
            stop, began = min(start + (1 if one_row else most), chunk.steps), time.perf_counter()
            results = self._programs[chunk.form](state, rows, table, counter, window(start, stop))
            skeleton, columns = flatten(download(results))
            self._batches_done += stop - start
            self._seconds += time.perf_counter() - began
            yield from (skeleton.fill([c[row] for c in columns]) for row in range(start, stop))
            start = stop


def sweep_batches(
    graph: Graph,
    layout: Layout,
    state: State,
    rows: Tree,
    table: Tree,
    step: Tree,
    which: Tree,
    one_row: bool = False,
) -> Tree:
    groups = layout.unpack(state)

    def one_batch(_: None, row: Tree) -> tuple[None, Tree]:
        batches, seed = row
        batch = map_tensors(lambda column: column[0], batches)
        return None, graph(groups, batch, table, step, seed=seed)[1]

    return scan(one_batch, None, rows, which, one_row=one_row)[1]
