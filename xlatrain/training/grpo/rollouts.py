"""GRPO's training batches, each made from the weights of its own step."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from xlatrain.compiled.asserts import raise_if_failed
from xlatrain.compiled.state import NamedState, PackedState
from xlatrain.data.loading.base import LoadingOptions, Share
from xlatrain.data.loading.batch_sources import IndexedBatches
from xlatrain.data.loading.batches import Fetcher
from xlatrain.data.loading.buckets import row_width
from xlatrain.data.loading.chunks import Chunk
from xlatrain.errors import InputError
from xlatrain.generation.models import most_positions
from xlatrain.hf.policy import lay_out, likelihood, token_weights
from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import Purpose, derive
from xlatrain.sharding.deferred import bytes_of, loaded
from xlatrain.training.build import Inputs
from xlatrain.training.evaluation.answering.generator import language_model_in
from xlatrain.training.grpo.advantages import advantages_of
from xlatrain.training.grpo.sampler import Groups, Sampler
from xlatrain.training.objectives.metrics import HostSums
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.trees import Named, map_tensors, signature_of
from xlatrain.worker.identity import Worker

# (prompts, their seeds) -> their groups, and the model that sampled them.
Sample = Callable[[list[Any], list[int]], tuple[Groups, PackedState]]


@dataclass(frozen=True)
class Rollout:
    """The completions that all cores train on for `num_iterations` steps, on the host."""

    # Each completion's prompt, by its row in the data.
    indices: torch.Tensor
    # As `PolicyLoss` takes them.
    batch: Named
    sums: HostSums


class Rollouts(IndexedBatches):
    """Samples when the loop asks for a chunk, so it must not be read ahead.

    Every core holds the whole rollout and trains on its own rows, so a group may span cores.
    """

    # That of the latest chunk.
    current: Rollout

    def __init__(
        self,
        worker: Worker,
        recipe: Recipe,
        inputs: Inputs,
        forward: Forward,
        compiler: StepCompiler,
        share: Share,
        sampler: Sampler,
        sample: Sample,
    ) -> None:
        assert recipe.grpo
        fetcher, weights = Fetcher(inputs.data.train, None, recipe.seed), inputs.data.sample_weights
        super().__init__(fetcher, share, LoadingOptions(steps_per_execution=1), weights)
        self._worker, self._section, self._sample = worker, recipe.grpo, sample
        self._placement = compiler.packing.placement
        positions = most_positions(language_model_in(inputs.cpu_model))
        self.width = row_width(sampler.longest_prompt, recipe.grpo.max_completion_length, positions)
        self._function = compiler.function(
            "Computing log-probabilities", partial(_log_probs, forward, recipe.grpo.temperature)
        )
        self._reference = self._checksum = None
        if recipe.grpo.beta:  # The frozen weights are shared, so LoRA costs only a second adapter.
            first = inputs.initial_state().only("weights", "buffers")
            self._reference = compiler.packing.upload(first)
            self._checksum = worker.once(lambda: _checksum(first.weights))

    def epoch(self, epoch: int, skip: int, most: int | None) -> Iterator[Chunk]:
        share, section = self.share, self._section
        prompts = Share(0, 1, share.global_batch_size // section.num_generations)
        order = self._order(epoch, prompts).flatten(1)
        steps = len(order) * section.num_iterations
        for step in range(skip, steps):
            number, iteration = divmod(step, section.num_iterations)
            if iteration == 0:
                self.current = self._roll_out(order[number], (epoch, number))
            whole = {"indices": self.current.indices, "examples": self.current.batch}
            layout = share.cores, 1, share.accumulate, share.batch_size
            mine = map_tensors(lambda t, to=layout: t.unflatten(0, to)[share.ordinal], whole)  # type: ignore[misc]
            yield Chunk([mine], 1, share.batch_size, ends_epoch=step + 1 == steps)

    def state_dict(self, epoch: int, step_in_epoch: int) -> dict[str, Any]:
        """A rollout that has steps left is stored, as the weights that sampled it are gone."""
        state: dict[str, Any] = {"reference": self._checksum}
        if step_in_epoch % self._section.num_iterations:
            state["rollout"] = map_tensors(torch.Tensor.tolist, vars(self.current))
        return state

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        assert state is not None
        if state["reference"] != self._checksum:
            raise InputError(
                "output_dir holds a run that began with other weights, which are the reference of "
                "its KL term. Give it the same model and init_from, or choose another output_dir."
            )
        if stored := state.get("rollout"):
            batch = {name: torch.tensor(column) for name, column in stored["batch"].items()}
            self.current = Rollout(torch.tensor(stored["indices"]), batch, stored["sums"])

    def _roll_out(self, indices: torch.Tensor, place: tuple[int, int]) -> Rollout:
        section, seed = self._section, self._fetcher.seed
        examples = [self._dataset[index] for index in indices.tolist()]
        seeds = [derive(seed, Purpose.ROLLOUT, *place, row) for row in range(len(examples))]
        groups, model = self._sample(examples, seeds)
        prompts = [example["ids"] for example in examples for _ in range(section.num_generations)]
        completions = [
            tokens if has_ended or not section.mask_truncated_completions else []
            for tokens, has_ended in groups.answers
        ]
        text = lay_out(prompts, completions, self.width)
        batch = text | token_weights(
            text["labels"], section.loss_type, section.max_completion_length
        )
        batch["advantages"] = advantages_of(groups.rewards, section.scale_rewards).flatten()
        if section.num_iterations > 1:
            batch["old_log_probs"] = self._log_probs(model, text)
        if self._reference is not None:
            reference = self._reference._replace(frozen=model.frozen)
            batch["reference_log_probs"] = self._log_probs(reference, text)
        batch = dict(sorted(batch.items()))  # The same order after a checkpoint.
        return Rollout(indices.repeat_interleave(section.num_generations), batch, groups.sums)

    def _log_probs(self, model: PackedState, text: Named) -> torch.Tensor:
        """Of all rows. Each replica computes its own, in batches as large as training's."""
        worker, found = self._worker, []
        rows = torch.arange(len(text["labels"])).view(worker.replicas, self.share.accumulate, -1)
        with worker.clock.waiting_for("device"):
            for mine in rows[worker.replica]:
                batch = {name: column[mine] for name, column in text.items()}
                on_device = self._placement.upload_batches(batch, 0, len(mine), is_part=False)
                _, result = self._function(signature_of(batch), 0, model, on_device)
                asserts, log_probs = worker.backend.download(result)
                raise_if_failed(asserts)
                found.append(log_probs)
            with worker.waiting_for_hosts():
                return torch.cat(worker.from_replicas(torch.cat(found)))


def _log_probs(
    forward: Forward, temperature: float, state: NamedState, batch: Named
) -> tuple[NamedState, Any]:
    with forward.generating(state, len(batch["labels"])) as asserts:
        found = likelihood(language_model_in(forward.model.module), batch, temperature).log_probs
        return state.only(), forward.model.placement.pin_whole((dict(asserts), found))


def _checksum(weights: Named) -> int:
    return sum(zlib.crc32(bytes_of(loaded(weight).contiguous())) for weight in weights.values())
