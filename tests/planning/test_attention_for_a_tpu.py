"""What attention becomes by default, in the program that is traced for a TPU."""

import re

import pytest
from hf_cases import LLAMA

from xlatrain.planning.planner import compile_uncached, trace
from xlatrain.recipe.loading import make_recipe
from xlatrain.tpu.compiler import as_mlir, flags_for
from xlatrain.tpu.specs import parse_slice

pytestmark = pytest.mark.slow

LAYERS, HEADS, WIDTH, LENGTH, ROWS = 2, 4, 128, 1024, 3
SIZES = {"hidden_size": HEADS * WIDTH, "num_hidden_layers": LAYERS}
SIZES |= {"num_attention_heads": HEADS, "num_key_value_heads": 2}
BY_HEADS = {"mesh": {"model": 2}, "sharding": {"model.layers.*.self_attn.q_proj": ["model"]}}


def traced(length=LENGTH, **keys):
    recipe = make_recipe(
        model={"name": "hf_causal_lm", "args": LLAMA | SIZES},
        data={"name": "text", "root": "absent", "tokenizer": "absent", "max_length": length},
        batch_size=ROWS,
        max_steps=8,
        **{"precision": "bf16"} | keys,
    )
    return trace(recipe, 8)


def text_of(found):
    from jax._src.lib import _jax

    return _jax.XlaComputation(found.source.hlo).as_hlo_text()


def kernels_in(text):
    """The line of each call of a kernel."""
    return [line for line in text.splitlines() if 'target="tpu_custom_call"' in line]


@pytest.mark.parametrize(
    ("keys", "rows", "heads"),
    [
        ({}, ROWS, HEADS),
        ({"parallel": "fsdp", "remat": True}, ROWS, HEADS),
        ({"parallel": "spmd", **BY_HEADS}, ROWS * 2, HEADS // 2),
    ],
    ids=["replicas", "fsdp", "4 x 2"],
)
def test_each_core_runs_the_kernel_on_its_own_share_and_holds_no_scores(keys, rows, heads):
    found = traced(**keys)
    text = text_of(found)
    assert not [note for note in found.notes if "kernel" in note or "replayed" in note]
    assert not re.search(rf"(f32|bf16)\[[\d,]*{LENGTH},{LENGTH}\]", text)
    kernels = kernels_in(text)
    assert kernels
    for kernel in kernels:
        assert f"bf16[{rows},{heads},{LENGTH},{WIDTH}]" in kernel
        assert f"bf16[{rows},{heads // 2},{LENGTH},{WIDTH}]" in kernel  # Groups are not repeated.


@pytest.mark.parametrize("keys", [{"length": 512}, {"precision": "fp32"}, {"attention": "lean"}])
def test_short_or_fp32_attention_or_the_recipe_leaves_the_kernel_out(keys):
    assert kernels_in(text_of(traced(**keys))) == []


def test_the_kernel_is_written_where_jax_takes_the_host_for_a_tpus(monkeypatch):
    monkeypatch.setenv("JAX_FORCE_TPU_INIT", "1")
    assert b"tpu_custom_call" in as_mlir(traced(parallel="fsdp").source)


@pytest.mark.needs_libtpu
@pytest.mark.parametrize("keys", [{}, {"parallel": "fsdp", "remat": True, **BY_HEADS}])
def test_the_tpu_compiler_takes_the_kernel(keys):
    tpu = parse_slice("v5e-8")
    compiled = compile_uncached(tpu, traced(**keys).source, flags_for(tpu), "the step")
    assert kernels_in(compiled.listing)
