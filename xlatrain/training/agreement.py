"""Before each execution every core proposes what to do, and all follow one rule from that."""

from collections.abc import Hashable
from enum import Enum, auto
from typing import NamedTuple

from xlatrain.compiled.state import PackedState
from xlatrain.compiled.transforms.loops import LoopStyle
from xlatrain.data.loading.buckets import Lengths
from xlatrain.errors import InputError
from xlatrain.training.step.batches import DeviceChunk
from xlatrain.training.step.programs import CompiledStep, Fused


class Request(Enum):
    """What one core may ask of all, having seen something that the others have not."""

    # After a signal: save, and end as interrupted.
    STOP = auto()
    # After a callback's wish: end as if this were the last step.
    FINISH = auto()
    SAVE = auto()


class Proposal(NamedTuple):
    """What one core could run next."""

    # Those of its chunk.
    form: Hashable
    bucket: Lengths | None
    is_retraced: bool
    steps: int
    requests: set[Request]


def agree(
    proposals: list[Proposal], step: CompiledStep, state: PackedState, chunk: DeviceChunk
) -> tuple[int, Fused | None]:
    """How many steps all cores run next, and as which program. None is one host-driven step.

    Cores whose ragged batches are in different buckets all pad them to the longest.
    """
    steps = min(proposal.steps for proposal in proposals)
    same_shapes = all(proposal.form == chunk.form for proposal in proposals)
    if chunk.bucket:
        chunk.pad_for([proposal.bucket for proposal in proposals if proposal.bucket])
    if step.placement.mesh and not same_shapes:
        raise InputError(
            "The hosts' batches differ in shape, and under spmd and fsdp they make one batch. "
            "Pad them to a fixed length."
        )
    can_fuse = same_shapes and not any(proposal.is_retraced for proposal in proposals)
    fused = step.fused(state, chunk, steps) if can_fuse else None
    return 1 if fused is None or fused.style is LoopStyle.SINGLE else steps, fused
