"""The caller's side of training, scoring and predicting, for the commands and `Trainer` alike."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from xlatrain.errors import InputError, RunError
from xlatrain.launching.hardware import batch_size_per_core, choose_hardware
from xlatrain.launching.supervisor import Interrupted, supervise
from xlatrain.recipe.lookup import extend_import_path, is_builtin, resolve
from xlatrain.recipe.schema import Recipe
from xlatrain.recipe.writing import to_plain, to_yaml
from xlatrain.reporting.console import Console
from xlatrain.reporting.state import RunState
from xlatrain.reporting.wording import describe_metrics
from xlatrain.reporting.writer import Writer
from xlatrain.runs.checkpoints import CheckpointStore
from xlatrain.runs.folder import RECIPE, RunFolder
from xlatrain.tpu.chips import find_chips
from xlatrain.worker.events import Event, Predicted, Stepped, TakeFolder
from xlatrain.worker.job import Hardware, Job, Task


@dataclass(frozen=True)
class Trained:
    """What a training run has left."""

    folder: RunFolder
    summary: dict[str, Any]
    records: list[dict[str, Any]]


def train(recipe: Recipe, name: str, how_to_resume: Callable[[str], str]) -> Trained:
    """Raises Interrupted after a signal, once the run has saved."""
    hardware = choose_hardware(recipe, find_chips())
    batch_size_per_core(recipe, hardware.cores)
    if hardware.hosts > 1 and not recipe.output_dir:
        raise InputError(
            f"This is a pod of {hardware.hosts} hosts. Set output_dir to a place that they all "
            "share, such as gs://bucket/run."
        )
    extend_import_path(recipe)
    callbacks = [_callback(resolve(c.name), c.args) for c in recipe.callbacks]
    with ExitStack() as stack:
        console = stack.enter_context(closing(Console()))
        folder = stack.enter_context(_run_folder(recipe, name))
        recipe = _runnable_anywhere(recipe, folder)
        run = RunState(folder.location, to_yaml(recipe))
        writer = stack.enter_context(closing(Writer(folder, run, console.print)))
        if hardware.hosts == 1:  # On a pod, the cores tell which host has the master.
            writer.take_folder()
        console.follow(run)

        def on_event(event: Event) -> bool:
            """Gives whether a callback asks the run to stop."""
            if isinstance(event, TakeFolder):
                writer.take_folder()
            run.update(event)
            writer(event)
            console(event)
            records = event.records if isinstance(event, Stepped) and writer.is_writing else []
            wishes = [call(dict(record)) for record in records for call in callbacks]
            return any(wishes)

        job = _job("train", recipe, hardware, folder=folder, has_callbacks=bool(callbacks))
        try:
            finished = supervise(job, hardware, on_event)
        except BaseException as error:
            status = "interrupted" if isinstance(error, Interrupted) else "failed"
            run.end(status=status, error=str(error) if status == "failed" else None)
            with suppress(RunError):  # A full disk must not hide the first failure.
                writer.finish()
            if status == "interrupted" and CheckpointStore(folder, 1).has_any():
                console.print(f"Stopped without saving. {how_to_resume(folder.location)}")
            raise
        outcome, signal_number = finished.outcome, finished.signal_number
        run.end(**outcome)
        writer.finish()
        console.close()
        for finding in run.summary["findings"]:
            console.print(f"Finding: {finding['text']}")
        if outcome["status"] == "interrupted":
            console.print(f"Saved step {outcome['steps']}. {how_to_resume(folder.location)}")
        else:
            console.print(
                f"Finished {outcome['steps']} steps: {describe_metrics(outcome['metrics'])}"
            )
            console.print(f"The run is in {folder.location}")
        if signal_number or outcome["status"] == "interrupted":
            raise Interrupted(signal_number)
    return Trained(folder, run.summary, run.records)


def evaluate(recipe: Recipe, summary: dict[str, Any]) -> dict[str, float]:
    """Score the weights that `recipe.init_from` names. `summary` is that of their run."""
    hardware = choose_hardware(recipe, find_chips())
    facts = {
        "model_facts": summary.get("model_facts"),
        "trained_steps": summary.get("steps", 0),
        "trained_classes": summary.get("classes"),
    }
    with closing(Console()) as console:
        job = _job("evaluate", recipe, hardware, **facts)
        return supervise(job, hardware, console).outcome["metrics"]


def predict(recipe: Recipe, inputs: Any) -> list[Any]:
    """The model's output for each batch of `inputs`, in order."""
    hardware = choose_hardware(recipe, find_chips())
    if recipe.parallel != "replicas":  # Every core gets all the outputs of an execution.
        recipe = recipe.model_copy(update={"steps_per_execution": 1})
    outputs: dict[int, Any] = {}
    with closing(Console()) as console:

        def on_event(event: Event) -> None:
            if isinstance(event, Predicted):
                outputs[event.number] = pickle.loads(event.output)
            else:
                console(event)

        job = _job("predict", recipe, hardware, inputs=inputs)
        supervise(job, hardware, on_event)
    return [outputs[number] for number in range(len(outputs))]


def _job(task: Task, recipe: Recipe, hardware: Hardware, **more: Any) -> Job:
    batch_size = batch_size_per_core(recipe, hardware.cores)
    total = batch_size * hardware.cores * recipe.accumulate
    plain = to_plain(recipe) | {"global_batch_size": total}
    # Callbacks run in this process, and may hold things that cannot be sent to another.
    return Job(task, recipe.model_copy(update={"callbacks": []}), plain, batch_size, **more)


def _runnable_anywhere(recipe: Recipe, folder: RunFolder) -> Recipe:
    """The run keeps its recipe, and may be scored or resumed from another working folder."""
    data = recipe.data
    if is_builtin(data.name) and "://" not in data.root:
        data = data.model_copy(update={"root": str(Path(data.root).absolute())})
    if data.labels and "://" not in data.labels:
        data = data.model_copy(update={"labels": str(Path(data.labels).absolute())})
    return recipe.model_copy(update={"output_dir": folder.location, "data": data})


def _callback(target: Any, args: dict[str, Any]) -> Callable[[dict[str, Any]], Any]:
    return target(**args) if isinstance(target, type) else partial(target, **args)


@contextmanager
def _run_folder(recipe: Recipe, name: str) -> Iterator[RunFolder]:
    folder = RunFolder(recipe.output_dir) if recipe.output_dir else RunFolder.fresh(name)
    try:
        yield folder
    finally:
        if not recipe.output_dir and not folder.exists(RECIPE):
            folder.remove("")  # Made for a run that never started.
