"""A linear head and its cross entropy as one operation, over a chunk of the tokens at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from xlatrain.backends.fixes.reductions import finite_amax
from xlatrain.trees import Named, Tensors, flatten

# Of one chunk's logits on one core. Each further chunk costs a pass over the head's gradient.
_MOST_CHUNK_BYTES = 2**30
_FEWEST_FP32_CHUNKS = 4

# What the model does to its logits, one by one: a cast, a scale, a cap.
Elementwise = Callable[[torch.Tensor], torch.Tensor]


class HeadInputs(NamedTuple):
    """The arguments of `F.linear`; or for each, its gradient or whether that is wanted."""

    hidden: Any
    weight: Any
    bias: Any


@dataclass(frozen=True)
class ChunkedCrossEntropy:
    """`F.cross_entropy` of `after(F.linear(hidden, weight, bias))`, with the product in `dtype`.

    Under SPMD, `shards` cores each hold an equal run of the tokens, and every chunk takes some
    from each.
    """

    dtype: torch.dtype
    after: tuple[Elementwise, ...]
    ignore_index: int
    label_smoothing: float
    reduction: str
    shards: int
    barrier: Callable[[Tensors], Tensors]
    # Asked in the backward pass, as a hook may be put on the logits after the loss is computed.
    needs_gradient_of_logits: Callable[[], bool]

    def __call__(
        self, scores: torch.Tensor, labels: torch.Tensor, head: HeadInputs
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Give the loss in fp32, and each token's most likely class.

        `scores` are what the model has made of `head`. Only a fallback reads them.
        """
        rows = math.gcd(labels.numel(), self.shards), -1
        head = head._replace(hidden=head.hidden.reshape(*rows, head.weight.shape[1]))
        scores = scores.movedim(1, -1).clone()  # The model may yet change its own in place.
        # The forward pass differentiates each chunk, which must not set off `remat`'s second run.
        unhooked = torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)
        with torch.autocast(labels.device.type, enabled=False), unhooked:
            is_trained = torch.is_grad_enabled()
            loss, predicted = _Fused.apply(self, labels.reshape(rows), is_trained, scores, *head)
        if self.reduction == "none":
            loss = loss.view(labels.shape)
        elif self.reduction == "mean":
            # With no label, PyTorch's mean is NaN and its gradient zero.
            count = (labels != self.ignore_index).sum()
            loss = loss / count.clamp(min=1) + torch.where(count > 0, 0, math.nan)
        return loss, predicted.view(labels.shape)

    def unfused(self, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(
            scores.flatten(0, -2).float(),
            labels.flatten(),
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction="none",
        ).view(labels.shape)

    def in_chunks(
        self, head: HeadInputs, labels: torch.Tensor, scales: torch.Tensor, wanted: HeadInputs
    ) -> tuple[torch.Tensor, torch.Tensor, HeadInputs]:
        """Each token's loss and prediction, and the `wanted` gradients of `losses * scales`."""
        hidden, weight = head.hidden.to(self.dtype), head.weight.to(self.dtype)
        if wanted.hidden and not wanted.weight:
            # Or XLA would make its copies of a frozen head ahead of the steps' loop, and keep them.
            hidden, weight = self.barrier([hidden, weight])
        bias = None if head.bias is None else head.bias.to(self.dtype)
        scales = scales * (labels != self.ignore_index)
        chunks: list[Named] = []
        sums: Named = {}
        for tokens in self._chunks(labels.shape[1], *weight.shape):
            # Or the compiler would be free to hold all chunks' logits at once.
            skeleton, tensors = flatten((hidden[:, tokens], chunks[-1:], sums))
            inputs, chunks[-1:], sums = skeleton.fill(self.barrier(tensors))
            if chunks:  # XLA:CPU drops barriers. It cannot know that this changes nothing.
                inputs = torch.where(chunks[-1]["predicted"].amin(1)[:, None, None] >= 0, inputs, 0)
            (logits,) = self.barrier([F.linear(inputs, weight, bias)])
            losses, predicted, log_sum = self._losses(self._scores(logits), labels[:, tokens])
            chunks.append({"losses": losses, "predicted": predicted})
            if not any(wanted):
                continue
            gradient = self._gradient(logits, log_sum, labels[:, tokens], scales[:, tokens])
            flat = gradient.flatten(0, 1)
            if wanted.hidden:
                chunks[-1]["hidden"] = gradient @ weight
            if wanted.weight:
                sums["weight"] = sums.get("weight", 0) + (flat.T @ inputs.flatten(0, 1)).float()
            if wanted.bias:
                sums["bias"] = sums.get("bias", 0) + flat.float().sum(0)
        found = sums | {name: torch.cat([c[name] for c in chunks], 1) for name in chunks[0]}
        gradients = HeadInputs(*map(found.get, HeadInputs._fields))
        return found["losses"], found["predicted"].long(), gradients

    def _chunks(self, tokens: int, classes: int, width: int) -> list[slice]:
        count = math.ceil(tokens * classes * self.dtype.itemsize / _MOST_CHUNK_BYTES)
        if self.dtype == torch.float32:
            # Each chunk reads the whole head, which does not pay for logits smaller than that.
            count = max(count, min(_FEWEST_FP32_CHUNKS, tokens // width))
        size = math.ceil(tokens / count)
        if size > 128:  # A TPU's tiles are so wide.
            size = math.ceil(size / 128) * 128
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        for function in self.after:
            logits = function(logits)
        return logits.float()

    def _losses(self, scores: torch.Tensor, labels: torch.Tensor) -> Tensors:
        """Each token's loss, most likely class and logsumexp: reductions that fuse into two."""
        classes, top = _classes(scores), finite_amax(scores)
        shifted = scores - top
        log_sum = shifted.exp().sum(-1).log()
        picked = torch.where(classes == labels.int()[..., None], shifted, 0).sum(-1)
        if self.label_smoothing:
            picked = picked + self.label_smoothing * (shifted.mean(-1) - picked)
        best = torch.where((scores == top) | scores.isnan(), classes, len(classes)).amin(-1)
        best = torch.where(best < len(classes), best, 0)  # If all are -inf.
        losses = torch.where(labels != self.ignore_index, log_sum - picked, 0)
        return [losses, best, log_sum[..., None] + top]

    def _gradient(
        self, logits: torch.Tensor, log_sum: torch.Tensor, labels: torch.Tensor, scales: Any
    ) -> torch.Tensor:
        """Of the logits. The barriers keep the fp32 values between them from being written."""
        logits, log_sum = self.barrier([logits, log_sum])
        with torch.enable_grad():
            scores = self._scores(logits.requires_grad_())
        classes, smoothing = _classes(scores), self.label_smoothing
        is_label = classes == labels.int()[..., None]
        errors = (scores.detach() - log_sum).exp() - is_label * (1.0 - smoothing)
        if smoothing:
            errors = errors - smoothing / len(classes)
        return self.barrier([*torch.autograd.grad(scores, logits, errors * scales[..., None])])[0]


class _Fused(torch.autograd.Function):
    """Finds the gradients while the logits are at hand, if the backward pass need only scale them.

    A trained head under a loss for each token is the exception: its logits are computed again.
    """

    @staticmethod
    def forward(
        context: Any,
        loss: ChunkedCrossEntropy,
        labels: torch.Tensor,
        is_trained: bool,
        scores: torch.Tensor,
        *given: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        head = HeadInputs(*(t if t is None else t.detach().clone() for t in given))
        wanted = HeadInputs(*(is_trained and needs for needs in context.needs_input_grad[4:]))
        is_summed = loss.reduction != "none"
        context.is_early = is_summed or not (wanted.weight or wanted.bias)
        now = wanted if context.is_early else HeadInputs(False, False, False)
        ones = torch.ones_like(labels, dtype=torch.float32)
        losses, predicted, context.gradients = loss.in_chunks(head, labels, ones, now)
        context.kept = loss, labels.clone(), scores, head, wanted
        context.mark_non_differentiable(predicted)
        return losses.sum() if is_summed else losses, predicted

    @staticmethod
    def backward(context: Any, *upstream: torch.Tensor) -> tuple[Any, ...]:
        (loss, labels, scores, head, wanted), scales = context.kept, upstream[0]
        with torch.autocast(labels.device.type, enabled=False):
            if (is_differentiated := torch.is_grad_enabled()) or loss.needs_gradient_of_logits():
                with torch.enable_grad():
                    scores = scores.clone()  # Its own, which no hook sees.
                    losses = loss.unfused(scores, labels)
                (gradient,) = torch.autograd.grad(
                    losses, scores, scales.expand_as(losses), create_graph=is_differentiated
                )
                return None, None, None, gradient, None, None, None
            if not context.is_early:
                return None, None, None, None, *loss.in_chunks(head, labels, scales, wanted)[2]
            factor = scales[..., None] if scales.ndim else scales
            scaled = (g if g is None else g.float() * factor for g in context.gradients)
            return None, None, None, None, *scaled


def _classes(scores: torch.Tensor) -> torch.Tensor:
    return torch.arange(scores.shape[-1], dtype=torch.int32, device=scores.device)
