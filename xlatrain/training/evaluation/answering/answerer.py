"""Answering text or batches on all cores, with a run's tokenizer and in its data's format."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import pad_sequence

from xlatrain.compiled.state import PackedState
from xlatrain.data.loading.batches import groups
from xlatrain.data.sources.text.prompts import PromptEncoder
from xlatrain.data.sources.text.special_tokens import decoded
from xlatrain.errors import InputError
from xlatrain.generation.decoder import Answer
from xlatrain.generation.models import is_whisper, most_positions
from xlatrain.hf.library import load_tokenizer
from xlatrain.hf.models import CAUSAL_LM, SEQ2SEQ, task_of
from xlatrain.recipe.schema import Generate
from xlatrain.seeding import Purpose, derive
from xlatrain.training.build import Inputs
from xlatrain.training.evaluation.answering.batches import Example
from xlatrain.training.evaluation.answering.generator import Generator, Input, language_model_in
from xlatrain.training.evaluation.passes import from_all_replicas
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job

T = TypeVar("T")

DEFAULT_NEW_TOKENS = 256
# For a model that has no limit of its own, such as T5.
_MOST_PROMPT_TOKENS = 2**15
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


class Answerer:
    """Every core calls its methods together, and gets all of the answers, in order.

    `name` is what asked for them, for errors. An evaluation samples only if `section` says so,
    whatever the model's `generation_config` does.
    """

    def __init__(
        self,
        name: str,
        worker: Worker,
        job: Job,
        inputs: Inputs,
        forward: Forward,
        compiler: StepCompiler,
        section: Generate,
    ) -> None:
        if (task := task_of(inputs.cpu_model)) not in (CAUSAL_LM, SEQ2SEQ):
            raise InputError(f"{name} is for Hugging Face's causal and seq2seq models.")
        self.model = language_model_in(inputs.cpu_model)
        self._name, self._task, self._worker = name, str(task), worker
        self._recipe, self._data, self._section = job.recipe, inputs.data, section
        self._is_greedy, self._copies = job.task != "generate", job.passes
        self._batch_size = section.batch_size or job.batch_size
        self._forward, self._compiler = forward, compiler
        positions = most_positions(self.model)
        self._most_tokens = positions - (task == CAUSAL_LM) if positions else _MOST_PROMPT_TOKENS

    @cached_property
    def tokenizer(self) -> Any:
        if self._data.tokenizer is not None:
            return copy.deepcopy(self._data.tokenizer)  # Cores on threads share that one.
        if (source := self._recipe.data.tokenizer or self.model.config.name_or_path) == "":
            raise InputError(f"{self._name} needs the model's tokenizer. Set data.tokenizer.")
        return copy.deepcopy(load_tokenizer(source))

    @cached_property
    def encoder(self) -> PromptEncoder:
        form = self._data.prompt_format
        return PromptEncoder(self.tokenizer, self._task, form, self._most_tokens)

    @cached_property
    def generator(self) -> Generator:
        """Raises InputError for a model or a setting that cannot be decoded."""
        settings = self._section.settings()
        config = getattr(settings.get("generation_config"), "__dict__", {})
        in_config = {name: value for name, value in config.items() if value is not None}
        if (in_config | settings).get("num_return_sequences", 1) not in (1, self._copies):
            raise InputError(
                f"{self._name} cannot take num_return_sequences among other settings. Give it to "
                "Trainer.generate as a keyword, or to the command as --num-return-sequences."
            )
        if not self._section.return_tensors:
            settings = self._with_defaults(settings, in_config)
        settings |= {"num_return_sequences": 1}  # A prompt is repeated for each of its answers.
        return Generator(self._worker, self._forward, self._compiler, settings, self._batch_size)

    def to_prompts(self, model: PackedState, prompts: list[list[int]]) -> list[Answer]:
        return self.in_order(lambda: self.generator.share(model, prompts, self._recipe.seed))

    def to_examples(
        self,
        model: PackedState,
        examples: Iterable[Example],
        read: Callable[[Example], tuple[Input, T]],
    ) -> list[tuple[T, Answer]]:
        """`examples` are this core's. `read` gives one's prompt, and what to keep by its answer."""

        def answered() -> Iterator[tuple[Any, tuple[T, Answer]]]:
            pending = groups(examples, self.generator.rows)
            while any(self._worker.in_lockstep(bool(group := next(pending, [])))):
                found = list(map(read, group))
                prompts, kept = [prompt for prompt, _ in found], [own for _, own in found]
                for example, prompt in zip(group, prompts, strict=True):
                    self._check(example, prompt)
                seeds = [derive(self._recipe.seed, Purpose.EVALUATION, e.index) for e in group]
                pairs = zip(kept, self.generator(model, prompts, seeds), strict=True)
                yield from zip((example.place for example in group), pairs, strict=True)

        return self.in_order(lambda: dict(answered()))

    def in_order(self, work: Callable[[], Mapping[Any, T]]) -> list[T]:
        """The values that all replicas' `work` gives, in the order of their keys."""
        found = {k: v for mine in from_all_replicas(self._worker, work) for k, v in mine.items()}
        return [found[key] for key in sorted(found)]

    def text(self, answer: Answer, skip_special_tokens: bool = True) -> str:
        tokens = answer.tokens[: len(answer.tokens) - answer.has_ended]
        return decoded(self.tokenizer, tokens, skip_special_tokens)

    def sequences(self, answered: Iterable[tuple[list[int], Answer]]) -> torch.Tensor:
        """Each prompt with its answer as transformers' `generate` gives them, padded at the end."""
        settings, is_bare, rows = self.generator.settings, is_whisper(self.model), []
        for prompt, (tokens, has_ended) in answered:
            whole = [*(settings.prefix or prompt), *tokens]
            row = tokens[: len(tokens) - has_ended] if is_bare else whole
            rows.append(torch.tensor(row, dtype=torch.int64))
        return pad_sequence(rows, batch_first=True, padding_value=settings.pad or 0)

    def _with_defaults(self, given: dict[str, Any], in_config: dict[str, Any]) -> dict[str, Any]:
        """transformers' would cut an answer at 20 tokens, and ignore a temperature alone.

        `in_config` is what a `generation_config` in `given` sets, which also wins over these.
        """
        config = self.model.generation_config
        own = end if isinstance(end := config.eos_token_id, list) else [end]
        defaults: dict[str, Any] = {}
        if ends := sorted({*own, *self.encoder.end_tokens} - {None}):
            defaults["eos_token_id"] = ends
        if "max_length" not in in_config | given:
            defaults["max_new_tokens"] = config.max_new_tokens or DEFAULT_NEW_TOKENS
        if self._is_greedy:
            defaults |= {"do_sample": False, "num_beams": 1}
        defaults = {name: value for name, value in defaults.items() if name not in in_config}
        if any(name in given for name in _SAMPLING):
            defaults["do_sample"] = given.get("temperature") != 0
        return defaults | given

    def _check(self, example: Example, prompt: Input) -> None:
        if isinstance(prompt, list) and not 0 < len(prompt) <= self._most_tokens:
            raise example.refuse(
                f"the prompt has {len(prompt):,} tokens, but the model can answer one of 1 to "
                f"{self._most_tokens:,}."
            )
