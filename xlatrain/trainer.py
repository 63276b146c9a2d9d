"""The Python interface."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xlatrain import jobs
from xlatrain.errors import InputError
from xlatrain.launching.supervisor import Interrupted
from xlatrain.recipe.loading import load_recipe, make_recipe
from xlatrain.recipe.schema import Recipe

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Result:
    """A finished run."""

    model: "nn.Module" = field(repr=False)
    """The trained model, on the CPU and in evaluation mode."""
    metrics: dict[str, float]
    """The final `train_loss`, `val_loss`, `val_accuracy` and so on."""
    history: list[dict[str, Any]] = field(repr=False)
    """The records of metrics.jsonl."""
    run_dir: Path | str
    """The run's folder: a path, or the URL that `output_dir` gave."""
    classes: list[str] | None = field(default=None, repr=False)
    """The name of each output, if the data names its classes."""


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

    def _set_up(self, recipe: Recipe, name: str) -> None:
        self._recipe, self._name = recipe, name
        self._trained: jobs.Trained | None = None

    def fit(self) -> Result:
        """Train, or resume the run in `output_dir`. The model that was given stays unchanged.

        After Ctrl-C the run saves, and this raises KeyboardInterrupt; after SIGTERM, SystemExit.
        """
        from xlatrain.compiled.operations.devices import refuse_moved
        from xlatrain.models.building import refuse_gradient_hooks

        recipe = self._recipe
        refuse_moved({"model": recipe.model.name, "data": recipe.data.name})
        refuse_gradient_hooks(recipe.model.name)
        with _signals_as_python_raises_them():
            self._trained = trained = jobs.train(
                recipe, self._name, lambda where: f"To resume, fit again with output_dir={where!r}."
            )
        folder = trained.folder
        model = _trained_model(recipe, trained.summary["model_facts"], folder.location)
        run_dir = Path(folder.location) if folder.is_local else folder.location
        return Result(
            model, trained.summary["metrics"], trained.records, run_dir, trained.summary["classes"]
        )

    def predict(self, inputs: Any) -> Any:
        """The outputs of the model that `fit` trained, computed on all cores, in order.

        `inputs` are tensors, arrays or a Dataset, in the form of the training data. Targets may
        be left out. After training on built-in images or an image folder, they may also be a list
        of paths or PIL images.
        """
        import torch
        from PIL import Image
        from torch.utils._pytree import tree_map

        if self._trained is None:
            raise InputError("predict needs a trained model. Call fit first.")
        is_text = isinstance(inputs, str) and ":" not in inputs
        is_other = isinstance(inputs, os.PathLike | Image.Image | Iterator)
        if is_text or (is_other and not isinstance(inputs, torch.utils.data.Dataset)):
            raise InputError(
                "predict takes tensors, arrays, a Dataset or a list, and no "
                f"{type(inputs).__name__}. For a folder of images, give "
                "sorted(Path(folder).glob('*.jpg')), so that you know which row is which."
            )
        recipe = self._recipe.model_copy(update={"init_from": self._trained.folder.location})
        with _signals_as_python_raises_them():
            outputs = jobs.predict(recipe, inputs)
        if not outputs:
            raise InputError("predict was given no examples.")
        return tree_map(lambda *p: torch.cat(p) if torch.is_tensor(p[0]) else p[0], *outputs)


def _trained_model(recipe: Recipe, facts: dict[str, Any], location: str) -> "nn.Module":
    """The recipe's model with a run's final weights. The caller's generators stay as they were."""
    from xlatrain.models.building import build_model
    from xlatrain.models.files import start_from
    from xlatrain.seeding import keeping_generators, seeded

    with keeping_generators(), seeded(recipe.seed):
        model = build_model(recipe.model, **facts)
    model.train()  # The weights were saved in this mode, and a module may change them in eval().
    start_from(model, location, print, new_head=False)
    return model.eval()


@contextmanager
def _signals_as_python_raises_them() -> Iterator[None]:
    try:
        yield
    except Interrupted as interrupted:
        if interrupted.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + interrupted.signal_number) from None
