"""The recipe's `eval.keep_outputs`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from xlatrain.runs.folder import VAL_OUTPUTS, RunFolder
from xlatrain.training.hooks.hook import Evaluation, Hook
from xlatrain.worker.identity import Worker


class OutputWriter(Hook):
    """Writes the validation outputs of each best evaluation, or of the last if none is best."""

    def __init__(self, worker: Worker, folder: RunFolder) -> None:
        self._worker, self._folder = worker, folder
        self._unwritten: tuple[int, Mapping[str, Any]] | None = None

    def after_evaluation(self, evaluation: Evaluation) -> None:
        latest = evaluation.step, evaluation.outputs
        self._unwritten = latest if evaluation.best_step is None else None
        if evaluation.is_best:
            self._write(*latest)

    def finish(self) -> None:
        if self._unwritten:
            self._write(*self._unwritten)

    def _write(self, step: int, outputs: Mapping[str, Any]) -> None:
        with self._worker.long_phase("saving"):
            if outputs:
                with self._folder.writing(VAL_OUTPUTS) as draft, draft.open("wb") as file:
                    np.savez(file, step=step, **outputs)
            self._worker.all_gather(None)
