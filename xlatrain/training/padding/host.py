"""All that a batch gives in plain PyTorch on the host, for comparing it with its padded copy."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from xlatrain.recipe.schema import Recipe
from xlatrain.seeding import seeded
from xlatrain.training.build import Inputs
from xlatrain.training.objectives.metrics import Scores, weigh
from xlatrain.training.objectives.outputs import recording_outputs
from xlatrain.training.state import HALVES
from xlatrain.training.step.batches import Batch
from xlatrain.training.step.update import Update
from xlatrain.training.step.whole_batch.cores import is_draw
from xlatrain.training.step.whole_batch.host import host_model
from xlatrain.training.step.whole_batch.plain import PlainLoss, Result
from xlatrain.trees import Named, Tensors, Tree, map_tensors, tensors_in

# Runs the objective, and gives its scores and the output of each of its calls of the model.
Score = Callable[[], tuple[Scores, list[Tree]]]
# Gives what a pass takes back from the device for a batch, by the field of its `BatchResult`.
Keep = Callable[[nn.Module, Score, Batch], Tree]

# The gradient of a larger weight, such as a vocabulary's, shows nothing that the others' do not.
_MOST_DIFFERENTIATED = 2**24
# A weight that is all smaller than the first, as LayerScale starts, is drawn with the second.
_NEAR_ZERO, _SPREAD_OF_ZEROS = 1e-3, 0.02
_POOLS = (
    *("max_pool2d_with_indices", "max_pool3d_with_indices"),
    *("adaptive_max_pool2d", "adaptive_max_pool3d"),
)
_PREDICTIONS = ("argmax", "max", "topk")
_LARGEST = ("amax", *_PREDICTIONS, *_POOLS)
_SMALLEST = ("amin", "argmin", "min")
_COPIES = ("clone", "_to_copy")
# A value so far from being chosen counts as masked.
_MASKED = -99


class Choice(NamedTuple):
    """A call that picks some of its input's values, such as max pooling."""

    name: str
    result_shape: torch.Size
    # How many of the values are not masked. Padding that loses in a trial may win later.
    candidates: int


@dataclass
class Findings:
    """What one batch gave."""

    # The loss, the metrics and what they are means over, by how a message names them.
    numbers: Named = field(default_factory=dict)
    gradients: Tensors = field(default_factory=list)
    buffers: Named = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)
    kept: Tree = None


class HostRun(PlainLoss):
    """Gives a batch's `Findings`. Of each of `runs` of layers, only the first is computed."""

    def __init__(
        self,
        recipe: Recipe,
        inputs: Inputs,
        update: Update | None,
        runs: list[list[str]],
        keep: Keep | None,
    ) -> None:
        model = host_model(inputs.cpu_model, runs)
        _prepare_weights(model)
        super().__init__(recipe, inputs, update, model, _SameDraws())
        self._keep, self._found, self._with_gradients = keep, Findings(), True
        # A skipped layer's weights are views of one number.
        self.parameters = sum(w.numel() for w in model.parameters() if all(w.stride()))

    def findings(self, batch: Batch, with_gradients: bool = True) -> Findings:
        self._found = found = Findings()
        self._with_gradients = with_gradients

        @contextmanager
        def watching() -> Iterator[None]:
            choices = _NotingChoices(found.choices)
            with torch.set_grad_enabled(bool(self._step)), choices, _HalfRight():
                yield
            if self._is_training:
                found.buffers = {name: b.detach().clone() for name, b in self.model.named_buffers()}

        result = self(batch, watching())
        if scores := getattr(result, "scores", None):
            for name, (total, normalizer) in weigh(scores, result.rows)[1].items():
                if name != "tokens":  # It only gives the speed.
                    named = "the loss" if name == "loss" else f"the metric {name}"
                    found.numbers[named] = total / normalizer if normalizer else total
                    found.numbers[f"what {named} is a mean over"] = normalizer
        for number, denominators in enumerate(result.denominators):
            found.numbers[f"the count that divides loss {number + 1}"] = denominators.last.count
        found.gradients = result.gradients if with_gradients else []
        return found

    def _run_objective(self, result: Result, examples: Any, context: dict[str, Any]) -> None:
        def score() -> tuple[Scores, list[Tree]]:
            assert self._objective is not None
            recording: Any = recording_outputs(self.model) if self._keep else nullcontext([])
            # In validation too: they show what padding will change once the weights have moved.
            with torch.set_grad_enabled(self._with_gradients):
                with recording as outputs:
                    result.scores = scores = self._objective(self.model, examples, **context)
                if (loss := weigh(scores, result.rows)[0]).requires_grad:
                    loss.backward()
                    result.note_gradients(list(self.model.parameters()))
            result.denominators += [scores.denominators] if scores.denominators else []
            return scores, outputs

        if self._keep:
            kept = self._keep(
                self.model, score, Batch(indices=context["indices"], examples=examples)
            )
            self._found.kept = map_tensors(lambda tensor: tensor.detach().clone(), kept)
        else:
            score()


def _prepare_weights(model: nn.Module) -> None:
    """Moves weights off 0, where they would hide what padding does once training has moved them."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    smallest = min((weight.numel() for weight in trained), default=0)
    with seeded(0), torch.no_grad():
        for weight in trained:
            if weight.numel() > max(_MOST_DIFFERENTIATED, smallest):
                weight.requires_grad = False
            elif (weight.abs() < _NEAR_ZERO).all():
                weight.normal_(std=_SPREAD_OF_ZEROS)


class _NotingChoices(TorchDispatchMode):
    def __init__(self, choices: list[Choice]) -> None:
        super().__init__()
        self._choices = choices

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        if name in _LARGEST + _SMALLEST and args[0].is_floating_point():
            is_flipped = name in _SMALLEST or (name == "topk" and args[3:4] == (False,))
            values = -args[0] if is_flipped else args[0]
            # Among values that are never negative, as after a ReLU, 0 is a mask too.
            count = int((values > (0 if (values >= 0).all() else _MASKED)).sum())
            self._choices.append(Choice(name, tensors_in(result)[0].shape, count))
        return result


class _HalfRight(TorchDispatchMode):
    """Makes a predicted class right wherever its label is even, and not negative.

    An untrained model may get none right, and an accuracy of 0 hides what it is a mean over.
    """

    def __init__(self) -> None:
        super().__init__()
        self._predictions: set[torch.UntypedStorage] = set()

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        if name in _PREDICTIONS and args[0].is_floating_point():
            classes = (t for t in tensors_in(result) if t.dtype == torch.int64)
            self._predictions.update(t.untyped_storage() for t in classes)
        elif name in _COPIES and self._is_prediction(args[0]):
            self._predictions.add(result.untyped_storage())
        elif operation is torch.ops.aten.eq.Tensor and args[0].shape == args[1].shape:
            labels = [tensor for tensor in args if not self._is_prediction(tensor)]
            if len(labels) == 1:
                return (labels[0] >= 0) & (labels[0] % 2 == 0)
        return result

    def _is_prediction(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._predictions


class _SameDraws(TorchDispatchMode):
    """Gives the positions that two runs share the same random numbers, and keeps all in fp32.

    Each draw starts with the numbers of the same draw in the run before, as far as they go.
    """

    def __init__(self) -> None:
        super().__init__()
        self._earlier: dict[Hashable, Tensors] = {}
        self._drawn: dict[Hashable, Tensors] = defaultdict(list)

    def __enter__(self) -> Any:
        self._earlier, self._drawn = self._drawn, defaultdict(list)
        return super().__enter__()

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") in HALVES:  # Their rounding would hide a small change.
            kwargs = kwargs | {"dtype": torch.float32}
        result = operation(*args, **kwargs)
        if not (is_draw(operation) and isinstance(result, torch.Tensor)):
            return result
        if operation is torch.ops.aten.bernoulli_.float:  # Dropout's mask, which may be flattened.
            return result.fill_(1)
        # By its bounds too: a position that is drawn below the length may fall on padding.
        key = operation, result.ndim, *(a for a in args if isinstance(a, int | float))
        for earlier in self._earlier.get(key, [])[len(self._drawn[key]) :][:1]:
            shared = tuple(map(slice, map(min, earlier.shape, result.shape)))
            result[shared] = earlier[shared]
        self._drawn[key].append(result.clone())
        return result
