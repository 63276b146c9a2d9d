"""`eval.generate`: answering the validation set, and scoring the answers."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from xlatrain.compiled.state import PackedState
from xlatrain.data.loading.base import BatchSource
from xlatrain.data.loading.sampling import evaluation_indices
from xlatrain.data.sources.text.prompts import Prompt
from xlatrain.data.sources.text.special_tokens import decoded
from xlatrain.data.sources.text.tokens import IGNORED
from xlatrain.data.splits import Splits
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Eval
from xlatrain.training.evaluation.answering.answerer import Answerer
from xlatrain.training.evaluation.answering.batches import Example, examples_of
from xlatrain.training.evaluation.answering.generator import Input
from xlatrain.training.evaluation.scoring.from_text import TextScorer
from xlatrain.worker.identity import Worker

_MOST_SHOWN, _LONGEST_SHOWN = 8, 2000


class _Answers(NamedTuple):
    """Lists of text, or under `return_tensors` padded tokens with no prompts to show."""

    predictions: Any
    references: Any
    prompts: list[str] | None = None


class AnswerValidator:
    """Checks the prompts, the settings and the metrics' libraries at once, before any training."""

    def __init__(
        self, worker: Worker, section: Eval, data: Splits, feed: BatchSource, answerer: Answerer
    ) -> None:
        assert section.generate
        self._worker, self._section, self._answerer = worker, section, answerer
        self._dataset, self._feed = data.val, feed
        self._are_tensors = section.generate.return_tensors
        self._scorer = TextScorer(section.answer_metrics(), worker.notice)
        self._rows = answerer.generator.rows  # Making it checks the model and the settings.
        self._prompts: list[Prompt] | None = None
        if data.prompt_format and not self._are_tensors:
            self._prompts = worker.once(lambda: self._read_prompts(data))

    def try_out(self, model: PackedState) -> None:
        """Answer a batch on each core, so that what cannot be decoded costs no training."""
        count = self._rows * self._worker.replicas
        if self._prompts:
            longest = sorted((prompt.ids for prompt in self._prompts), key=len)[-count:]
            self._answerer.to_prompts(model, longest)
        else:
            self._answer(model, min(count, self._section.max_examples or count))

    def validate(
        self, model: PackedState
    ) -> tuple[dict[str, float], Mapping[str, Any], Mapping[str, Any]]:
        """The metrics; and on the master, a few answers to show, and `keep_outputs`' arrays."""
        worker, found = self._worker, self._answer(model, self._section.max_examples)
        metrics, details, outputs = {}, {}, {}
        with worker.patiently("scoring"):
            if worker.is_master:
                details = {"val_answers": _some_of(found)} if found.prompts else {}
                if self._section.keep_outputs:
                    outputs["predictions"] = np.array(found.predictions)
                    outputs["references"] = np.array(found.references)
                metrics = self._scorer.score(found.predictions, found.references)
            return worker.all_gather(metrics)[0], details, outputs

    def _read_prompts(self, data: Splits) -> list[Prompt]:
        """From the text itself, as its tokens may have been cut or packed."""
        if data.val_records is None:
            raise InputError(
                "eval.generate needs examples that have a prompt and one answer, or chats. Lone "
                "texts and preference pairs have no reference to score an answer by."
            )
        count, read = data.val_records
        (chosen,) = evaluation_indices(count, self._section.max_examples, 0, 1, count)
        prompts = list(map(self._answerer.encoder.example, read(chosen.tolist())))
        references = [prompt.reference for prompt in prompts]
        tokens = self._answerer.tokenizer(references, add_special_tokens=False, verbose=False)
        most = self._answerer.generator.settings.max_new_tokens
        if most and (longer := sum(len(ids) > most for ids in tokens["input_ids"])):
            self._worker.notice(
                f"{longer:,} of {len(prompts):,} references are longer than the {most} tokens that "
                "an answer may have. Raise eval.generate.max_new_tokens."
            )
        return prompts

    def _answer(self, model: PackedState, most: int | None) -> _Answers:
        answerer = self._answerer
        if prompts := self._prompts:
            answers = answerer.to_prompts(model, [prompt.ids for prompt in prompts])
            references, texts = [p.reference for p in prompts], [p.text for p in prompts]
            return _Answers(list(map(answerer.text, answers)), references, texts)
        examples = examples_of(self._feed, self._dataset, most, answerer.model)
        return (self._as_tensors if self._are_tensors else self._as_text)(model, examples)

    def _as_text(self, model: PackedState, examples: Iterator[Example]) -> _Answers:
        answerer, decode = self._answerer, partial(decoded, self._answerer.tokenizer)

        def read(example: Example) -> tuple[Input, tuple[str, str]]:
            prompt, reference = example.prompt_and_reference(answerer.model)
            text = decode(prompt) if isinstance(prompt, list) else f"Example {example.index}"
            return prompt, (decode(reference), text)

        kept, answers = zip(*answerer.to_examples(model, examples, read), strict=True)
        references, texts = map(list, zip(*kept, strict=True))
        return _Answers(list(map(answerer.text, answers)), references, texts)

    def _as_tensors(self, model: PackedState, examples: Iterator[Example]) -> _Answers:
        """As `Seq2SeqTrainer` does: the prompt is the whole input."""

        def read(example: Example) -> tuple[Input, tuple[list[int], list[int]]]:
            labels = example.columns.get("labels", torch.empty(0)).tolist()
            return example.whole(self._answerer.model), (example.padded_ids(), labels)

        answered = self._answerer.to_examples(model, examples, read)
        sequences = self._answerer.sequences((ids, answer) for (ids, _), answer in answered)
        labels = [torch.tensor(row, dtype=torch.int64) for (_, row), _ in answered]
        return _Answers(sequences, pad_sequence(labels, batch_first=True, padding_value=IGNORED))


def _some_of(found: _Answers) -> list[dict[str, str]]:
    """From all over the set, and the same ones at each evaluation."""
    count = len(found.predictions)
    (chosen,) = evaluation_indices(count, _MOST_SHOWN, 0, 1, count)
    columns: dict[str, Any] = dict(zip(("answer", "reference", "prompt"), found, strict=True))
    return [{name: _cut(texts[i]) for name, texts in columns.items()} for i in chosen.tolist()]


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
