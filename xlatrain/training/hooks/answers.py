"""Answers `eval.prompts` with the weights of each evaluation."""

from contextlib import suppress
from typing import Any

from xlatrain.compiled.state import PackedState
from xlatrain.data.sources.text.prompts import Prompt, as_records
from xlatrain.errors import InputError, StrictWarning, strict_notice
from xlatrain.generation.decoder import Answer
from xlatrain.recipe.schema import Generate, Recipe
from xlatrain.reporting.wording import describe_answers
from xlatrain.training.evaluation.answering.answerer import Answerer
from xlatrain.training.evaluation.passes import Stopped
from xlatrain.training.hooks.hook import Evaluation, Hook
from xlatrain.worker.events import Answered
from xlatrain.worker.identity import Worker

_DEFAULT_NEW_TOKENS = 64
_LATEST_KEPT = 2


def settings_of(recipe: Recipe) -> Generate:
    """Greedy, with whatever else `eval.generate.args` says that this model needs."""
    most = recipe.eval.max_new_tokens or _DEFAULT_NEW_TOKENS
    return Generate(max_new_tokens=most, args=(recipe.eval.generate or Generate()).args)


class SampleAnswers(Hook):
    """Shows the answers after each evaluation, and keeps the first round and the latest ones.

    It checks the prompts at once, so that a bad one costs no training. `rounds` are those that a
    resumed run has kept, and None for a new run.
    """

    def __init__(
        self, worker: Worker, recipe: Recipe, answerer: Answerer, rounds: list[Any] | None
    ) -> None:
        self._worker, self._answerer, self._seed = worker, answerer, recipe.seed
        self._rounds, self._prompts = rounds or [], list[Prompt]()
        records = as_records("eval.prompts", recipe.eval.prompts)
        try:
            self._prompts = list(map(answerer.encoder.prompt, records))
        except InputError as error:
            strict_notice(worker.notice, is_new=rounds is None)(StrictWarning(error))

    def after_evaluation(self, evaluation: Evaluation) -> None:
        with suppress(Stopped), self._worker.clock.during("answering"):  # The run is yet to save.
            found = self._answerer.in_order(lambda: self._my_answers(evaluation.model))
            if found and len(found) == len(self._prompts):
                self._show(evaluation.step, found)

    def details(self) -> dict[str, Any]:
        return {"answers": self._rounds} if self._rounds else {}

    def _my_answers(self, model: PackedState) -> dict[int, Answer]:
        try:
            return self._answerer.generator.share(model, [p.ids for p in self._prompts], self._seed)
        except Stopped:
            raise
        except Exception as error:  # The run is worth more than its samples.
            self._worker.notice(f"eval.prompts could not be answered: {error}")
            return {}

    def _show(self, step: int, found: list[Answer]) -> None:
        prompts = [prompt.text for prompt in self._prompts]
        texts = [self._answerer.text(a, False) + "..." * (not a.has_ended) for a in found]
        answers = [{"prompt": p, "answer": text} for p, text in zip(prompts, texts, strict=True)]
        # A resumed run may have other prompts.
        earlier = [old for old in self._rounds if [a["prompt"] for a in old["answers"]] == prompts]
        first, *rest = [*earlier, {"step": step, "answers": answers}]
        self._rounds = [first, *rest[-_LATEST_KEPT:]]
        self._worker.tell(Answered(self._rounds))
        self._worker.print(describe_answers(step, answers))
