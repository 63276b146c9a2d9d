"""Gives a feed of ragged batches its padding, or tells the user why it keeps its shapes."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from xlatrain.data.loading.base import BatchSource
from xlatrain.data.loading.padding import Padding
from xlatrain.data.loading.ragged import Sample, paddings_of, with_buckets
from xlatrain.hf.wrappers import hf_models_in
from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import GENERATORS, keeping_generators
from xlatrain.training.build import Inputs
from xlatrain.training.padding.host import HostRun, Keep
from xlatrain.training.padding.trial import Refused, Trial, Untried
from xlatrain.training.step.update import Update
from xlatrain.training.step.whole_batch.host import like_layers
from xlatrain.training.step.whole_batch.trial import MANY_PARAMETERS, MOST_PARAMETERS_RUN, describe
from xlatrain.worker.identity import Worker

# What Hugging Face's configs call the count of positions.
_POSITIONS = (
    *("max_position_embeddings", "max_seq_len", "max_source_positions", "max_target_positions"),
    *("max_encoder_position_embeddings", "max_decoder_position_embeddings"),
)
_RATES_BY_LENGTH = {"dynamic", "longrope"}


def pad_if_ragged(
    worker: Worker,
    recipe: Recipe,
    inputs: Inputs,
    feed: BatchSource,
    update: Update | None = None,
    keep: Keep | None = None,
) -> None:
    """Set `feed.padding`. With `update` the feed is trained on. All cores call this together."""
    if not feed.may_be_ragged:
        return

    def sample() -> Sample:
        with suppress(Exception):  # Loading raises a fault of the data again, in its place.
            return feed.sample(training=update is not None)
        return Sample([], [])

    batches = feed.share.cores * feed.share.accumulate if update else 1
    feed.padding = padding_for(worker, recipe, inputs, update, sample, batches, keep)


def padding_for(
    worker: Worker,
    recipe: Recipe,
    inputs: Inputs,
    update: Update | None,
    sample: Callable[[], Sample],
    batches_in_step: int,
    keep: Keep | None = None,
) -> Padding | None:
    """The padding that the master proves for batches like its `sample`, on every core."""
    if not recipe.data.pad_to_buckets:
        return None
    with worker.long_phase("loading"):
        worker.all_gather(None)  # Cores on other threads now leave the user's globals alone.
        found, use = None, "Training" if update else "Evaluation"
        try:
            if worker.is_master:
                with GENERATORS, keeping_generators(), worker.backend.without_collectives():
                    found = find_padding(recipe, inputs, update, sample(), batches_in_step, keep)
        except Exception as error:  # The run itself can do without padding.
            why = error if isinstance(error, Refused) else f"a trial failed with {describe(error)}"
            worker.notice(
                f"{use} batches differ in shape, and each new shape is compiled. They are not "
                f"padded to a few lengths, since {why}\nMask the padding in the model, the loss "
                "and the metrics, or have the collate_fn pad to a fixed length."
            )
        if found and update:
            lengths = ", ".join(" and ".join(map(str, bucket)) for bucket in found.buckets)
            worker.notice(
                f"Batches are padded to a few lengths ({lengths}), which in a trial changed "
                "neither the loss nor its gradients."
            )
        return worker.all_gather(found)[0]


def find_padding(
    recipe: Recipe,
    inputs: Inputs,
    update: Update | None,
    sample: Sample,
    batches_in_step: int,
    keep: Keep | None = None,
) -> Padding | None:
    """The first way to pad that passes the trial, or None if none is needed. Raises Refused."""
    if not (paddings := paddings_of(sample)):
        return None
    if update and recipe.data.cutmix:
        raise Refused("data.cutmix would place its boxes on the padding.")
    positions = _positions(inputs.cpu_model)
    longest = max(ragged.limit for ragged in paddings[0].axes)
    kinds = {rope.get("rope_type") for m in hf_models_in(inputs.cpu_model) for rope in _ropes(m)}
    # The longest input that has the first rates. A dynamic embedding returns to them only below it.
    steady = positions - ("dynamic" in kinds) if positions and kinds & _RATES_BY_LENGTH else None
    if positions and steady and longest > positions:
        raise Refused(f"the model's rotary embedding changes its rates past {positions} positions.")

    def proved(runs: list[list[str]]) -> Padding:
        trial, refusals = Trial(HostRun(recipe, inputs, update, runs, keep), sample), []
        for padding in paddings:
            try:
                padding = trial.with_limits(trial.prove(padding), positions)
            except Untried:
                raise
            except Refused as refusal:
                refusals.append(refusal)
            else:
                padding = _stopping_at(padding, steady) if steady else padding
                return with_buckets(padding, sample.batches, batches_in_step)
        raise refusals[0]

    parameters = sum(weight.numel() for weight in inputs.cpu_model.parameters())
    # Two layers of each run are computed: the second sees what the first has made of the padding.
    runs = [run[1:] for run in like_layers(inputs.cpu_model) if parameters > MANY_PARAMETERS]
    if runs and parameters <= MOST_PARAMETERS_RUN:
        with suppress(Untried):  # Like layers may each halve their input.
            return proved(runs)
        runs = []
    return proved(runs)


def _stopping_at(padding: Padding, length: float) -> Padding:
    axes = (replace(a, limit=min(a.limit, length), is_strict=True) for a in padding.axes)
    return replace(padding, axes=tuple(axes))


def _ropes(hf_model: Any) -> list[dict[str, Any]]:
    """The settings of its rotary embeddings: one, or one for each type of layer."""
    rope = getattr(hf_model.config.get_text_config(), "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def _positions(model: nn.Module) -> float | None:
    """The longest input that the Hugging Face models in `model` take alike; None without any."""
    limits: list[float] = []
    for inner in hf_models_in(model):
        config = inner.config.get_text_config()
        named: list[Any] = [getattr(c, n, None) for c in (config, inner.config) for n in _POSITIONS]
        for rope in _ropes(inner):
            if rope.get("rope_type") == "longrope":  # Past this, all positions turn at other rates.
                named.append(rope.get("original_max_position_embeddings"))
        limits.append(min((n for n in named if isinstance(n, int) and n > 0), default=math.inf))
    # Prompt tuning's tokens take positions too.
    configs = (c for m in model.modules() for c in getattr(m, "peft_config", {}).values())
    virtual = max((getattr(config, "num_virtual_tokens", 0) or 0 for config in configs), default=0)
    return min(limits) - virtual if limits else None
