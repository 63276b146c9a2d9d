"""Test-time augmentation: outputs for a randomly moved batch, as those of the batch itself."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from xlatrain.compiled.state import NamedState
from xlatrain.data.sources.vision.prepare import PrepareImages
from xlatrain.data.sources.vision.views import View, is_map
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Recipe
from xlatrain.training.step.forward import BatchResult, Forward
from xlatrain.trees import Tree, tensors_in


@dataclass
class _Pass:
    """One run of the model, with what it was shown of the images, if it was given any."""

    changes: NamedState
    result: BatchResult
    view: View | None
    # Of the images that the model got.
    size: tuple[int, int] | None


def augmented_outputs(
    forward: Forward, recipe: Recipe, arguments: int | None, is_moved_on_host: bool, *given: Any
) -> tuple[NamedState, BatchResult]:
    """As `Forward.outputs`, augmented. A map, such as a mask's scores, is moved back into place.

    Nothing tells how the user's own transforms move an image, so for maps a `device_transform`
    acts as in validation. The compiler drops any run of the model that is not used.
    """
    run = partial(_run, forward, arguments, given)
    first = run(moves=True, transforms=True)
    # A row is taken for scores, unless the loss says that it holds measurements.
    are_numbers = recipe.label_type() == "number"
    outputs = tensors_in(first.result.output)
    spatial = [o for o in outputs if o.ndim > 2 or (are_numbers and o.shape[1:].numel() > 1)]
    if first.size is None or not spatial:
        return first.changes, first.result
    others = [list(output.shape[1:]) for output in spatial if not is_map(output, first.size)]
    if others and not recipe.data.invariant:
        raise InputError(
            f"passes: an output of shape {others[0]} may hold boxes or key points, which cannot be "
            "moved back from an augmented image. Use one pass, or if the target holds however its "
            "image is moved, name it in data.invariant."
        )
    if len(others) == len(spatial):
        return first.changes, first.result
    if is_moved_on_host:
        raise InputError(
            "passes: the model gives an output for each pixel, which cannot be moved back from "
            "where data.transform has put it. Use one pass."
        )
    plain, moved = run(moves=False, transforms=False), run(moves=True, transforms=False)
    if moved.view is None:
        return plain.changes, plain.result
    if recipe.data.device_transform is not None and moved.size != moved.view.size:
        raise InputError(
            "passes: the model gives an output for each pixel, which cannot be moved back through "
            "a data.device_transform that resizes. Use one pass."
        )

    def moved_back(output: Tree, unmoved: Tree) -> Tree:
        assert moved.view and plain.view
        is_one = is_map(output, moved.view.size)
        return moved.view.moved_to(plain.view, output, unmoved) if is_one else output

    output = tree_map(moved_back, moved.result.output, plain.result.output)
    return moved.changes, forward.model.placement.pin_whole(moved.result._replace(output=output))


def _run(
    forward: Forward, arguments: int | None, given: tuple[Any, ...], moves: bool, transforms: bool
) -> _Pass:
    """`moves` turns on the recipe's flips and crops, and `transforms` the user's augmentation."""
    view, size = None, None

    def augment(examples: Any) -> Any:
        nonlocal view, size
        transform: Callable[[Any, bool], Any]
        for transform in forward.transforms:
            if isinstance(transform, PrepareImages):
                examples, view = transform.with_view(examples, moves, reflects=not transforms)
            else:
                examples = transform(examples, transforms)
        images = tree_leaves(examples)[0]
        if isinstance(images, torch.Tensor) and images.ndim == 4:
            size = images.shape[2], images.shape[3]
        return examples

    state, batch, table, step = given
    changes, result = forward.outputs(state, batch, table, step, arguments, augment)
    return _Pass(changes, result, view, size)
