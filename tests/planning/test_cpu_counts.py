"""XLA:CPU's counts of an exported step are those of a closed form."""

import pytest
import torch
from devices import on_device

from xlatrain.planning.planner import trace
from xlatrain.recipe.loading import make_recipe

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


@pytest.mark.slow
def test_copies_of_a_frozen_head_are_not_kept_through_the_loop_of_steps():
    """XLA:CPU needs the embeddings and the head in fp32. It would also keep the head transposed."""
    pytest.importorskip("torch_xla")
    sizes = {"vocab_size": 2**16, "hidden_size": 1024, "intermediate_size": 8}
    sizes |= {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2}
    rows = torch.zeros(4, 66, dtype=torch.int64)
    recipe = make_recipe(
        model={"name": "hf_causal_lm", "args": sizes, "lora": {"targets": ["v_proj"]}},
        data={"name": {"input_ids": rows, "labels": rows}},
        **{"precision": "bf16", "batch_size": 1, "steps_per_execution": 4},
    )
    source = trace(recipe, cores=1, target="jax").source
    counts = on_device(counted, source, environment={"JAX_PLATFORMS": "cpu"})
    assert counts.temporary_bytes < 2.6 * 4 * 2**16 * 1024
