"""Generating inside a worker, with the weights that are on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from xlatrain.compiled.state import PackedState
from xlatrain.data.loading.batches import groups
from xlatrain.generation.decoder import Answer, Decoder, TracedModel
from xlatrain.generation.models import check_model
from xlatrain.generation.settings import read_settings
from xlatrain.hf.wrappers import adapters_in, hf_model_in, is_plain
from xlatrain.seeding import Purpose, derive
from xlatrain.training.evaluation.passes import Stopped
from xlatrain.training.lockstep import take_turns
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.worker.events import Generated
from xlatrain.worker.identity import Worker

# A prompt's token ids, or a recording's features.
Input = list[int] | torch.Tensor


class Generator:
    """Answers prompts on this replica, `batch_size` to a core at a time.

    The weights are an input of its programs, so it compiles nothing when they change. Replicas call
    it together, and may have different prompts or none. `settings` are `xlatrain.generate`'s.
    """

    def __init__(
        self,
        worker: Worker,
        forward: Forward,
        compiler: StepCompiler,
        settings: Mapping[str, Any],
        batch_size: int,
    ) -> None:
        check_model(cpu_model := language_model_in(forward.model.cpu_model))
        self.settings = read_settings(cpu_model, settings)
        self.rows = batch_size * worker.hardware.cores // worker.replicas
        self._worker, self._shards = worker, forward.model.placement.batch_shards
        self._decoder = decoder_for(worker, forward, compiler)

    def __call__(
        self,
        model: PackedState,
        prompts: Sequence[Input],
        seeds: list[int],
        rows: int = 0,
        width: int = 0,
    ) -> list[Answer]:
        """Each prompt's answers, in order.

        Every batch is padded to `rows`, or to its full size, and to at least `width` tokens.
        """
        worker, rows, each = self._worker, rows or self.rows, self.settings.num_return_sequences
        order, answers = _longest_first(prompts), dict[int, list[Answer]]()
        batches = ({i: (prompts[i], seeds[i]) for i in batch} for batch in groups(order, rows))
        for batch, is_mine in take_turns(worker, batches, lambda _: rows):
            if any(worker.in_lockstep(worker.tick())):
                raise Stopped
            inputs, draws = zip(*batch.values(), strict=True)
            widest = max(worker.in_lockstep(max(width, *map(len, inputs))))
            with worker.patiently("generating"):
                found = self._decoder(model.of_model(), inputs, self.settings, draws, rows, widest)
            if is_mine:
                answers |= {i: found[row * each : (row + 1) * each] for row, i in enumerate(batch)}
                worker.link.send(Generated(len(batch)))
        return [answer for i in range(len(prompts)) for answer in answers[i]]

    def share(self, model: PackedState, prompts: Sequence[Input], seed: int) -> dict[int, Answer]:
        """Answer this replica's share of all `prompts` once each, keyed by their number."""
        replica, replicas, shards = self._worker.replica, self._worker.replicas, self._shards
        mine = _longest_first(prompts)[replica::replicas]
        rows = min(self.rows, -(-len(prompts) // (replicas * shards)) * shards)
        seeds = [derive(seed, Purpose.EVALUATION, number) for number in mine]
        return dict(zip(mine, self(model, [prompts[i] for i in mine], seeds, rows), strict=True))


def decoder_for(worker: Worker, forward: Forward, compiler: StepCompiler) -> Decoder:
    """Decodes with the worker's own meta model, from its packed state."""
    model = TracedModel(
        module=language_model_in(forward.model.module),
        backend=worker.backend,
        holding=forward.generating,
        python_state=forward.python_state,
        attention=forward.attention,
        packing=compiler.packing,
        compiling=lambda: worker.long_phase("compiling"),
        in_lockstep=worker.in_lockstep,
    )
    return Decoder(model)


def language_model_in(model: Any) -> Any:
    """The Hugging Face model that `model` is or holds, with any adapter. None if there is none."""
    return model if is_plain(model) else next(iter(adapters_in(model).values()), hf_model_in(model))


def _longest_first(prompts: Sequence[Input]) -> list[int]:
    """So that batches have little padding, and one that is too large for the device fails early."""
    return sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
