"""A schedule that lowers the learning rate when the validation metric stops improving."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch.optim.lr_scheduler import ReduceLROnPlateau

from xlatrain.compiled.transforms.optimizer_settings import Setting


class Plateau(dict[Setting, Callable[[np.ndarray], np.ndarray]]):
    """Each group's curve, as far as the scores so far decide it.

    `scheduler` acts on a copy of the optimizer's groups.
    """

    def __init__(self, scheduler: ReduceLROnPlateau, warmup_steps: int = 0) -> None:
        self._scheduler, self._warmup = scheduler, max(warmup_steps, 1)
        # The first step of each stretch, and its rates. Another thread reads it, so it is replaced.
        self._stretches = [(0, self._rates())]
        groups = range(len(self._rates()))
        super().__init__({Setting(group, "lr"): partial(self._curve, group) for group in groups})

    def follow(self, step: int, score: float) -> bool:
        """Take the score of the evaluation after `step` steps, and say whether the rates drop."""
        self._scheduler.step(score)
        if drops := self._rates() != self._stretches[-1][1]:
            self._stretches = [*self._stretches, (step, self._rates())]
        return drops

    def forget_scores(self) -> None:
        """Keep the rates, and take the next score as the best so far."""
        self._scheduler.best, self._scheduler.num_bad_epochs = self._scheduler.mode_worse, 0

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._scheduler.optimizer.param_groups]

    def _curve(self, group: int, steps: np.ndarray) -> np.ndarray:
        starts, rates = zip(*self._stretches, strict=True)
        rate = np.array(rates)[np.searchsorted(starts, steps, side="right") - 1, group]
        return rate * np.minimum((steps + 1) / self._warmup, 1)
