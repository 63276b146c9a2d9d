"""The training loop under GRPO: the same loop, with other batches and another validation."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from xlatrain.compiled.state import PackedState
from xlatrain.data.loading.base import BatchSource
from xlatrain.data.loading.chunks import Chunk
from xlatrain.hf.policy import PolicyLoss
from xlatrain.recipe.schema import Named
from xlatrain.runs.checkpoints import Checkpoint
from xlatrain.training.build import Inputs
from xlatrain.training.evaluation.evaluator import Validator
from xlatrain.training.feeds import Feeds
from xlatrain.training.grpo.completions import Completions
from xlatrain.training.grpo.evaluation import RewardEvaluator
from xlatrain.training.grpo.rollouts import Rollouts
from xlatrain.training.grpo.sampler import Groups, RewardFailed, Sampler
from xlatrain.training.hooks.hook import Evaluation
from xlatrain.training.loop import Loop
from xlatrain.training.step.batches import DeviceChunk
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.training.step.programs import Execution
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job


class GrpoLoop(Loop):
    """Runs one step in each execution, since the next step's batch needs its weights."""

    def __init__(self, worker: Worker, job: Job) -> None:
        recipe, section = job.recipe, job.recipe.grpo
        assert section
        self._section, self._completions = section, Completions(worker, recipe)
        epsilons = section.epsilon, section.epsilon_high or section.epsilon
        keys = {
            "objective": Named(name=PolicyLoss(section.temperature, section.beta, *epsilons)),
            "steps_per_execution": 1,
            # The loss adds up and its batches have one shape, so neither needs a trial.
            "whole_batch_loss": False,
            "data": recipe.data.model_copy(update={"pad_to_buckets": False}),
        }
        super().__init__(worker, replace(job, recipe=recipe.model_copy(update=keys)))
        self._hooks.append(self._completions)
        worker.print(
            f"Each prompt gets {section.num_generations} completions. With the longest prompt's "
            f"{self._sampler.longest_prompt:,} tokens, a row has {self._rollouts.width:,}."
        )

    @contextmanager
    def saving_at_the_end(self) -> Iterator[None]:
        """Also save the steps so far when a reward fails."""
        try:
            with super().saving_at_the_end():
                yield
        except RewardFailed as error:
            if self._at.step:
                self._save()
                self._checkpoints.wait()
            self._worker.all_gather(None)
            if not self._worker.leads_host:
                threading.Event().wait()
            saved = f"\nStep {self._at.step} is saved." * bool(self._at.step)
            raise RewardFailed(f"{error}{saved}") from None

    def resume(self) -> None:
        """A new run logs the rewards that it starts from, as step 0. They steer nothing."""
        if self._at.step:
            super().resume()
        elif self._evaluator.has_data:
            model = self._state.of_model()
            with self._worker.clock.during("evaluating"):
                found = self._evaluator.validate(model, 0)
            record = MappingProxyType({**self._history.close_record(0), **found.metrics})
            self._log.after_evaluation(Evaluation(0, model, record, {}, None, None))

    def train(self, execution: Execution) -> None:
        super().train(execution)
        self._history.add_from_host(self._rollouts.current.sums)

    def _weights_from(self, job: Job, checkpoint: Checkpoint | None) -> str | None:
        """The first weights are the KL term's reference, so a resumed run needs them too."""
        return super()._weights_from(job, None if self._section.beta else checkpoint)

    def _read_data(
        self, inputs: Inputs, forward: Forward, compiler: StepCompiler, feeds: Feeds
    ) -> tuple[BatchSource, Validator]:
        worker, job, size = self._worker, self._job, self._section.num_generations
        self._sampler = sampler = Sampler(worker, job, inputs.data, forward, compiler, size)
        share = feeds.share(for_training=True)
        self._rollouts = Rollouts(
            worker, job.recipe, inputs, forward, compiler, share, sampler, self._sample
        )
        return self._rollouts, RewardEvaluator(worker, job, inputs, forward, compiler, sampler)

    def _to_device(self, chunks: Iterator[Chunk]) -> Iterator[DeviceChunk]:
        """Never ahead of the step."""
        while True:
            self._log.flush()  # The last step's time is then its own, and its loss is checked.
            with self._gauges.outside_the_step():
                chunk = next(chunks, None)
            if chunk is None:
                return
            on_device = DeviceChunk(chunk, self._feed, self._placement)
            on_device.parts = on_device.upload_parts()
            on_device.scalars = self._worker.backend.upload(chunk.extras)
            yield on_device

    def _sample(self, examples: list[Any], seeds: list[int]) -> tuple[Groups, PackedState]:
        model, step = self._state.of_model(), self._at.step
        groups = self._sampler(model, examples, seeds, step)
        self._completions.add(step + 1, groups)
        return groups, model
