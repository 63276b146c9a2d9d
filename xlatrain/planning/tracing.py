"""A recipe's training and evaluation programs, traced as one core of a TPU would trace them."""

import math
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from torch import nn

from xlatrain.compiled.state import PackedState
from xlatrain.compiled.transforms.placement import Placement
from xlatrain.data.loading.base import BatchSource
from xlatrain.data.loading.chunks import Chunk
from xlatrain.data.splits import Splits
from xlatrain.launching.hardware import batch_size_per_core
from xlatrain.models.quantized_layers import count_parameters
from xlatrain.planning.plans import Evaluation, Target, Traced
from xlatrain.planning.shapes_only import (
    HOST_BOUND,
    Exported,
    PlannedFunction,
    ShapesOnly,
    planning_worker,
)
from xlatrain.planning.stand_ins import stand_in
from xlatrain.planning.weightless import build_weightless
from xlatrain.recipe.schema import Recipe
from xlatrain.training.build import Inputs, Source, build
from xlatrain.training.evaluation.evaluator import Evaluator
from xlatrain.training.evaluation.passes import DataPass
from xlatrain.training.feeds import Feeds
from xlatrain.training.objectives.reductions import UNTRIED
from xlatrain.training.progress import too_few_examples
from xlatrain.training.step.batches import DeviceChunk
from xlatrain.training.step.own_step import step_type
from xlatrain.trees import Tree, flatten, map_tensors
from xlatrain.worker.job import Hardware, Job, Task

# Besides the chunk in use, one is queued on the device and one is being uploaded.
_WAITING_CHUNKS = 2
# Under SPMD a host's cores share a feed, which only decides the steps in one execution.
_CORES_ON_HOST = 8


class _StandIns(Source):
    """Data and a model of the right shapes, with nothing downloaded."""

    compiled_function = PlannedFunction
    size_is_known = True

    def data(self) -> Splits:
        data, self.size_is_known = stand_in(self.recipe, self.worker.notice)
        return data

    def model(self, facts: dict[str, Any]) -> nn.Module:
        return build_weightless(self.recipe, **facts)

    def synchronize(self, inputs: Inputs, task: Task) -> None:
        """A plan has one worker."""

    def cores_by_host(self) -> list[list[int]]:
        return [
            host.tolist() for host in torch.arange(self.worker.hardware.cores).split(_CORES_ON_HOST)
        ]


def trace_recipe(
    recipe: Recipe, cores: int, is_labelled: bool = False, target: Target = "libtpu"
) -> Traced:
    """Trace a recipe, once, in a process of its own, which a step that reads a value ends."""
    hardware = Hardware("tpu", cores).with_parallel(recipe.parallel)
    if target == "torch_tpu":
        from xlatrain.planning.on_torch_tpu import TorchTpuShapes

        with TemporaryDirectory(prefix="xlatrain-plan-") as reports:
            backend: Any = TorchTpuShapes(Path(reports))
            return _trace(recipe, replace(hardware, backend="torch_tpu"), backend)
    from xlatrain.backends.xla.export import lower_as_on_a_tpu, trace_as_one_of
    from xlatrain.planning.on_torch_xla import XlaShapes

    (lower_as_on_a_tpu if target == "libtpu" else trace_as_one_of)(hardware.replicas)
    return _trace(recipe, hardware, cast(ShapesOnly, XlaShapes(is_labelled)))


def _trace(recipe: Recipe, hardware: Hardware, backend: ShapesOnly) -> Traced:
    cores, notes = hardware.cores, list[str]()
    worker = planning_worker(hardware, backend, notes)
    backend.set_matmul_precision(recipe.matmul_precision)
    if recipe.capture is False:
        notes.append(f"The step has capture: false. {HOST_BOUND}")
    recipe = recipe.model_copy(update={"num_workers": 0})
    source, job = (
        _StandIns(worker, recipe),
        Job("plan", recipe, {}, batch_size_per_core(recipe, cores)),
    )
    job, inputs, forward, update, compiler = build(worker, job, None, source)
    assert update is not None
    data, schedule, placement = inputs.data, update.schedule, forward.model.placement
    if data.collate is not None:
        notes.append("Every batch is taken to have the shapes of the first.")

    feeds = Feeds(worker, job, data, placement.mesh)
    feed = feeds.of(data.train, for_training=True)
    if (first := next(feed.epoch(0, 0, most=0), None)) is None:
        raise too_few_examples("run out, with", feed.share.global_batch_size)
    step = step_type(job.recipe, UNTRIED)(worker, job.recipe, forward, update, compiler, feed.table)
    state = compiler.packing.upload(
        map_tensors(lambda t: t.to("meta"), inputs.initial_state(update))
    )
    chunk = _on_device(first, feed, placement)
    chunk.scalars = backend.upload(step.scalars(0, chunk.rows))
    unrolled = compiler.executions.unrolls(chunk.rows, chunk.rows)
    fused = step.compile(state, chunk, unrolled)
    assert fused is not None

    total_steps = schedule.total_steps if source.size_is_known else recipe.max_steps
    validation = Evaluator(worker, job, inputs, forward, compiler, feeds).data_pass
    evaluation = None
    if validation:
        per_epoch = schedule.steps_per_epoch
        evaluation = _evaluation(validation, recipe, placement, state, per_epoch, total_steps)
    waiting = [chunk.parts] * _WAITING_CHUNKS, validation and validation.feed.table
    return Traced(
        source=cast(Exported, fused.program).source,
        batch_size=job.batch_size,
        accumulate=recipe.accumulate,
        steps_per_execution=chunk.rows,
        is_unrolled=unrolled,
        examples=feed.examples if source.size_is_known else None,
        total_steps=total_steps,
        evaluation=evaluation,
        parameters=count_parameters(inputs.cpu_model),
        flops_per_step=step.count_flops(chunk) * worker.replicas // cores,
        tokens_per_example=_tokens(inputs.cpu_model, chunk.parts[0]["examples"]),
        weight_bytes=backend.bytes_on_core(flatten(state.of_model())[1]),
        optimizer_bytes=backend.bytes_on_core(state.optimizer),
        data_bytes=backend.bytes_on_core(flatten((chunk.parts, feed.table))[1]),
        waiting_data_bytes=backend.bytes_on_core(flatten(waiting)[1]),
        notes=notes,
    )


def _on_device(chunk: Chunk, feed: BatchSource, placement: Placement) -> DeviceChunk:
    """Of a step whose batches differ in shape, the first stands for all."""
    rounds = feed.share.accumulate
    part = map_tensors(lambda c: c[:, :1].expand(-1, rounds, *c.shape[2:]), chunk.parts[0])
    on_device = DeviceChunk(replace(chunk, parts=[part]), feed, placement)
    on_device.parts = on_device.upload_parts()
    return on_device


def _evaluation(
    validation: DataPass,
    recipe: Recipe,
    placement: Placement,
    state: PackedState,
    steps_per_epoch: int | None,
    total_steps: int | None,
) -> Evaluation | None:
    section, feed, model = recipe.eval, validation.feed, state.of_model()
    if (first := next(feed.in_order(section.max_examples), None)) is None:
        return None
    chunk = _on_device(first, feed, placement)
    number, seeds = placement.backend.upload((torch.tensor(0), torch.arange(chunk.rows)))
    graph = validation.graph(model, chunk, number)
    assert graph is not None
    program = validation.compile(graph, model, (chunk.parts[0], seeds), number)

    examples = min(filter(None, (feed.examples, section.max_examples)), default=0)
    period = section.every_steps or steps_per_epoch
    times = math.ceil(total_steps / period) if total_steps and period else 1
    each_time = math.ceil(examples / feed.share.global_batch_size)
    return Evaluation(cast(Exported, program).source, chunk.rows, times * each_time)


def _tokens(cpu_model: nn.Module, examples: Tree) -> int | None:
    """An example's tokens as a run counts them, for rows with no padding."""
    if not isinstance(examples, dict) or "input_ids" not in examples:
        return None
    has_decoder = getattr(getattr(cpu_model, "config", None), "is_encoder_decoder", False)
    names = {"input_ids", "labels"} if has_decoder else {"input_ids"}
    return sum(t.shape[3] for name, t in examples.items() if name in names and t.ndim > 3)
