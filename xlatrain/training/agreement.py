"""Before each execution every core proposes what to do, and all follow one rule from that."""

from collections.abc import Iterator
from typing import NamedTuple

from xlatrain.compiled.transforms.loops import LoopStyle
from xlatrain.errors import InputError
from xlatrain.training.hooks.hooks import Hooks, Request
from xlatrain.training.run import Run
from xlatrain.training.step.batches import DeviceChunk
from xlatrain.training.step.programs import Execution
from xlatrain.trees import Signature


class _Proposal(NamedTuple):
    signature: Signature
    is_retraced: bool
    steps: int
    requests: set[Request]


def agreed_executions(run: Run, chunks: Iterator[DeviceChunk], hooks: Hooks) -> Iterator[Execution]:
    """Cut `chunks` into executions, the same on every core, until they end or the run does."""
    for chunk in chunks:
        row = 0
        while row < chunk.steps:
            steps = int(min(chunk.steps - row, run.feed.capacity, hooks.most_steps()))
            mine = _Proposal(chunk.signature, run.step.is_retraced, steps, hooks.requests())
            proposals = run.worker.all_gather(mine)
            if requests := {request for proposal in proposals for request in proposal.requests}:
                hooks.grant(requests)
            else:
                execution = _decide(run, chunk, row, proposals)
                row = execution.rows.stop
                yield execution
            if run.is_finished:
                return


def _decide(run: Run, chunk: DeviceChunk, row: int, proposals: list[_Proposal]) -> Execution:
    steps = min(proposal.steps for proposal in proposals)
    same_shapes = all(proposal.signature == chunk.signature for proposal in proposals)
    if run.setup.placement.mesh and not same_shapes:
        raise InputError(
            "The hosts' batches differ in shape, and under spmd and fsdp they make one batch. "
            "Pad them to a fixed length."
        )
    can_fuse = same_shapes and not any(proposal.is_retraced for proposal in proposals)
    fused = run.step.fused(run.state, chunk, steps) if can_fuse else None
    if fused is None or fused.style is LoopStyle.SINGLE:
        steps = 1
    return Execution(chunk, range(row, row + steps), run.position.step, fused)
