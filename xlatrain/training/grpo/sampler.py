"""Sampling groups of completions on the cores, and having the caller's rewards score them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from xlatrain import pickling
from xlatrain.compiled.state import PackedState
from xlatrain.data.sources.text.prompt_sets import PromptExample
from xlatrain.data.sources.text.special_tokens import SpecialTokens
from xlatrain.data.splits import Splits
from xlatrain.errors import RunError
from xlatrain.generation.decoder import Answer
from xlatrain.training.evaluation.answering.generator import Generator, language_model_in
from xlatrain.training.evaluation.passes import from_all_replicas
from xlatrain.training.grpo.advantages import as_groups, reward_sums, weighted_sum
from xlatrain.training.objectives.metrics import HostSums
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.worker.events import Rewarded, Sampled
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job

_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}


class RewardFailed(RunError):
    """A reward function raised, or gave what is no reward. All cores raise it."""


@dataclass(frozen=True)
class Groups:
    """Some prompts' completions, group after group, and the weighted sums of their rewards."""

    examples: Sequence[PromptExample]
    answers: list[Answer]
    texts: list[str]
    rewards: Tensor
    # For the log.
    sums: HostSums


class Sampler:
    """Every core calls it with the same prompts, and gets all of their groups.

    One core samples a whole group, and so reads its prompt once. The cores together sample a
    global batch of completions at a time, always in the same shapes.
    """

    def __init__(
        self,
        worker: Worker,
        job: Job,
        data: Splits,
        forward: Forward,
        compiler: StepCompiler,
        group_size: int,
    ) -> None:
        section, completions = job.recipe.grpo, job.plain_recipe["global_batch_size"]
        assert section and data.prompt_format
        self._worker, self._section, self.group_size = worker, section, group_size
        self._tokenizer = copy.deepcopy(data.tokenizer)  # Cores on threads share that one.
        own = language_model_in(forward.model.cpu_model).generation_config.eos_token_id
        ends = SpecialTokens(self._tokenizer).end_tokens(of_turns=data.prompt_format.is_chat)
        settings = section.model_dump(include=_SAMPLING) | {
            "do_sample": True,
            "num_beams": 1,
            "num_return_sequences": group_size,
            "max_new_tokens": section.max_completion_length,
            "eos_token_id": sorted({*ends, *(own if isinstance(own, list) else [own])} - {None}),
        }
        self._generator = Generator(worker, forward, compiler, settings, batch_size=1)
        shards = forward.model.placement.batch_shards
        self._rows = -(-completions // (group_size * worker.replicas * shards)) * shards
        splits: list[Any] = [data.train, data.val or []]
        self.longest_prompt = max(
            len(split[i]["ids"]) for split in splits for i in range(len(split))
        )

    def __call__(
        self,
        model: PackedState,
        examples: Sequence[PromptExample],
        seeds: list[int],
        step: int,
    ) -> Groups:
        """A group depends on its prompt's seed alone. The rewards are told the `step`."""
        clock, size = self._worker.clock, self.group_size
        with clock.waiting_for("generating"):
            answers = self._sample(model, [example["ids"] for example in examples], seeds)
            texts = self._tokenizer.batch_decode(
                [answer.tokens for answer in answers], skip_special_tokens=True
            )
        with clock.waiting_for("scoring"):
            found = self._score(examples, answers, texts, step)
        each = {name: as_groups(values, size) for name, values in found.rewards.items()}
        total = weighted_sum(each, self._section.reward_weights)
        listed: dict[str, list[float]] = found.metrics | {
            "completion_length": [len(answer.tokens) for answer in answers],
            "cut_completions": [float(not answer.has_ended) for answer in answers],
        }
        sums = {name: [float(sum(values)), len(values)] for name, values in listed.items()}
        sums.pop("loss", None)  # A reward's own metric must not stand in for it.
        return Groups(examples, answers, texts, total, sums | reward_sums(total, each))

    def _sample(
        self, model: PackedState, prompts: list[list[int]], seeds: list[int]
    ) -> list[Answer]:
        worker, size = self._worker, self.group_size
        mine, shape = (
            slice(worker.replica, None, worker.replicas),
            (self._rows, self.longest_prompt),
        )
        shares = from_all_replicas(
            worker, lambda: self._generator(model, prompts[mine], seeds[mine], *shape)
        )
        places = (divmod(number, worker.replicas) for number in range(len(prompts)))
        return [answer for turn, core in places for answer in shares[core][turn * size :][:size]]

    def _score(
        self,
        examples: Sequence[PromptExample],
        answers: list[Answer],
        texts: list[str],
        step: int,
    ) -> Rewarded:
        worker, found = self._worker, None
        with worker.waiting_for_hosts():
            if worker.is_master:
                rows = [example for example in examples for _ in range(self.group_size)]
                columns = pickling.dumps(_columns(rows, answers, texts))
                found = worker.link.ask(Sampled(columns, self.group_size, step))
            rewarded: Any = worker.all_gather(found)[0]
        if rewarded.fault:
            raise RewardFailed(rewarded.fault)
        return rewarded


def _columns(rows: list[PromptExample], answers: list[Answer], texts: list[str]) -> dict[str, Any]:
    """A reward's keyword arguments. A list of messages is answered by a list of one."""
    prompts = [row["prompt"] for row in rows]
    return {name: [row["columns"][name] for row in rows] for name in rows[0]["columns"]} | {
        "prompts": prompts,
        "completions": [
            [{"role": "assistant", "content": text}] if isinstance(prompt, list) else text
            for prompt, text in zip(prompts, texts, strict=True)
        ],
        "completion_ids": [answer.tokens for answer in answers],
    }
