"""A recipe's training and evaluation programs, traced as one core of a TPU would trace them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from xlatrain.backends.xla import runtime
from xlatrain.backends.xla.export import export, lower_as_on_a_tpu
from xlatrain.backends.xla.flops import count_flops
from xlatrain.backends.xla.graph import Graph, trace_shapes
from xlatrain.backends.xla.sharding import sharding_text
from xlatrain.backends.xla.transfer import placeholder
from xlatrain.compiled.operations.devices import DeviceGuard
from xlatrain.compiled.placement import Placement
from xlatrain.compiled.safety.checks import Unsafe, capture
from xlatrain.compiled.safety.python_state import PythonState
from xlatrain.data.feed.batches import Fetcher
from xlatrain.data.feed.chunks import Chunk
from xlatrain.data.feed.feeding import Feed, Share
from xlatrain.data.feed.table import as_table, belongs_on_device
from xlatrain.launching.hardware import batch_size_per_core
from xlatrain.planning.stand_ins import stand_in
from xlatrain.planning.traced import Evaluation, Traced
from xlatrain.planning.weightless import build_weightless
from xlatrain.recipe.lookup import extend_import_path
from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import seeded
from xlatrain.sharding.folding import fold
from xlatrain.sharding.mesh import Mesh, Spec
from xlatrain.tpu.compiler import Source
from xlatrain.training.extras import step_extras
from xlatrain.training.forward import Forward
from xlatrain.training.fused import (
    FusedSteps,
    gradient_shapes,
    of_model,
    of_optimizer,
    reduce_dtype_of,
    to_reduce,
)
from xlatrain.training.layout import Layout
from xlatrain.training.model import DeviceModel, widen_weights
from xlatrain.training.progress import Timetable, too_few_examples
from xlatrain.training.replica import input_shape, steps_per_execution
from xlatrain.training.stage import Part
from xlatrain.training.sweep import sweep_batches
from xlatrain.training.update import Update, initial_groups
from xlatrain.trees import Tree, flatten, map_tensors

# Besides the chunk in use, one is queued on the device and one is being uploaded.
_WAITING_CHUNKS = 2
# Under SPMD a host's cores share a feed, which only decides the steps in one execution.
_CORES_ON_HOST = 8
# Only the shapes of these matter.
_NUMBER, _WINDOW = torch.tensor(0), torch.zeros(2, dtype=torch.int32)
_HOST_BOUND = "A run would trace it at every step, and so be slower than this estimate."


def trace_recipe(recipe: Recipe, cores: int) -> Traced:
    """Call this once, in a process of its own. A step that reads a value ends that process."""
    is_spmd = recipe.parallel != "replicas" and cores > 1
    mesh = Mesh.of(recipe.mesh, [range(cores)]) if is_spmd else None
    lower_as_on_a_tpu(1 if mesh else cores)
    runtime.set_matmul_precision(recipe.matmul_precision)
    extend_import_path(recipe)
    with seeded(recipe.seed):
        return _Tracer(recipe, cores, mesh).trace()


class _Tracer:
    def __init__(self, recipe: Recipe, cores: int, mesh: Mesh | None) -> None:
        self.recipe, self.cores, self.notes = recipe, cores, list[str]()
        # Under SPMD, how each of a program's arguments is split, by its `id`.
        self.mesh, self.specs, self._kept = mesh, dict[int, Spec](), list[Tree]()
        self.batch_size = batch_size_per_core(recipe, cores)
        with DeviceGuard(tracing=False):
            data, self.size_is_known = stand_in(recipe, self.notes.append)
        self.data, shape = data, input_shape(recipe, data)
        self.host = build_weightless(recipe, input_shape=shape, num_classes=data.num_classes)
        widen_weights(self.host, self.notes.append)
        self.placement = Placement(recipe, self.host, mesh)
        self.feed = self._feed(data.train, recipe.accumulate)
        timetable = Timetable(recipe, self.feed.examples, self.feed.share.global_batch_size)
        self.steps_per_epoch = timetable.steps_per_epoch
        self.total_steps = timetable.total_steps if self.size_is_known else recipe.max_steps
        model = DeviceModel(self.host, self.placement)
        self.forward = Forward(recipe, model, data, self.feed.examples)
        self.update = Update(recipe, self.host, model, timetable)
        fresh = initial_groups(self.host, self.update)
        self.layout, self.groups = Layout(fresh, self.placement), map_tensors(placeholder, fresh)
        self.state = self.layout.pack(self.groups)
        for named in self.layout.by_name(self.state).values():
            self.specs |= {id(t): self.placement.spec(name, t) for name, t in named.items()}
        if recipe.capture is False:
            self.notes.append(f"The step has capture: false. {_HOST_BOUND}")
        if data.collate is not None:
            self.notes.append("Every batch is taken to have the shapes of the first.")

    def trace(self) -> Traced:
        recipe, groups, table = self.recipe, self.groups, self.feed.table
        if (chunk := next(self.feed.epoch(0, 0, most=0), None)) is None:
            raise too_few_examples("run out, with", self.feed.share.global_batch_size)
        batches = self._batches(chunk, self.feed.share)
        rows = len(batches["indices"])
        gradients = self._model_graph("The step", self.forward.gradients, batches, table)

        dtype = reduce_dtype_of(recipe)
        means = to_reduce(gradient_shapes(gradients), {}, dtype)["gradients"]
        extras = step_extras(recipe, self.update, np.arange(rows), replica=0)
        arguments = of_optimizer(groups), means, torch.tensor(1.0), extras["scheduled"][0]
        update = self._graph("The optimizer", self.update, arguments, self.update.python_state)

        steps = FusedSteps(gradients, update, self.layout, dtype, recipe.unroll)
        state = self.state
        validation = self._feed(self.data.val) if self.data.val else None
        waiting = [batches] * _WAITING_CHUNKS, validation and validation.table
        return Traced(
            source=self._export(steps, state, batches, extras, table, _WINDOW, donate=True),
            batch_size=self.batch_size,
            accumulate=recipe.accumulate,
            steps_per_execution=rows,
            is_unrolled=recipe.unroll,
            examples=self.feed.examples if self.size_is_known else None,
            total_steps=self.total_steps,
            evaluation=self._evaluation(validation) if validation else None,
            parameters=sum(weight.numel() for weight in self.host.parameters()),
            flops_per_step=count_flops(gradients)
            * recipe.accumulate
            // (self.cores if self.mesh else 1),
            tokens_per_example=self._tokens(batches["examples"]),
            weight_bytes=self._size(of_model(state)),
            optimizer_bytes=self._size(state["slots"]),
            data_bytes=self._size((batches, table)),
            waiting_data_bytes=self._size(waiting),
            notes=self.notes,
        )

    def _evaluation(self, feed: Feed) -> Evaluation | None:
        section = self.recipe.eval
        if (chunk := next(feed.in_order(section.max_examples), None)) is None:
            return None
        batches = self._batches(chunk, feed.share)
        graph = self._model_graph("Evaluation", self.forward.scores, batches, feed.table)
        run = partial(sweep_batches, graph, self.layout)
        rows = batches, _NUMBER.expand(len(batches["indices"]))
        source = self._export(run, of_model(self.state), rows, feed.table, _NUMBER, _WINDOW)

        examples = min(filter(None, (feed.examples, section.max_examples)), default=0)
        period = section.every_steps or self.steps_per_epoch
        times = math.ceil(self.total_steps / period) if self.total_steps and period else 1
        each_time = math.ceil(examples / (self.batch_size * self.cores))
        return Evaluation(source, len(batches["indices"]), times * each_time)

    def _feed(self, dataset: Any, accumulate: int = 1) -> Feed:
        recipe, table = self.recipe, None
        if belongs_on_device(dataset, recipe.data.on_device):
            table = map_tensors(placeholder, as_table(dataset))
        fetcher = Fetcher(dataset, self.data.collate, recipe.seed)
        feeds = max(self.cores // _CORES_ON_HOST, 1) if self.mesh else self.cores
        share = Share(0, feeds, self.batch_size * self.cores // feeds, accumulate)
        return Feed(fetcher, share, steps_per_execution(recipe), 0, table, tick=lambda: False)

    def _batches(self, chunk: Chunk, share: Share) -> Tree:
        def as_given(column: torch.Tensor) -> torch.Tensor:
            # A step whose batches differ in shape comes with only its first.
            shape = [len(column), share.accumulate, *column.shape[2:]]
            if not self.mesh or shape[2:3] != [chunk.batch_size]:
                return placeholder(column, shape)
            shape[2] *= share.cores
            whole = placeholder(column, shape)
            self.specs[id(whole)] = self.placement.batch_spec(whole, 2, shape[2])
            return whole

        part = fold(chunk.parts[0], 2, chunk.batch_size) if self.mesh else chunk.parts[0]
        self._kept.append(batches := map_tensors(as_given, part))
        return batches

    def _export(
        self, function: Callable[..., Tree], *examples: Tree, donate: bool = False
    ) -> Source:
        mesh = self.mesh
        splits = {key: sharding_text(mesh, s) for key, s in self.specs.items()} if mesh else None
        return export(function, *examples, donate=donate, splits=splits)

    def _size(self, tree: Tree) -> int:
        """On one core."""
        specs = ((t, self.specs.get(id(t), (None,) * t.ndim)) for t in flatten(tree)[1])
        return sum(self.placement.bytes_on_core(tensor, spec) for tensor, spec in specs)

    def _model_graph(self, name: str, part: Part, batches: Tree, table: Tree) -> Graph:
        batch = map_tensors(lambda column: column[0, 0], batches)
        arguments = of_model(self.groups), batch, table, _NUMBER
        return self._graph(name, part, arguments, self.forward.python_state)

    def _graph(self, name: str, part: Part, arguments: Tree, state: PythonState) -> Graph:
        verdict = capture(part, map_tensors(placeholder, arguments), state)
        if not isinstance(verdict, Unsafe):
            return verdict
        self.notes.append(f"{name} cannot be replayed: {verdict.cause}. {_HOST_BOUND}")
        return trace_shapes(part, *arguments)

    def _tokens(self, examples: Tree) -> int | None:
        """As a run counts them, for rows with no padding."""
        if not isinstance(examples, dict) or "input_ids" not in examples:
            return None
        has_decoder = getattr(getattr(self.host, "config", None), "is_encoder_decoder", False)
        names = {"input_ids", "labels"} if has_decoder else {"input_ids"}
        return sum(t.shape[3] for name, t in examples.items() if name in names and t.ndim > 3)
