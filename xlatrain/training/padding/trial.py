"""Showing by trial that more padding changes nothing, and how much of it the model can take.

A few short batches are run on the host as they are, and padded to twice their length. The loss, the
metrics, the gradients, the buffers and any outputs that are kept must come out the same.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

from xlatrain.data.loading.buckets import LANES, Lengths
from xlatrain.data.loading.padding import Padding, RaggedAxis
from xlatrain.data.loading.ragged import Sample
from xlatrain.training.padding.host import Findings, HostRun
from xlatrain.training.step.batches import Batch
from xlatrain.training.step.whole_batch.trial import describe
from xlatrain.trees import Named, Tensors, Tree, flatten

_BATCHES_TRIED = 2
# Work is counted as parameters times positions. A batch of more is first tried on a few positions.
_LITTLE_WORK, _MOST_WORK = 5e9, 1e11
_FEW_POSITIONS = 12
# Attention's memory grows with the square, so no longer length is tried than the data has, or this.
_LONGEST_TRIED = 2048
# Shares of a value that rounding may change.
_LOSS_GAP, _GAP = 3e-5, 1e-3
_LEAST_GAP = 1e-5


class Refused(Exception):
    """The padding is not shown to be harmless. The message says why."""


class Untried(Refused):
    """No batch could show anything, even without more padding."""


class Trial:
    """Tries ways to pad a sample's batches, all of which have the same ragged axes."""

    def __init__(self, run: HostRun, sample: Sample) -> None:
        self._run, self._sample = run, sample

    def prove(self, padding: Padding) -> Padding:
        """Gives `padding` with the outputs that it makes grow. Raises Refused."""
        shown, failure = 0, Untried("the sample has no batch that could show it")
        for batch in self._short_batches(padding):
            try:
                padding = self._prove_cheaply(padding, batch)
            except Untried as error:
                failure = error
                continue
            if (shown := shown + 1) == _BATCHES_TRIED:
                break
        if not shown:
            raise failure
        return padding

    def with_limits(self, padding: Padding, positions: float | None) -> Padding:
        """Gives each axis the highest limit that is safe. `positions` is what a config says.

        Raises Refused if a short batch changes when it is padded to the longest that was sampled.
        """
        batch = next(self._short_batches(padding))
        if positions is not None and self._work(padding, batch) > _LITTLE_WORK:
            axes = [replace(ragged, limit=max(positions, ragged.limit)) for ragged in padding.axes]
        else:
            axes = [self._limited(padding, batch, n, positions) for n in range(len(padding.axes))]
        return replace(padding, axes=tuple(axes))

    def _limited(
        self, padding: Padding, batch: Batch, number: int, positions: float | None
    ) -> RaggedAxis:
        ragged, own = padding.axes[number], _lengths(padding, batch)
        limit, most = int(ragged.limit), positions or math.inf

        def stretched(length: int) -> Lengths:
            return (*own[:number], length, *own[number + 1 :])

        def fails(length: int) -> bool:
            try:
                self._compare(padding, batch, stretched(length), with_gradients=False)
            except Refused:
                return True
            return False

        first = replace(ragged, limit=math.inf).rounded(limit, LANES)
        for length in sorted({int(max(min(first * n, most), limit)) for n in (1, 2, 4)}):
            work = self._work(padding, batch) * sum(stretched(length)) / sum(own)
            is_long = length > max(_LONGEST_TRIED, 2 * first)
            if is_long or work > (_MOST_WORK if positions is None else _LITTLE_WORK):
                break
            if fails(length):
                with suppress(Untried):  # Code that crops or branches may do so at a shorter one.
                    self._compare(padding, batch, stretched(limit), with_gradients=False)
                between = range(limit + ragged.unit, length, ragged.unit)
                limit += ragged.unit * bisect_left(between, True, key=fails)
                return replace(ragged, limit=limit, is_strict=True)
            limit = length
        return replace(ragged, limit=max(limit, positions or 0))

    def _short_batches(self, padding: Padding) -> Iterator[Batch]:
        """The shortest, where padding shows most, and a more usual one: pairs before the rest."""

        def fullness(batch: Batch) -> float:
            lengths = padding.lengths(batch) or [math.inf] * len(padding.axes)
            return max(n / ragged.limit for n, ragged in zip(lengths, padding.axes, strict=True))

        for batches in (self._sample.pairs, self._sample.batches):
            roomy = sorted((batch for batch in batches if fullness(batch) < 1), key=fullness)
            yield from roomy[:: len(roomy) // 3 + 1]

    def _work(self, padding: Padding, batch: Batch) -> int:
        return self._run.parameters * len(batch["indices"]) * sum(_lengths(padding, batch))

    def _prove_cheaply(self, padding: Padding, batch: Batch) -> Padding:
        if (work := self._work(padding, batch)) > _LITTLE_WORK:
            thinned = _thinned(padding, batch)
            try:
                return self._compare(padding, thinned, _longer(padding, thinned))
            except Refused as error:  # Thinning may have broken it, such as a tensor of lengths.
                if work > _MOST_WORK and not isinstance(error, Untried):
                    raise
        return self._compare(padding, batch, _longer(padding, batch))

    def _compare(
        self, padding: Padding, batch: Batch, lengths: Lengths, with_gradients: bool = True
    ) -> Padding:
        try:
            before = self._run.findings(batch, with_gradients)
        except Exception as error:  # If it is a fault of the user's, the run raises it again.
            raise Untried(f"a trial on the CPU failed with {describe(error)}") from None
        if not _can_tell(before):
            raise Untried("the loss was 0 or not finite in a trial")
        try:
            after = self._run.findings(padding.padded(batch, lengths), with_gradients)
        except Exception as error:
            raise Refused(f"more padding fails with {describe(error)}") from None
        added = padding.added(batch, lengths)
        padding = replace(padding, grown=_grown(before.kept, after.kept, added))
        after.kept = padding.unpadded(after.kept, added)
        if changed := next(_changes(before, after), None):
            raise Refused(f"more padding changes {changed}")
        return padding


def _lengths(padding: Padding, batch: Batch) -> Lengths:
    lengths = padding.lengths(batch)
    assert lengths is not None
    return lengths


def _longer(padding: Padding, batch: Batch) -> Lengths:
    """Lengths to try. Each axis gains another amount, which tells the outputs that follow it."""
    own, added = _lengths(padding, batch), list[int]()
    for ragged, length in zip(padding.axes, own, strict=True):
        count = ragged.rounded(min(2 * length + 1, int(ragged.limit))) - length
        while count in added:
            count += ragged.unit
        added.append(count)
    return tuple(map(sum, zip(own, added, strict=True)))


def _thinned(padding: Padding, batch: Batch) -> Batch:
    """A few evenly spaced positions of it, which keep some of its prompts, answers and padding."""
    skeleton, tensors = flatten(batch)
    for ragged, length in zip(padding.axes, _lengths(padding, batch), strict=True):
        few = min(length, math.ceil(_FEW_POSITIONS / ragged.unit) * ragged.unit)
        for place in ragged.places:
            kept = torch.linspace(0, length - place.offset - 1, max(few - place.offset, 0))
            tensors[place.tensor] = tensors[place.tensor].index_select(place.axis, kept.long())
    return skeleton.fill(tensors)


def _by_path(tree: Tree) -> Named:
    return {keystr(path): t for path, t in tree_leaves_with_path(tree) if torch.is_tensor(t)}


def _grown(before: Tree, after: Tree, added: Lengths) -> dict[str, dict[int, int]]:
    padded = _by_path(after)
    return {
        path: {
            axis: added.index(new - old)
            for axis, (old, new) in enumerate(zip(t.shape, padded.get(path, t).shape, strict=False))
            if new != old and new - old in added
        }
        for path, t in _by_path(before).items()
    }


def _can_tell(found: Findings) -> bool:
    """Whether it is finite and not all 0, so that comparing with it shows something."""
    if (loss := found.numbers.get("the loss")) is None:
        return True
    values = [loss, *found.gradients]
    return all(v.isfinite().all() for v in values) and any(v.any() for v in values)


def _changes(before: Findings, after: Findings) -> Iterator[str]:
    """Names what differs by more than rounding."""
    for name, old in before.numbers.items():
        new = after.numbers.get(name)
        if not _is_close(old, new, *((_LOSS_GAP,) if name == "the loss" else (_GAP, 1e-4))):
            yield name if new is None else f"{name} (from {float(old):.6g} to {float(new):.6g})"
    if not _are_close(before.gradients, after.gradients):
        yield "the gradients"
    for name, old in before.buffers.items():
        if not _is_close(old, after.buffers.get(name), _GAP):
            yield f"the buffer {name}"
    for one, other in zip(before.choices, after.choices, strict=False):
        # Rounding may move a few values across 0. Padding adds a good share more.
        if one[:2] == other[:2] and other.candidates > (1 + _GAP) * one.candidates:
            yield f"the values that {one.name} chooses among"
    outputs = _by_path(after.kept)
    if not all(_is_close(t, outputs.get(path), _GAP) for path, t in _by_path(before.kept).items()):
        yield "the model's outputs"


def _are_close(before: Tensors, after: Tensors) -> bool:
    """Each by its own size, as only a small one, such as a router's, may show the change."""
    least = _LEAST_GAP * math.hypot(*(float(gradient.norm()) for gradient in before))
    pairs = zip(before, after, strict=False)
    return len(before) == len(after) and all(_is_close(a, b, _GAP, least) for a, b in pairs)


def _is_close(old: torch.Tensor, new: Any, gap: float, least: float = _LEAST_GAP) -> bool:
    if new is None or new.shape != old.shape:
        return False
    if not (old.is_floating_point() or old.is_complex()):
        return old.equal(new)
    is_same = old.isclose(new, 0, 0, equal_nan=True)  # Masked scores may be infinite.
    moved, size = (old - new)[~is_same].norm(), old[old.abs() < 1e8].norm()
    return bool(moved <= gap * (size if old.ndim else old.abs()) + least)
