"""The Python interface."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from xlatrain import jobs
from xlatrain.errors import InputError
from xlatrain.launching.supervisor import Interrupted
from xlatrain.recipe.loading import load_recipe, make_recipe
from xlatrain.recipe.lookup import is_builtin
from xlatrain.recipe.schema import Generate, Recipe
from xlatrain.runs.reopening import Found, SavedModel, find_weights, reopen

if TYPE_CHECKING:
    from torch import nn

# Of the host's memory.
_SHARE_FOR_A_MODEL = 1 / 8


@dataclass(frozen=True)
class Result:
    """A finished run."""

    _load_model: Callable[[], "nn.Module"] = field(repr=False)
    metrics: dict[str, float]
    """The final `train_loss`, `val_loss`, `val_accuracy` and so on."""
    history: list[dict[str, Any]] = field(repr=False)
    """The records of metrics.jsonl."""
    run_dir: Path | str
    """The run's folder: a path, or the URL that `output_dir` gave."""
    classes: list[str] | None = field(default=None, repr=False)
    """The name of each output, if the data names its classes."""
    _best_weights: Found | None = field(default=None, repr=False)
    step: int = 0
    """The last step, which `model` and `metrics` are of."""
    best_step: int = 0
    """The step of `best_model`. It is the last, unless a better one was kept."""

    @cached_property
    def model(self) -> "nn.Module":
        """The trained model, on the CPU and in evaluation mode. A large one loads at first use."""
        return self._load_model()

    @cached_property
    def best_model(self) -> "nn.Module":
        """The model of the best checkpoint, read from the run's folder at first use."""
        from xlatrain.models.copying import copy_model

        if self._best_weights is None:
            return self.model
        return _with_weights(copy_model(self.model).train(), self._best_weights)


class Trainer:
    """Trains a model on every core. The keyword arguments are a recipe's keys."""

    def __init__(self, **keys: Any) -> None:
        self._set_up(make_recipe(**keys), "run")

    @classmethod
    def from_recipe(cls, path: str | os.PathLike[str], /, **keys: Any) -> "Trainer":
        """Read a YAML recipe. The keyword arguments override its keys."""
        trainer = cls.__new__(cls)
        trainer._set_up(load_recipe(path, **keys), Path(path).stem)
        return trainer

    @classmethod
    def load(
        cls, run_dir: str | os.PathLike[str], /, checkpoint: str | int = "best", **keys: Any
    ) -> "Trainer":
        """Open a run to predict, generate or evaluate, at "best", "last" or a step that it kept.

        The keyword arguments override its recipe. Pass `model` if that was a Python object.
        """
        saved = reopen(os.fspath(run_dir), checkpoint, print, **keys)
        trainer = cls.__new__(cls)
        trainer._set_up(saved.recipe, None)
        trainer._saved = saved
        return trainer

    def _set_up(self, recipe: Recipe, name: str | None) -> None:
        """`name` is that of a new run's folder. A loaded run has none."""
        self._recipe, self._name = recipe, name
        self._saved: SavedModel | None = None

    @property
    def classes(self) -> list[str] | None:
        """The name of each output of the trained model, if its data named its classes."""
        return self._trained_model("classes").summary.get("classes")

    def fit(self) -> Result:
        """Train, or resume the run in `output_dir`. The model that was given stays unchanged.

        After Ctrl-C the run saves, and this raises KeyboardInterrupt; after SIGTERM, SystemExit.
        """
        if self._name is None:
            raise InputError(
                "A loaded run can predict and evaluate. To train on, give its output_dir or "
                "init_from to a new Trainer."
            )
        recipe = self._recipe
        _refuse_what_cannot_be_copied(recipe)
        with _signals_as_python_raises_them():
            trained = jobs.train(
                recipe, self._name, lambda where: f"To resume, fit again with output_dir={where!r}."
            )
        folder, summary = trained.folder, trained.summary
        final = recipe.model_copy(update={"init_from": folder.location})
        last, best = (find_weights(folder, summary, c, lambda text: None) for c in ("last", "best"))
        self._saved = SavedModel(final, summary, folder, last)
        load_model = partial(_final_model, recipe, summary["model_facts"], last)
        is_large = 4 * summary["parameters"] > _SHARE_FOR_A_MODEL * psutil.virtual_memory().total
        return Result(
            load_model if is_large else partial(_itself, load_model()),
            summary["metrics"],
            trained.records,
            Path(folder.location) if folder.is_local else folder.location,
            summary["classes"],
            None if best == last else best,
            last.step,
            best.step,
        )

    def predict(self, inputs: Any, passes: int = 1, *, checkpoint: str | int | None = None) -> Any:
        """The trained model's outputs, computed on all cores, in order.

        `inputs` are tensors, arrays or a Dataset, in the form of the training data, with or
        without targets. After training on built-in images they may also be a list of paths or PIL
        images, and after training a classifier of text, a list of strings.

        With several `passes` it gives their mean. Each after the first is augmented anew.

        `checkpoint` is "best", "last" or a step that the run kept. By default it is the last after
        `fit`, and the one that was loaded after `load`.
        """
        import torch
        from PIL import Image

        saved = self._weights_for("predict", checkpoint)
        is_text = isinstance(inputs, str) and ":" not in inputs
        is_other = inputs is None or isinstance(inputs, os.PathLike | Image.Image | Iterator)
        if is_text or (is_other and not isinstance(inputs, torch.utils.data.Dataset)):
            raise InputError(
                "predict takes tensors, arrays, a Dataset or a list, and no "
                f"{type(inputs).__name__}. For a folder of images, give "
                "sorted(Path(folder).glob('*.jpg')), so that you know which row is which."
            )
        with _signals_as_python_raises_them():
            return jobs.predict(saved, inputs, passes)

    def generate(
        self,
        prompts: Any,
        *,
        checkpoint: str | int | None = None,
        num_return_sequences: int = 1,
        **settings: Any,
    ) -> Any:
        """The trained language model's answers, generated on all cores, in order.

        `prompts` are strings, chats, or dicts like the training data's, or a tokenised data set.
        One string or chat gets one string. With several `num_return_sequences`, each gets a list.

        `settings` are those of `xlatrain.generate`, a `batch_size` for each core, and
        `return_tensors`, which gives token ids. `checkpoint` is as for `predict`.
        """
        from xlatrain.data.sources.text.prompts import is_one_prompt, read_given

        saved, section = self._weights_for("generate", checkpoint), Generate.of(settings)
        is_one, each = is_one_prompt(prompts), num_return_sequences
        is_collated = section.return_tensors or saved.recipe.data.collate_fn is not None
        inputs = read_given([prompts] if is_one else prompts, is_collated)
        if isinstance(inputs, list) and not inputs:
            return []
        with _signals_as_python_raises_them():
            answers = jobs.generate(saved, inputs, section, each).answers
        if section.return_tensors:
            return answers
        if each > 1:
            answers = [answers[start : start + each] for start in range(0, len(answers), each)]
        return answers[0] if is_one else answers

    def evaluate(
        self, data: Any = None, *, checkpoint: str | int | None = None
    ) -> dict[str, float]:
        """The trained model's `val_` metrics on `data`, or else on its validation split.

        `data` is as for `predict`, with targets. For built-in data it may also be another
        `data.root`, or a dict of `data` keys with one, such as `{"root": ..., "labels": ...}`.
        `checkpoint` is as for `predict`.
        """
        saved = self._weights_for("evaluate", checkpoint)
        name = saved.recipe.data.name
        if is_builtin(name) and name == "text" and isinstance(data, list | tuple) and data:
            first = data[0][0] if isinstance(data[0], list | tuple) and data[0] else data[0]
            if isinstance(first, str):
                raise InputError("evaluate reads labelled text from a file. Give it the path.")
        if isinstance(data, str | os.PathLike) and is_builtin(name):
            data = {"root": data}
        if isinstance(data, dict) and isinstance(data.get("root"), str | os.PathLike):
            # The run's own table must not label other pictures that happen to share their names.
            is_tabled = saved.recipe.data.labels and "labels" not in data
            unset = ["url", *(["labels", "label_type", "fields"] if is_tabled else [])]
            saved, data = saved.on_all_data(**dict.fromkeys(unset) | data), None
        with _signals_as_python_raises_them():
            return jobs.evaluate(saved, data)

    def _weights_for(self, use: str, checkpoint: str | int | None) -> SavedModel:
        saved = self._trained_model(use)
        if checkpoint is None and saved.weights.location != saved.folder.location:
            return saved
        # The final model is looked up again, as extending the run writes another in its place.
        wanted = "last" if checkpoint is None else checkpoint
        return SavedModel.of(saved.recipe, saved.folder, wanted, print)

    def _trained_model(self, use: str) -> SavedModel:
        if self._saved is None:
            raise InputError(f"{use} needs a trained model. Call fit first, or use Trainer.load.")
        return self._saved


def _refuse_what_cannot_be_copied(recipe: Recipe) -> None:
    if "torch" not in sys.modules:  # No tensor exists, and the import would delay the first step.
        return
    from xlatrain.compiled.ops.devices import refuse_moved
    from xlatrain.models.building import refuse_gradient_hooks

    refuse_moved({"model": recipe.model.name, "data": recipe.data.name})
    refuse_gradient_hooks(recipe.model.name)


def _final_model(recipe: Recipe, facts: dict[str, Any], weights: Found) -> "nn.Module":
    from xlatrain.models.building import rebuild_model

    return _with_weights(rebuild_model(recipe, facts), weights)


def _itself(model: "nn.Module") -> "nn.Module":
    return model


def _with_weights(model: "nn.Module", weights: Found) -> "nn.Module":
    from xlatrain.models.files import restore_attributes, start_from

    start_from(model, weights.location, print, new_head=False)
    restore_attributes(model, weights.location, weights.step)
    return model.eval()


@contextmanager
def _signals_as_python_raises_them() -> Iterator[None]:
    try:
        yield
    except Interrupted as interrupted:
        if interrupted.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + interrupted.signal_number) from None
