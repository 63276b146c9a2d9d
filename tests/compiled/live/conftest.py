from functools import partial

import pytest
import torch
from devices import on_device
from torch.utils._pytree import tree_map_only

import xlatrain
from xlatrain.backends import load_backend


@pytest.fixture
def both_ways(backend):
    """Runs `scenario(device, wrap)` plainly and compiled. Requires one result, and gives it."""

    def compiled(scenario):
        wrap = partial(xlatrain.compile_step, backend=backend)
        found = scenario(load_backend(backend).device(), wrap)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), found)

    def compare(scenario, **tolerances):
        ours = on_device(compiled, scenario)
        plain = scenario(torch.device("cpu"), lambda step, **_: step)
        torch.testing.assert_close(ours, plain, **{"atol": 2e-5, "rtol": 1e-4} | tolerances)
        return ours

    return compare
