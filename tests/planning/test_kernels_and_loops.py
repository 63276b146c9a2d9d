"""The estimator on HLO that JAX and XLA:CPU really print. None of it needs the TPU compiler."""

import pytest
from devices import on_device

from xlatrain.backends.xla.flops import count_flops
from xlatrain.tpu.listing import parse_listing
from xlatrain.tpu.specs import parse_slice
from xlatrain.tpu.timing import costs, time_program

pytestmark = pytest.mark.xdist_group("kernels_and_loops")

V5E, V6E = parse_slice("v5e-1"), parse_slice("v6e-1")
# Attention of 2 x 32 heads of 128 over 2,048 tokens, in blocks of 1,024, unless it says otherwise.
CASES = {
    "causal": {},
    "forward": {"backward": False},
    "apart": {"fused": False},
    "full": {"mask": "full"},
    "packed": {"packed": True, "kv_heads": 8},
    "packed and full": {"packed": True, "mask": "full"},
    "window": {"mask": "window", "block": 256, "backward": False},
    "narrow": {"width": 64},
    "short": {"batch": 4, "tokens": 1024},
    "split": {"cores": 2},
}
PRODUCT = 2 * 2 * 32 * 2048**2 * 128


def attention(
    mask="causal", batch=2, tokens=2048, width=128, kv_heads=32, block=1024, fused=True,
    packed=False, backward=True, cores=1,
):  # fmt: skip
    import jax
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    square = tokens, tokens
    masks = {
        "causal": splash.CausalMask(square),
        "full": splash.FullMask(square),
        "window": splash.LocalMask(square, (255, 0), 0),
    }
    sizes = splash.BlockSizes(*[block] * (6 if fused else 8), use_fused_bwd_kernel=fused)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([masks[mask]] * 32), block_sizes=sizes
    )

    @jax.vmap
    def attend(q, k, v, ids):
        return kernel(q, k, v, splash.SegmentIds(ids, ids) if packed else None)

    if cores > 1:
        jax.config.update("jax_use_shardy_partitioner", False)  # torch_xla uses GSPMD.
        mesh, rows = jax.sharding.AbstractMesh((cores,), ("data",)), jax.P("data")
        attend = jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    q, k = (jax.ShapeDtypeStruct((batch, n, tokens, width), "bfloat16") for n in (32, kv_heads))
    function = jax.grad(lambda *a: attend(*a).sum(), (0, 1, 2)) if backward else attend
    return for_a_tpu(function, q, k, k, jax.ShapeDtypeStruct((batch, tokens), "int32"))


def for_a_tpu(function, *shapes):
    import jax

    lowered = jax.jit(function).trace(*shapes).lower(lowering_platforms=("tpu",))
    return lowered.compiler_ir("hlo").as_hlo_module().to_string()


def own_kernel(flops):
    import jax
    from jax.experimental import pallas

    def square(given, result):
        result[...] = given[...] @ given[...]

    shape = jax.ShapeDtypeStruct((128, 128), "float32")
    cost = flops and pallas.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=0)
    return for_a_tpu(pallas.pallas_call(square, shape, cost_estimate=cost), shape)


def nested_loops():
    import jax

    def step(x, rounds):
        def layer(_, x):
            return jax.lax.fori_loop(0, 5, lambda _, x: jax.numpy.tanh(x @ x), x)

        return jax.lax.fori_loop(0, rounds, lambda _, x: jax.lax.fori_loop(0, 3, layer, x), x)

    lowered = jax.jit(step).lower(jax.ShapeDtypeStruct((64, 64), "float32"), 1)
    return {
        "traced": lowered.compiler_ir("hlo").as_hlo_module().to_string(),
        "compiled": lowered.compile().as_text(),
    }


def print_all():
    kernels = {"declared": own_kernel(10**12), "undeclared": own_kernel(None)}
    return {name: attention(**case) for name, case in CASES.items()} | kernels | nested_loops()


@pytest.fixture(scope="module")
def hlo():
    return on_device(print_all, environment={"JAX_PLATFORMS": "cpu"})


def seconds_in(text, tpu, operation="custom-call", loops=()):
    parts = costs(parse_listing(text), tpu, loops)
    return sum(part.timing.seconds for part in parts if part.instruction.operation == operation)


@pytest.mark.parametrize(
    ("case", "run", "needed"),
    [
        # Of the four blocks, a causal mask hides one. The backward pass redoes the scores.
        ("forward", 2 * 3 / 4, 2 / 2),
        ("causal", 7 * 3 / 4, 6 / 2),
        ("packed", 7 * 3 / 4, 6 / 2),
        ("apart", 9 * 3 / 4, 6 / 2),
        ("full", 7, 6),
        ("packed and full", 7, 6),
        ("window", 2 * 2 / 8, 2 * 2 / 8),
        ("narrow", 7 * 3 / 4, 6 / 2 / 2),
    ],
)
def test_attention_is_timed_by_the_blocks_it_visits_and_credited_with_less(hlo, case, run, needed):
    assert seconds_in(hlo[case], V5E) == pytest.approx(run * PRODUCT / (197e12 / 2))
    assert count_flops(hlo[case]) == pytest.approx(needed * PRODUCT, rel=1e-3)
    assert not time_program(hlo[case], V5E, []).caveats


@pytest.mark.parametrize(("case", "ms"), [("forward", 0.516), ("causal", 1.545), ("short", 0.960)])
def test_attention_is_near_the_published_timings_in_the_docs(hlo, case, ms):
    assert seconds_in(hlo[case], V6E) == pytest.approx(ms / 1000, rel=0.15)


def test_a_kernel_that_the_cores_share_counts_for_all_of_them(hlo):
    assert count_flops(hlo["split"]) == count_flops(hlo["causal"])


def test_another_kernel_costs_what_it_declares_or_is_reported(hlo):
    assert seconds_in(hlo["declared"], V5E) == pytest.approx(1e12 / (197e12 / 2))
    (caveat,) = time_program(hlo["undeclared"], V5E, []).caveats
    assert "kernel of unknown cost" in caveat


@pytest.mark.parametrize("form", ["traced", "compiled"])
def test_loops_of_fixed_length_multiply_inside_the_loop_of_steps(hlo, form):
    one_product = 2 * 64 * 64 * 4 / 820e9
    assert seconds_in(hlo[form], V5E, "dot", [7]) == pytest.approx(7 * 3 * 5 * one_product)
    assert not time_program(hlo[form], V5E, [7]).caveats


def test_flops_follow_loops(hlo):
    assert count_flops(hlo["traced"]) == 3 * 5 * 2 * 64**3
