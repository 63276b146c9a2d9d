"""Shows a few of GRPO's completions, and says when there is nothing to learn from them."""

import math
import time
from typing import Any

from xlatrain.recipe.schema import Recipe
from xlatrain.reporting.wording import describe_completions
from xlatrain.training.grpo.advantages import are_equal
from xlatrain.training.grpo.sampler import Groups
from xlatrain.training.hooks.hook import Hook
from xlatrain.worker.events import Completed
from xlatrain.worker.identity import Worker

_GROUPS_SHOWN, _LONGEST_SHOWN = 2, 2000
_SECONDS_BETWEEN_PRINTS = 60
# By chance a few rollouts in a row may teach nothing.
_MOST_IDLE_ROLLOUTS = 5
_EQUAL = (
    "Within every group the rewards were equal, so the model learned nothing from them. Check "
    "that the rewards read the completions, and that the model sometimes earns one. Or raise "
    "grpo.temperature or grpo.num_generations. It may also have mastered the task."
)
_CUT = (
    "Every completion was cut, and grpo.mask_truncated_completions leaves those out, so the model "
    "learned nothing. Raise grpo.max_completion_length."
)
_UNSCORED = "For some completions every reward gave None. Those get an advantage of 0."


class Completions(Hook):
    """Is shown each rollout's groups, and keeps the best and the worst completion of a few."""

    def __init__(self, worker: Worker, recipe: Recipe) -> None:
        assert recipe.grpo
        self._worker, self._masks_cut = worker, recipe.grpo.mask_truncated_completions
        self._shown: dict[str, Any] = {}
        self._printed_at = -math.inf
        # Why each of the latest rollouts in a row taught nothing.
        self._idle: list[str] = []
        self._has_learned = False

    def add(self, step: int, groups: Groups) -> None:
        worker = self._worker
        self._shown = {"step": step, "rows": _extremes(groups)}
        worker.tell(Completed(self._shown))
        if time.monotonic() - self._printed_at > _SECONDS_BETWEEN_PRINTS:
            self._printed_at = time.monotonic()
            worker.print(describe_completions(**self._shown))
        if groups.rewards.isnan().any():
            worker.notice(_UNSCORED)
        if self._masks_cut and not any(answer.has_ended for answer in groups.answers):
            self._idle.append(_CUT)
        elif are_equal(groups.rewards).all():
            self._idle.append(_EQUAL)
        else:
            self._idle, self._has_learned = [], True
        if len(self._idle) == _MOST_IDLE_ROLLOUTS:
            self._say_why_idle()

    def details(self) -> dict[str, Any]:
        return {"completions": self._shown} if self._shown else {}

    def finish(self) -> None:
        if not self._has_learned and 0 < len(self._idle) < _MOST_IDLE_ROLLOUTS:
            self._say_why_idle()

    def _say_why_idle(self) -> None:
        self._worker.notice(f"{self._idle[-1]} Samplings in a row like this: {len(self._idle)}.")


def _extremes(groups: Groups) -> list[dict[str, Any]]:
    """Groups whose rewards differ come first."""
    rewards, rows = groups.rewards, []
    for number in are_equal(rewards).int().argsort(stable=True)[:_GROUPS_SHOWN].tolist():
        ranked = rewards[number].nan_to_num(-math.inf).argsort(descending=True, stable=True)
        prompt = groups.examples[number]["prompt"]
        prompt = prompt[-1].get("content", prompt[-1]) if isinstance(prompt, list) else prompt
        for member in ranked[[0, -1]].tolist():
            row, reward = number * len(ranked) + member, float(rewards[number, member])
            is_whole = groups.answers[row].has_ended and len(groups.texts[row]) <= _LONGEST_SHOWN
            rows.append(
                {
                    "prompt": str(prompt)[-_LONGEST_SHOWN:],
                    "completion": groups.texts[row][:_LONGEST_SHOWN] + "..." * (not is_whole),
                    "reward": None if math.isnan(reward) else reward,
                }
            )
    return rows
