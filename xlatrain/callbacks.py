"""A recipe's callbacks, which run in the caller's process."""

import inspect
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from xlatrain.errors import InputError
from xlatrain.recipe.lookup import resolve
from xlatrain.recipe.schema import Recipe
from xlatrain.reporting.wording import TO_VALIDATE
from xlatrain.worker.events import Evaluated, Record


class _WatchedRecord(dict[str, Any]):
    """A record that notes whether any of `scores` was looked up in it."""

    def __init__(self, record: Record, scores: set[str]) -> None:
        super().__init__(record)
        self._scores, self.is_score_read = scores, False

    def __getitem__(self, name: str) -> Any:
        self.is_score_read |= name in self._scores
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class Callbacks:
    """Those with a `model` parameter are called at evaluations, and the rest with every record."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        made = [_made(resolve(section.name), section.args) for section in recipe.callbacks]
        self.with_model = list(filter(_takes_model, made))
        self._plain = [callback for callback in made if not _takes_model(callback)]
        self._template: Any = None
        self.wish_to_stop = False
        # Optuna's TrialPruned, held back until the run has ended in good order.
        self.pruned: Exception | None = None
        self._notice: Callable[[str], None] | None = None
        # The names of the metrics that callbacks have returned.
        self._own: set[str] = set()

    def keep_from_stopping_by_score(self, notice: Callable[[str], None]) -> None:
        """For a run that scores a test split: a call that reads such a score cannot stop it."""
        self._notice = notice

    def after_records(self, records: list[Record]) -> None:
        """Call the plain callbacks with each record. A true result asks the run to stop."""
        for record in records:
            for callback in self._plain:
                self.wish_to_stop |= bool(self._call(callback, dict(record)))

    def after_evaluation(self, event: Evaluated, model_facts: dict[str, Any]) -> dict[str, float]:
        """Call those that take `model` with a CPU copy of it, and give the metrics they return."""
        from xlatrain.models.building import rebuild_model
        from xlatrain.models.copying import copy_model

        if self._template is None:
            self._template = rebuild_model(self._recipe, model_facts)
        weights = pickle.loads(event.weights)
        metrics: dict[str, float] = {}
        for callback in self.with_model:
            model = copy_model(self._template)
            model.load_state_dict(weights, strict=False)
            result = self._call(callback, event.record | metrics, model=model.eval())
            if isinstance(result, Mapping):
                metrics |= dict(map(_metric, result.items()))
                self._own |= metrics.keys()
            elif result is None or result in (True, False):
                self.wish_to_stop |= bool(result)
            else:
                raise InputError(
                    "A callback that takes `model` must return a dict of metrics, True to stop, or "
                    f"nothing, and not this {type(result).__name__}."
                )
        return metrics

    def _call(self, callback: Callable[..., Any], record: Record, **more: Any) -> Any:
        if self.pruned:
            return True
        scores = {name for name in record if name.startswith("val_")} - self._own
        given, pruned = _WatchedRecord(record, scores) if self._notice else record, None
        try:
            result = callback(given, **more)
        except Exception as error:
            if not isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ())):
                raise
            result, pruned = True, error
        are_metrics = "model" in more and isinstance(result, Mapping)
        if self._notice and getattr(given, "is_score_read", False) and result and not are_metrics:
            self._notice(f"A callback may not stop the run by a test score. {TO_VALIDATE}")
            return None
        self.pruned = pruned
        return result


def _made(target: Any, args: dict[str, Any]) -> Callable[..., Any]:
    return target(**args) if isinstance(target, type) else partial(target, **args)


def _takes_model(callback: Callable[..., Any]) -> bool:
    """Whether it has a `model` parameter after the record's, and no value for it."""
    try:
        _, *others = inspect.signature(callback).parameters.values()
    except ValueError:  # It is written in C.
        return False
    return any(other.name == "model" and other.default is other.empty for other in others)


def _metric(item: tuple[Any, Any]) -> tuple[str, float]:
    name, value = item
    try:
        return f"val_{str(name).removeprefix('val_')}", float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"A callback's {name} must be one number, not {value!r:.100}.") from None
