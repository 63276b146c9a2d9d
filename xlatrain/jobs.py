"""The caller's side of training and of using a model, for the commands and `Trainer` alike."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xlatrain.callbacks import Callbacks
from xlatrain.errors import InputError, RunError
from xlatrain.launching.hardware import batch_size_per_core, choose_hardware
from xlatrain.launching.supervisor import Handler, Interrupted, supervise
from xlatrain.recipe.lookup import extend_import_path, is_builtin
from xlatrain.recipe.python_objects import Lost, refuse_lost
from xlatrain.recipe.schema import Eval, Generate, Loss, Recipe
from xlatrain.recipe.writing import to_plain, to_yaml
from xlatrain.reporting.console import Console
from xlatrain.reporting.run_state import RunState
from xlatrain.reporting.wording import describe_metrics
from xlatrain.reporting.writer import Writer
from xlatrain.rewards import Rewards
from xlatrain.runs.checkpoints import CheckpointStore
from xlatrain.runs.compile_cache import CompileCache
from xlatrain.runs.folder import RECIPE, RunFolder
from xlatrain.runs.reopening import SavedModel
from xlatrain.tpu.chips import find_chips
from xlatrain.worker.events import (
    Evaluated,
    Event,
    Generated,
    Line,
    Listening,
    Notice,
    Output,
    Predicted,
    Sampled,
    Started,
    Stepped,
    TakeFolder,
    WriteSummary,
)
from xlatrain.worker.job import Hardware, Job, Task
from xlatrain.worker.requests import Beginning


@dataclass(frozen=True)
class Trained:
    """A finished run's folder, summary and records."""

    folder: RunFolder
    summary: dict[str, Any]
    records: list[dict[str, Any]]


@dataclass(frozen=True)
class Answers:
    """What `generate` gives: a list of text or a tensor of tokens, and the text of any prompts."""

    answers: Any
    prompts: list[str]


def train(recipe: Recipe, name: str, how_to_resume: Callable[[str], str]) -> Trained:
    """Train or resume a run, and write its files. Raises Interrupted after a signal.

    `name` labels a new run's folder. `how_to_resume` words the hint that follows a stop.
    """
    hardware = choose_hardware(recipe, find_chips())
    batch_size_per_core(recipe, hardware.cores)
    if hardware.hosts > 1 and not recipe.output_dir:
        raise InputError(
            f"This is a pod of {hardware.hosts} hosts. Set output_dir to a place that they all "
            "share, such as gs://bucket/run."
        )
    extend_import_path(recipe)
    callbacks = Callbacks(recipe)
    with ExitStack() as stack:
        rewards = stack.enter_context(closing(Rewards(recipe.grpo)))
        console = stack.enter_context(closing(Console()))
        folder = stack.enter_context(_run_folder(recipe, name))
        recipe = _runnable_anywhere(recipe, folder)
        run = RunState(folder.location, to_yaml(recipe))
        writer = stack.enter_context(closing(Writer(folder, run, console.print)))
        if hardware.hosts == 1:  # On a pod, the cores tell which host has the master.
            writer.take_folder()
        console.follow(run)
        cache = None
        if CompileCache.is_wanted(hardware.backend):
            cache = stack.enter_context(closing(CompileCache(folder, hardware.device)))

        def write_summary(outcome: dict[str, Any]) -> None:
            is_pruned = callbacks.pruned and outcome["status"] == "finished"
            run.end(**outcome | ({"status": "pruned"} if is_pruned else {}))
            writer.finish()

        def on_event(event: Event) -> Any:
            """Gives rewards, the callbacks' metrics, or else whether those ask to stop."""
            if isinstance(event, Sampled):
                return rewards(event, run.summary["total_steps"])
            if isinstance(event, TakeFolder):
                writer.take_folder()
            if isinstance(event, WriteSummary):
                write_summary(event.outcome)
            run.update(event)
            writer(event)
            console(event)
            if isinstance(event, Started) and event.facts["test_split"]:
                callbacks.keep_from_stopping_by_score(lambda text: on_event(Notice(text)))
            if cache and isinstance(event, Stepped):
                cache.store()
            if isinstance(event, Evaluated):
                return callbacks.after_evaluation(event, run.summary["model_facts"])
            if isinstance(event, Stepped) and writer.is_writing:
                callbacks.after_records(event.records)
            return callbacks.wish_to_stop

        wishes = {
            "has_callbacks": bool(recipe.callbacks),
            "lends_model": bool(callbacks.with_model),
        }
        job = _job("train", recipe, hardware, folder=folder, **wishes)
        job = replace(job, callers_code=rewards.fingerprint())
        try:
            finished = supervise(job, hardware, on_event, cache.environment() if cache else {})
        except BaseException as error:
            status = "interrupted" if isinstance(error, Interrupted) else "failed"
            run.end(status=status, error=str(error) if status == "failed" else None)
            with suppress(RunError):  # A full disk must not hide the first failure.
                writer.finish()
            if status == "interrupted" and CheckpointStore(folder, 1).has_any():
                console.print(f"Stopped without saving. {how_to_resume(folder.location)}")
            raise
        outcome, signal_number = finished.outcome, finished.signal_number
        if cache and outcome["status"] != "interrupted":
            cache.discard()
        write_summary(outcome)
        console.close()
        for finding in run.summary["findings"]:
            console.print(f"Finding: {finding['text']}")
        if outcome["status"] == "interrupted":
            console.print(f"Saved step {outcome['steps']}. {how_to_resume(folder.location)}")
        else:
            console.print(
                f"Finished {outcome['steps']} steps: {describe_metrics(outcome['metrics'])}"
            )
            console.print(_describe_weights(recipe, folder, outcome))
            console.print(f"The run is in {folder.location}")
        if signal_number or outcome["status"] == "interrupted":
            raise Interrupted(signal_number)
        if callbacks.pruned:
            raise callbacks.pruned
    return Trained(folder, run.summary, run.records)


def drive(
    recipe: Recipe,
    beginning: Beginning | None,
    on_listening: Callable[[Listening], None],
    signals: list[int],
) -> None:
    """Supervise a job to which another thread sends requests. It trains if it has a `beginning`.

    That thread shows the progress and saves, so the run's folder gets only the logs and the report.
    """
    hardware = choose_hardware(recipe, find_chips())
    folder = RunFolder(recipe.output_dir) if recipe.output_dir else None
    task: Task = "train" if beginning else "predict"
    job = _job(task, recipe, hardware, folder=folder, beginning=beginning or Beginning())
    run = RunState(folder.location if folder else "", to_yaml(recipe))
    with ExitStack() as stack:
        console, writer = stack.enter_context(closing(Console())), None
        if folder:
            writer = stack.enter_context(closing(Writer(folder, run, lambda _: None)))
            writer.take_folder()

        def on_event(event: Event) -> None:
            run.update(event)
            if writer:
                writer(event)
            if isinstance(event, Listening):
                on_listening(event)
            elif isinstance(event, Notice | Output) or (
                isinstance(event, Line) and not run.records
            ):
                console(event)

        outcome: dict[str, Any] = {"status": "interrupted"}
        try:
            outcome = supervise(job, hardware, on_event, signals=signals).outcome
        except Exception as error:
            outcome = {"status": "failed", "error": str(error)}
            raise
        finally:
            if writer:
                run.end(**outcome)
                with suppress(RunError):  # A report is never worth a run.
                    writer.finish()


def evaluate(model: SavedModel, inputs: Any = None) -> dict[str, float]:
    """Score `inputs`, or else the recipe's validation split."""
    if model.recipe.grpo and inputs is not None:  # They are prompts, read as the run's own were.
        model, inputs = model.on_all_data(name=inputs, args={}), None
    recipe = model.recipe
    refuse_lost([recipe.loss, recipe.objective, recipe.grpo, recipe.eval.metrics])
    extend_import_path(recipe)
    with closing(Console()) as console, closing(Rewards(recipe.grpo)) as rewards:
        console.print(f"Scoring {model.weights.description}.")

        def on_event(event: Event) -> Any:
            if isinstance(event, Sampled):
                return rewards(event, model.summary.get("total_steps"))
            return console(event)

        return _use("evaluate", model, recipe, on_event, inputs)["metrics"]


def predict(model: SavedModel, inputs: Any, passes: int = 1) -> Any:
    """The model's outputs for `inputs`, in order: their mean, over several passes."""
    from xlatrain.reporting.predictions import PassAverage  # It imports torch.

    if not isinstance(passes, int) or passes < 1:
        raise InputError(f"passes must be a whole number from 1, not {passes!r}.")
    recipe = model.recipe
    # A loss only tells that an example ends with a target, and a built-in one of what kind.
    if (loss := recipe.loss) and loss != Loss():
        loss = Loss(name=loss.name if is_builtin(loss.name) else "cross_entropy")
    keys: dict[str, Any] = {"loss": loss, "objective": None, "step": None}
    keys["data"] = recipe.data.model_copy(update={"erase": 0.0})
    if recipe.parallel != "replicas":  # Every core gets all the outputs of an execution.
        keys["steps_per_execution"] = 1
    predictions = PassAverage(passes)
    with closing(Console()) as console:
        console.print(f"Predicting with {model.weights.description}.")

        def on_event(event: Event) -> None:
            if isinstance(event, Predicted):
                predictions.add(event.number, pickle.loads(event.output))
            else:
                console(event)

        _use("predict", model, recipe.model_copy(update=keys), on_event, inputs, passes=passes)
        if passes > 1 and not predictions.passes_differ:
            console.print(f"Note: All {passes} passes were alike. Set data.flip, for example.")
    return predictions.mean()


def generate(model: SavedModel, inputs: Any, settings: Generate, each: int = 1) -> Answers:
    """The model's answers in order: `each` in a row for a list of `Record`s, or one an example."""
    import torch

    from xlatrain.data.sources.text.textfiles import Record

    if not isinstance(each, int) or each < 1:
        raise InputError(f"num_return_sequences must be a whole number from 1, not {each!r}.")
    are_text = isinstance(inputs, list) and all(isinstance(item, Record) for item in inputs)
    if each > 1 and settings.do_sample is None:  # Greedy answers would all be the same.
        settings = settings.model_copy(update={"do_sample": True})
    if are_text:
        model = _for_prompts(model)
    elif each > 1:
        raise InputError("num_return_sequences is for text. A tokenised example gets one answer.")
    keys = {"loss": None, "objective": None, "step": None, "eval": Eval(generate=settings)}
    with closing(Console()) as console:
        console.print(f"Generating with {model.weights.description}.")
        console.count(len(inputs) * each if isinstance(inputs, Sequence) else None, "answers")
        done = 0

        def on_event(event: Event) -> None:
            nonlocal done
            if isinstance(event, Generated):
                console.advance(done := done + event.count)
            console(event)

        recipe = model.recipe.model_copy(update=keys)
        found = _use("generate", model, recipe, on_event, inputs, passes=each)
        if settings.return_tensors:
            return Answers(torch.from_numpy(found["answers"]), found["prompts"])
        if found["cut"]:
            console.print(
                f"Note: {found['cut']:,} of {len(found['answers']):,} answers were cut short, at "
                "max_new_tokens or at the model's last position."
            )
    return Answers(found["answers"], found["prompts"])


def _for_prompts(model: SavedModel) -> SavedModel:
    """Text needs nothing of the training data but its format, if the run has recorded that."""
    data, stored = model.recipe.data, model.summary.get("data_facts", {})
    # Only data that came tokenised has no facts.
    facts: Any = {"examples": 1, "parts": 1, "prompt_format": None} if stored is None else stored
    if "prompt_format" not in facts:
        return replace(model, summary=model.summary | {"data_facts": None})
    if (form := facts["prompt_format"]) and data.fields[:1] not in ([], form["fields"][:1]):
        # An override names the prompt's field.
        facts = facts | {"prompt_format": form | {"fields": [data.fields[0], *form["fields"][1:]]}}
    data = data.model_copy(update={"collate_fn": None, "device_transform": None})
    recipe = model.recipe.model_copy(update={"data": data})
    return replace(model, recipe=recipe, summary=model.summary | {"data_facts": facts})


def _describe_weights(recipe: Recipe, folder: RunFolder, outcome: dict[str, Any]) -> str:
    """Which step the final model is, and if another was better, how to get each."""
    last, best, metric = outcome["steps"], outcome["best_step"], recipe.eval.metric
    final = f"{folder.final_weights() or 'The final model'} holds step {last}, the last"
    if best is None:
        return f"{final}."
    if best == last:
        return f"{final}, which has the best {metric}."
    if best not in CheckpointStore(folder, 1).kept()[0]:
        return f"{final}. Step {best} had the best {metric}, but was not kept."
    return (
        f"{final}, but step {best} has the best {metric}.\n"
        '  The last: result.model, checkpoint="last" or --checkpoint last. The default of '
        "`xlatrain eval`, and of predict and evaluate after fit.\n"
        '  The best: result.best_model, checkpoint="best" or --checkpoint best. The default of '
        "`xlatrain predict`, `xlatrain merge` and Trainer.load."
    )


def _use(
    task: Task, model: SavedModel, recipe: Recipe, on_event: Handler, inputs: Any, **more: Any
) -> dict[str, Any]:
    """Run a task with a trained model, without its training data where possible."""
    summary, data = model.summary, recipe.data.model_copy(update={"sample_weights": None})
    is_plain = data.transform is None and data.collate_fn is None
    facts = summary.get("data_facts") if inputs is not None and is_plain else None
    if facts and not is_builtin(data.name):
        data = data.model_copy(update={"name": [], "args": {}, "tokenizer": None})
    if (recipe.eval.generate or recipe.grpo) and task != "predict":
        data = data.model_copy(update={"tokenizer": _tokenizer_of(model)})
    refuse_lost(data)
    recipe = recipe.model_copy(update={"data": data})
    hardware = choose_hardware(recipe, find_chips())
    job = _job(
        task,
        recipe,
        hardware,
        inputs=inputs,
        data_facts=facts,
        model_facts=summary.get("model_facts"),
        trained_steps=model.weights.step,
        trained_classes=summary.get("classes"),
        **more,
    )
    return supervise(job, hardware, on_event).outcome


def _tokenizer_of(model: SavedModel) -> Any:
    """The recipe's, or if that was a Python object, the copy beside the run's final model."""
    tokenizer, folder = model.recipe.data.tokenizer, model.folder
    is_saved = isinstance(tokenizer, Lost) and folder.exists("tokenizer_config.json")
    return folder.location if is_saved and folder.is_local else tokenizer


def _job(task: Task, recipe: Recipe, hardware: Hardware, **more: Any) -> Job:
    batch_size = batch_size_per_core(recipe, hardware.cores)
    total = batch_size * hardware.cores * recipe.accumulate
    plain = to_plain(recipe) | {"global_batch_size": total}
    # Callbacks and rewards run in this process, and may hold what cannot be sent to another.
    grpo = recipe.grpo and recipe.grpo.model_copy(update={"reward_funcs": []})
    sent = recipe.model_copy(update={"callbacks": [], "grpo": grpo})
    return Job(task, sent, plain, batch_size, **more)


def _runnable_anywhere(recipe: Recipe, folder: RunFolder) -> Recipe:
    """The recipe with absolute paths, so that the run resumes from any working folder."""
    data = recipe.data
    if is_builtin(data.name) and "://" not in data.root:
        data = data.model_copy(update={"root": str(Path(data.root).absolute())})
    if data.labels and "://" not in data.labels:
        data = data.model_copy(update={"labels": str(Path(data.labels).absolute())})
    model = recipe.model
    if model.lora and isinstance(model.pretrained, str) and Path(model.pretrained).is_dir():
        model = model.model_copy(update={"pretrained": str(Path(model.pretrained).absolute())})
    return recipe.model_copy(update={"output_dir": folder.location, "data": data, "model": model})


@contextmanager
def _run_folder(recipe: Recipe, name: str) -> Iterator[RunFolder]:
    folder = RunFolder(recipe.output_dir) if recipe.output_dir else RunFolder.fresh(name)
    try:
        yield folder
    finally:
        if not recipe.output_dir and not folder.exists(RECIPE):
            folder.remove("")  # Made for a run that never started.
