"""A recomputed module runs its Python twice, and still gets plain PyTorch's gradients."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from xlatrain.backends import load_backend
from xlatrain.compiled.context import step_context
from xlatrain.compiled.transforms.remat import recomputing

FACTORS = {
    "set by the caller": lambda block: block.factor,
    "its mode": lambda block: 2.0 if block.training else 1.0,
    "a counter": lambda block: vars(block).update(calls=block.calls + 1) or block.calls,
    "a list": lambda block: block.seen.append(None) or len(block.seen),
    "Python's generator": lambda _: random.random(),
    "NumPy's generator": lambda _: np.random.rand(),
}


class Block(nn.Linear):
    def __init__(self, name):
        super().__init__(3, 3)
        self.name, self.factor, self.calls, self.seen = name, 1.0, 0, []

    def forward(self, x):
        return (super().forward(x) * FACTORS[self.name](self)).tanh()


def outcome(name, is_recomputed):
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(0)
    block = Block(name)
    with step_context(load_backend("torch")), recomputing([block] * is_recomputed):
        hidden = block(torch.randn(4, 3))
        block.eval().factor = 0.5
        block(hidden).sum().backward()
    return block.weight.grad, block.calls, len(block.seen), random.random(), np.random.rand()


@pytest.mark.parametrize("name", FACTORS)
def test_the_second_run_starts_where_the_first_did_and_leaves_no_trace(name):
    torch.testing.assert_close(outcome(name, True), outcome(name, False))
