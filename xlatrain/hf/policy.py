"""GRPO's batches and loss, as TRL defines them.

A row is a prompt and then its completion, padded on the right. `labels` has, at each position, the
completion's token that follows it:

    input_ids   p  p  p  c  c  .  .
    labels      -  -  c  c  c  -  -
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xlatrain.hf.wrappers import call_with, hf_model_in
from xlatrain.trees import Named

LOSS_TYPES = ("dapo", "grpo", "dr_grpo")
_IGNORED = -100


def lay_out(prompts: Sequence[list[int]], completions: Sequence[list[int]], width: int) -> Named:
    """The model's inputs and the labels. An empty completion is not learned from."""
    ids, mask = torch.zeros(2, len(prompts), width, dtype=torch.int64)
    labels = torch.full_like(ids, _IGNORED)
    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        read = prompt + completion[:-1]
        ids[row, : len(read)], mask[row, : len(read)] = torch.tensor(read), 1
        if completion:
            labels[row, len(prompt) - 1 : len(read)] = torch.tensor(completion)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def token_weights(labels: Tensor, loss_type: str, max_completion_length: int) -> Named:
    """For a whole step's rows: the factors by which a mean over rows weighs each row's tokens.

    `token_weight` gives the mean over the step's tokens, and `loss_weight` the loss. So the loss
    is a plain mean over rows, and adds up over cores and rounds of accumulation.
    """
    lengths = (labels != _IGNORED).sum(1).float()
    evenly = torch.ones_like(lengths) * len(lengths) / lengths.sum().clamp(min=1)
    by_loss = {
        "grpo": 1 / lengths.clamp(min=1),
        "dr_grpo": torch.ones_like(lengths) / max_completion_length,
        "dapo": evenly,
    }
    return {"loss_weight": by_loss[loss_type], "token_weight": evenly}


class Likelihood(NamedTuple):
    """Each label's log-probability, or 0 where there is none, and the model's whole output."""

    log_probs: Tensor
    output: Any


def likelihood(model: Any, batch: Named, temperature: float, **options: Any) -> Likelihood:
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    output, labels = call_with(model, inputs | options), batch["labels"]
    # Written so that a large vocabulary's logits are computed in chunks.
    logits = output.logits.flatten(0, 1).float() / temperature
    losses = F.cross_entropy(logits, labels.flatten(), reduction="none")
    return Likelihood(-losses.view(labels.shape), output)


@dataclass(frozen=True)
class PolicyLoss:
    """The clipped objective, with a penalty of `beta` times the KL divergence from the reference.

    Beside what `lay_out` and `token_weights` give, a batch has each row's `advantages`. It has
    `old_log_probs` if other weights sampled it, and `reference_log_probs` if `beta` is set.
    """

    temperature: float
    beta: float
    epsilon_low: float
    epsilon_high: float

    def __call__(self, model: Any, batch: Named) -> dict[str, Any]:
        config = hf_model_in(model).config.get_text_config()
        is_routed = hasattr(config, "output_router_logits")
        balancing = getattr(config, "router_aux_loss_coef", 0.0) if is_routed else 0.0
        options = {"output_router_logits": True} if balancing else {}
        log_probs, output = likelihood(model, batch, self.temperature, **options)
        found = self.of(log_probs, batch)
        if balancing:
            found["loss"] = found["loss"] + balancing * output.aux_loss
        return found | {"weight": len(log_probs), "tokens": batch["attention_mask"].sum()}

    def of(self, log_probs: Tensor, batch: Named) -> Named:
        """The loss and its metrics, from the labels' log-probabilities."""
        is_counted, advantages = batch["labels"] != _IGNORED, batch["advantages"][:, None]

        def mean(values: Tensor, weight: str = "token_weight") -> Tensor:
            return ((values * is_counted).sum(1) * batch[weight]).mean()

        ratio = (log_probs - batch.get("old_log_probs", log_probs.detach())).exp()
        clipped = ratio.clamp(1 - self.epsilon_low, 1 + self.epsilon_high)
        losses, found = -torch.minimum(ratio * advantages, clipped * advantages), {}
        if "old_log_probs" in batch:
            found["clip_ratio"] = mean((clipped * advantages < ratio * advantages).float())
        if self.beta:
            gap = batch["reference_log_probs"] - log_probs
            divergence = (gap.exp() - gap - 1) * ratio  # The ratio makes its gradient unbiased.
            losses, found["kl"] = losses + self.beta * divergence, mean(divergence)
        return {"loss": mean(losses, "loss_weight"), **found}
