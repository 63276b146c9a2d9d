"""Jobs that use a trained model: scoring it, predicting and generating."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from xlatrain import pickling
from xlatrain.compiled.function import StateFunction
from xlatrain.compiled.state import PackedState
from xlatrain.data.sources.predicting import augmented, load_inputs, require_targets, stand_in
from xlatrain.data.sources.streams.huggingface import drop_unused_columns
from xlatrain.data.sources.text.textfiles import Record
from xlatrain.data.sources.vision.pictures import is_picture
from xlatrain.data.sources.vision.transformed import Transformed
from xlatrain.data.splits import Splits
from xlatrain.errors import InputError
from xlatrain.models.building import for_saved_weights
from xlatrain.models.files import restore_attributes
from xlatrain.recipe.schema import WHOLE, Generate
from xlatrain.runs.resuming import require_same_classes
from xlatrain.seeding import Purpose, derive, seeded
from xlatrain.training.build import Inputs, Source, build
from xlatrain.training.evaluation.answering.answerer import Answerer
from xlatrain.training.evaluation.answering.batches import examples_of
from xlatrain.training.evaluation.augmented import augmented_outputs
from xlatrain.training.evaluation.evaluator import Evaluator
from xlatrain.training.evaluation.passes import DataPass
from xlatrain.training.feeds import Feeds
from xlatrain.training.grpo.evaluation import RewardEvaluator
from xlatrain.training.objectives.outputs import call_model
from xlatrain.training.padding.finding import pad_if_ragged
from xlatrain.training.padding.host import Score
from xlatrain.training.step.batches import Batch
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.trees import flatten
from xlatrain.worker.events import Heartbeat, Predicted
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job


def evaluate(worker: Worker, job: Job) -> dict[str, Any]:
    """Score the job's inputs, or else its recipe's validation split."""
    job, inputs, forward, compiler, model = _load(worker, job)
    data = inputs.data
    if job.inputs is not None:
        given = _given(worker, job, inputs, needs_targets=True)
        data = replace(data, val=given.train, val_ids=None, collate=given.collate)
        data = replace(data, classes=given.classes, prompt_format=None)
    require_same_classes(job.trained_classes, data.classes)
    if data.val is None:
        raise InputError(
            "The data has no validation split. To score all of it, add --whole, or pass it to "
            "`evaluate`."
        )
    if forward.objective is None and not job.recipe.grpo:
        raise InputError("A run with its own `step` is scored only if it has a loss or objective.")
    if job.inputs is None and 0 < (share := job.recipe.data.val_fraction or 0) < WHOLE:
        worker.notice(
            f"Scoring only the share that data.val_fraction={share:g} holds out. For data that "
            "the run did not train on, add --whole."
        )
    if job.inputs is None and job.recipe.data.folds and job.recipe.data.val_fraction != WHOLE:
        worker.notice(
            f"Scoring only the held-out fold, one of {job.recipe.data.folds}. For data that the "
            "run did not train on, add --whole."
        )
    if job.inputs is None and data.test_split:
        worker.notice(f"The val_ metrics score {data.test_split}.")
    feeds = Feeds(worker, job, data, forward.model.placement.mesh)
    with worker.long_phase("loading"):
        parts = worker, job, replace(inputs, data=data), forward, compiler
        evaluator = RewardEvaluator(*parts) if job.recipe.grpo else Evaluator(*parts, feeds)
    return {"metrics": evaluator.validate(model, job.trained_steps).metrics}


def predict(worker: Worker, job: Job) -> dict[str, Any]:
    """Send each host's caller every batch's outputs, once for each pass.

    The first pass is as validation. Each later one is augmented, under a seed of its own.
    """
    job, inputs, forward, compiler, model = _load(worker, job)
    if getattr(inputs.cpu_model.forward, "__func__", None) is nn.Module.forward:
        raise InputError(
            f"predict calls the model, but a {type(inputs.cpu_model).__name__} has no `forward`. "
            "Call one of the parts of `result.model`, or train a module that has one."
        )
    given, arguments = _given(worker, job, inputs), _argument_count(job, inputs.data)
    feeds = Feeds(worker, job, inputs.data, forward.model.placement.mesh)

    def data_pass(dataset: Any, function: StateFunction) -> DataPass:
        feed = feeds.of(dataset, collate=given.collate)
        return DataPass(worker, compiler, "Prediction", function, feed)

    def kept(on_host: nn.Module, _: Score, batch: Batch) -> Any:
        return {"output": call_model(on_host, batch["examples"], arguments)}

    plain = data_pass(given.train, partial(forward.outputs, arguments=arguments))
    pad_if_ragged(worker, job.recipe, inputs, plain.feed, keep=kept)
    _send_outputs(worker, plain, model, job.recipe.seed)
    if job.passes > 1:
        dataset = augmented(given.train, inputs.data)
        is_moved_on_host = isinstance(dataset, Transformed)
        outputs = partial(augmented_outputs, forward, job.recipe, arguments, is_moved_on_host)
        again = data_pass(dataset, outputs)
        for number in range(1, job.passes):
            seed = derive(job.recipe.seed, Purpose.AUGMENTED_PASS, number)
            if not isinstance(dataset, IterableDataset):  # Its order could follow the seed.
                again.feed = feeds.of(dataset, collate=given.collate, seed=seed)
            _send_outputs(worker, again, model, seed)
    worker.link.ask(Heartbeat())  # Or other processes' outputs could arrive after `Done`.
    return {}


def generate(worker: Worker, job: Job) -> dict[str, Any]:
    """Answer the job's inputs, under its recipe's `eval.generate`. Text is answered `passes` times.

    Gives the `answers`, the text of the `prompts`, and how many answers were `cut` short.
    """
    job, inputs, forward, compiler, model = _load(worker, job)
    section = job.recipe.eval.generate or Generate()
    answerer = Answerer("generate", worker, job, inputs, forward, compiler, section)
    texts = None
    if isinstance(job.inputs, list) and isinstance(job.inputs[0], Record):
        with worker.long_phase("loading"):
            prompts = worker.once(lambda: list(map(answerer.encoder.prompt, job.inputs)))
        texts, ids = [p.text for p in prompts], [p.ids for p in prompts for _ in range(job.passes)]
        answered = list(zip(ids, answerer.to_prompts(model, ids), strict=True))
    else:
        given, feeds = (
            _given(worker, job, inputs),
            Feeds(worker, job, inputs.data, forward.model.placement.mesh),
        )
        feed = feeds.of(given.train, collate=given.collate)
        examples = examples_of(feed, given.train, None, answerer.model)
        answered = answerer.to_examples(
            model, examples, lambda each: (each.whole(answerer.model), each.padded_ids())
        )
    if not answered:
        raise InputError("generate was given no prompts.")
    cut = sum(not answer.has_ended for _, answer in answered)
    if section.return_tensors:
        return {"answers": answerer.sequences(answered).numpy(), "prompts": texts, "cut": cut}
    return {"answers": [answerer.text(a) for _, a in answered], "prompts": texts, "cut": cut}


def _send_outputs(worker: Worker, outputs_of: DataPass, model: PackedState, seed: int) -> None:
    """The batches are numbered in the data's order."""
    is_spread = worker.hardware.hosts > 1 and worker.replicas > 1
    kept: dict[int, bytes] = {}
    results = outputs_of(model, outputs_of.feed.in_order(None), 0, seed)
    for turn, (size, result) in enumerate(results):
        skeleton, tensors = flatten(result.output)
        if any(tensor.shape[:1] != (size,) for tensor in tensors):
            found = [list(tensor.shape) for tensor in tensors]
            raise InputError(f"predict needs one output row an example, but {size} gave {found}.")
        output = pickling.dumps(skeleton.fill([torch.clone(tensor) for tensor in tensors]))
        number = worker.replica + turn * worker.replicas
        if is_spread:
            kept[number] = output
        else:
            worker.link.send(Predicted(number, output))
    for outputs in worker.all_gather(kept):
        for number, output in outputs.items():
            worker.tell(Predicted(number, output))


def _given(worker: Worker, job: Job, trained: Inputs, needs_targets: bool = False) -> Splits:
    """Read the job's own inputs, in the way that the training data was read."""
    recipe, data = job.recipe, trained.data

    def load() -> Splits:
        with seeded(recipe.seed):
            if needs_targets and data.read_pictures:
                require_targets(job.inputs)
            return load_inputs(
                job.inputs, recipe.data, data, worker.notice, recipe.model, job.passes
            )

    with worker.long_phase("loading"):
        given = worker.once(load)
    drop_unused_columns(given, trained.cpu_model)
    return given


def _argument_count(job: Job, data: Splits) -> int | None:
    """How many of an example's parts go to the model, where the last one is a target."""
    if job.recipe.loss is None:
        # A bare picture is given a label to fill its place, which a model must not take as true.
        inputs = job.inputs
        first = inputs[0] if isinstance(inputs, list | tuple) and inputs else None
        is_reshaped = data.collate or job.recipe.data.device_transform is not None
        return 1 if data.read_pictures and is_picture(first) and not is_reshaped else None
    train, collate = data.train, data.collate
    with seeded(job.recipe.seed):
        example = next(iter(train)) if isinstance(train, IterableDataset) else train[0]
        return len(collate([example]) if collate else example) - 1 or None


class _TrainedSource(Source):
    """Leaves out what only training needed: published weights, and if it can, the data."""

    is_new = False

    def __init__(self, worker: Worker, job: Job) -> None:
        super().__init__(worker, job.recipe)
        self._job = job

    def data(self) -> Splits:
        facts = self._job.data_facts
        return stand_in(facts, self.recipe.data, self.recipe.model) if facts else super().data()

    def model(self, facts: dict[str, Any]) -> nn.Module:
        recipe = self.recipe.model_copy(update={"model": for_saved_weights(self.recipe.model)})
        return Source(self.worker, recipe).model(facts)


def _load(worker: Worker, job: Job) -> tuple[Job, Inputs, Forward, StepCompiler, PackedState]:
    """As `build`, with the trained model's state on the device in place of the optimizers."""
    folder, source = job.recipe.init_from, _TrainedSource(worker, job)
    job, inputs, forward, _, compiler = build(worker, job, folder, source)
    restore_attributes(forward.model.module, str(folder), job.trained_steps, worker.backend.upload)
    return job, inputs, forward, compiler, compiler.packing.upload(inputs.initial_state())
