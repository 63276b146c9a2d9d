"""Answers `eval.prompts` with the weights of an evaluation, on the master's CPU."""

from typing import Any

import psutil
import torch
from torch import nn

from xlatrain.compiled.state import PackedState, Packing
from xlatrain.data.sources.text.loading import encode_prompts
from xlatrain.errors import InputError
from xlatrain.hf.generation import generate
from xlatrain.hf.models import CAUSAL_LM, SEQ2SEQ, task_of
from xlatrain.hf.wrappers import hf_model_in, is_plain
from xlatrain.models.copying import copy_model
from xlatrain.recipe.schema import Recipe
from xlatrain.reporting.wording import describe_answers, describe_bytes
from xlatrain.sharding.deferred import loaded
from xlatrain.sharding.shards import Shards, join
from xlatrain.training.build import Inputs
from xlatrain.training.hooks.hook import Evaluation, Hook
from xlatrain.training.objectives.outputs import upcast
from xlatrain.trees import Named
from xlatrain.worker.events import Answered
from xlatrain.worker.identity import Worker

DEFAULT_NEW_TOKENS = 64
_LATEST_KEPT = 2
# A host that runs out of memory kills the run.
_HEADROOM = 1.5


class Answerer(Hook):
    """Shows the answers after each evaluation, and keeps the first round and the latest ones.

    It checks the prompts at once, so that a bad one costs no training. `rounds` are those that a
    resumed run has kept.
    """

    def __init__(
        self, worker: Worker, recipe: Recipe, inputs: Inputs, packing: Packing, rounds: list[Any]
    ) -> None:
        self._worker, self._inputs, self._packing, self._rounds = worker, inputs, packing, rounds
        data, self._prompts = inputs.data, recipe.eval.prompts
        self._most = recipe.eval.max_new_tokens or DEFAULT_NEW_TOKENS
        if (task := task_of(inputs.cpu_model)) not in (CAUSAL_LM, SEQ2SEQ):
            raise InputError("eval.prompts is for Hugging Face's causal and seq2seq models.")
        if data.tokenizer is None:
            raise InputError("eval.prompts needs the model's tokenizer. Set data.tokenizer.")
        self._ids: list[list[int]] = []
        if self._worker.is_master and data.encode_prompts:
            self._ids = data.encode_prompts(self._prompts)
        elif self._worker.is_master:
            self._ids = encode_prompts(data.tokenizer, task, self._prompts)

    def after_evaluation(self, evaluation: Evaluation) -> None:
        if not (answers := self._answer_on_master(evaluation.model)):
            return
        prompts = [each["prompt"] for each in answers]
        # A resumed run may have other prompts.
        earlier = [old for old in self._rounds if [a["prompt"] for a in old["answers"]] == prompts]
        first, *rest = [*earlier, {"step": evaluation.step, "answers": answers}]
        self._rounds = [first, *rest[-_LATEST_KEPT:]]
        self._worker.tell(Answered(self._rounds))
        self._worker.print(describe_answers(evaluation.step, answers))

    def details(self) -> dict[str, Any]:
        return {"answers": self._rounds} if self._rounds else {}

    def _answer_on_master(self, model: PackedState) -> list[dict[str, str]] | None:
        """Every core calls this. The master gets each prompt with its answer, unless it failed."""
        worker, answers = self._worker, None
        needed = 4 * sum(weight.numel() for weight in self._inputs.cpu_model.parameters())
        if not worker.all_gather(_HEADROOM * needed < psutil.virtual_memory().available)[0]:
            worker.notice(
                f"eval.prompts are not answered: the model takes {describe_bytes(needed)} in "
                "fp32, and the host has too little memory free."
            )
            return None
        with worker.long_phase("answering"):
            if (values := self._download(model)) is not None:
                try:
                    answers = self._answers(values)
                except Exception as error:  # The run is worth more than its samples.
                    worker.notice(f"eval.prompts could not be answered: {error}")
            worker.all_gather(None)
        return answers

    def _download(self, model: PackedState) -> Named | None:
        worker = self._worker
        if worker.replica != 0:
            return None
        # The host has an adapter's base already.
        named = self._packing.download(model.changing() if self._inputs.base else model)
        values = named.weights | named.frozen | named.buffers
        for name, value in values.items():
            if isinstance(value, Shards) and (shards := worker.all_gather.to_master(value)):
                values[name] = join(shards)
        return values if worker.is_master else None

    def _answers(self, values: Named) -> list[dict[str, str]] | None:
        original, answers = self._inputs.cpu_model, []
        tensors: dict[int, torch.Tensor] = {id(b): values[n] for n, b in original.named_buffers()}
        for name, weight in original.named_parameters():
            tensors[id(weight)] = nn.Parameter(
                upcast(loaded(values.get(name, weight.detach()))), False
            )
        model = copy_model(original, tensors).eval()
        model = model if is_plain(model) else hf_model_in(model)
        tokenizer, tick = self._inputs.data.tokenizer, self._worker.tick
        for prompt, ids in zip(self._prompts, self._ids, strict=True):
            answer = generate(model, tokenizer, ids, self._most, tick)
            if tick():  # The run is to stop, and should save at once.
                return None
            answers.append({"prompt": _last_text(prompt), "answer": answer})
        return answers


def _last_text(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1].get("content", prompt[-1]))
