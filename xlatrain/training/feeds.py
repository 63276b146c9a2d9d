"""Gives a worker its share of each data set, and keeps small ones on the device."""

from dataclasses import replace
from typing import Any

from xlatrain.data.loading.base import BatchSource, LoadingOptions, Share
from xlatrain.data.loading.batch_sources import batch_source
from xlatrain.data.loading.batches import Fetcher
from xlatrain.data.loading.table import Table, as_table, belongs_on_device
from xlatrain.data.sources.streams.stream import Stream
from xlatrain.data.splits import Splits
from xlatrain.sharding.mesh import Mesh
from xlatrain.training.step.executions import ExecutionPolicy
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job


class Feeds:
    """Makes a job's feeds. Those of one data set share its copy on the device."""

    def __init__(self, worker: Worker, job: Job, data: Splits, mesh: Mesh | None) -> None:
        self._worker, self._job, self._data, self._mesh = worker, job, data, mesh
        self._tables: dict[int, Table | None] = {}

    def share(self, for_training: bool, batches: int = 1) -> Share:
        worker, mesh = self._worker, self._mesh
        part, parts = worker.replica, worker.replicas
        if mesh and for_training:  # Its hosts share a training batch out, and read all of others.
            part, parts = mesh.data_share
        batch_size = batches * self._job.batch_size * worker.hardware.cores // parts
        return Share(part, parts, batch_size, self._job.recipe.accumulate if for_training else 1)

    def of(
        self,
        dataset: Any,
        for_training: bool = False,
        collate: Any = None,
        seed: int | None = None,
        batches: int = 1,
    ) -> BatchSource:
        """This worker's share of `dataset`. Each batch is as large as so many `batches`."""
        recipe, worker, mesh, data = self._job.recipe, self._worker, self._mesh, self._data
        # Sharded steps need all cores at each one. A plan has one, and a pass may stop on one.
        is_alone = self._job.task == "plan" or (dataset is data.train and not for_training)
        if isinstance(dataset, Stream) and is_alone:
            dataset = replace(dataset, is_sharded=False)
        if id(dataset) not in self._tables:
            on_tpu = worker.hardware.device == "tpu"
            copies = 0 if on_tpu else worker.hardware.cores
            is_kept = belongs_on_device(dataset, recipe.data.on_device, copies)
            table = worker.backend.upload(as_table(dataset, on_tpu)) if is_kept else None
            self._tables[id(dataset)] = table
        # A plan goes by the first step, which grouped might hold only short examples.
        is_grouped = for_training and recipe.data.group_by_length and self._job.task != "plan"
        options = LoadingOptions(
            steps_per_execution=ExecutionPolicy(recipe).fixed_steps,
            num_workers=recipe.num_workers,
            cores_on_host=worker.rank.count_on_host,
            groups_by_length=is_grouped,
            in_lockstep=len(mesh.hosts) > 1 if mesh else worker.hardware.gathers_weights,
            all_gather=worker.all_gather,
            tick=worker.tick,
            notice=worker.notice,
        )
        return batch_source(
            Fetcher(dataset, collate or data.collate, recipe.seed if seed is None else seed),
            self.share(for_training, batches),
            options,
            table=self._tables[id(dataset)],
            weights=data.sample_weights if dataset is data.train else None,
        )
