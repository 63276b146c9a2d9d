"""XLA:CPU's counts of an exported step are those of a closed form."""

import pytest
import torch
from devices import on_device

ROWS, WIDTH = 64, 256
MATRIX = 4 * WIDTH * WIDTH


def exported():
    from xlatrain.backends.xla.export import export

    def step(weight, x):
        return weight - x.T @ (x @ weight)

    return export(step, torch.ones(WIDTH, WIDTH), torch.ones(ROWS, WIDTH), donate=True)


def counted(source):
    from xlatrain.planning.cpu_counts import count_on_cpu

    return count_on_cpu(source)


def test_a_step_of_least_squares_has_two_products_and_holds_their_results():
    pytest.importorskip("torch_xla")
    counts = on_device(counted, on_device(exported), environment={"JAX_PLATFORMS": "cpu"})
    batch = 4 * ROWS * WIDTH
    assert counts.flops == pytest.approx(2 * 2 * ROWS * WIDTH**2, rel=0.01)
    assert counts.argument_bytes == pytest.approx(MATRIX + batch, abs=64)
    assert counts.temporary_bytes == pytest.approx(MATRIX + batch, abs=256)
    # Each product has two batches and a matrix, and the difference has three matrices.
    assert counts.bytes_accessed == pytest.approx(4 * batch + 5 * MATRIX, rel=0.01)
