"""The proof of the TPU path: the real programs pass the real TPU compiler."""

import os
import re

import pytest

from xlatrain.planning.isolation import call_isolated
from xlatrain.recipe.loading import make_recipe
from xlatrain.tpu.compiler import ENVIRONMENT, compile_for, flags_for
from xlatrain.tpu.listing import parse_listing
from xlatrain.tpu.specs import parse_slice
from xlatrain.tpu.timing import time_program

pytestmark = pytest.mark.xdist_group("plan_compiles")

TPUS = ["v3-8", "v4-8", "v5e-8", "v6e-8"]
STYLES = {
    "one step": {"steps_per_execution": 1},
    "looped": {"steps_per_execution": 4, "precision": "bf16", "accumulate": 2},
}
# A convolution of 4 x 1 x 3 x 3, BatchNorm's two vectors, and a linear layer of 3 x 256 and 3.
PARAMETERS = 36 + 8 + 771


def net():
    from torch import nn

    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Dropout(0.1)),
        # The gradient of this is lowered only for a TPU.
        *(nn.Upsample(size=8, mode="bilinear"), nn.Flatten(), nn.Linear(256, 3)),
    )


def data():
    import torch

    split = torch.utils.data.TensorDataset(torch.zeros(512, 1, 6, 6), torch.arange(512) % 3)
    return split, split


def trace_all():
    from xlatrain.planning.tracing import trace_recipe

    keys = {"model": f"{__name__}:net", "data": f"{__name__}:data", "batch_size": 8}
    sharded = {"parallel": "fsdp", "mesh": {"model": 2}, "sharding": {"5": ["model"]}, "remat": "*"}
    return {
        (style, cores): trace_recipe(make_recipe(**keys, **STYLES[style]), cores)
        for style in STYLES
        for cores in (4, 8)
    } | {("sharded", 8): trace_recipe(make_recipe(**keys, **STYLES["looped"], **sharded), 8)}


def compile_all(traces):
    listings = {}
    for tpu in map(parse_slice, TPUS):
        sources = {style: traces[style, tpu.cores].source for style in STYLES}
        sources["evaluation"] = traces["looped", tpu.cores].evaluation.source
        for name, source in sources.items():
            listings[name, tpu.name] = compile_for(tpu, source).listing
    listings["sharded"] = compile_for(parse_slice("v5e-8"), traces["sharded", 8].source).listing
    return listings


def isolated(function, *arguments, **settings):
    settings |= {"PJRT_DEVICE": "CPU"}
    environment = os.environ | ENVIRONMENT | flags_for(parse_slice("v4-8")) | settings
    return call_isolated(f"{__name__}:{function.__name__}", arguments, environment, lambda: None)


@pytest.fixture(scope="module")
def traces():
    return isolated(trace_all, CPU_NUM_DEVICES="1")


@pytest.fixture(scope="module")
def listings(traces):
    return isolated(compile_all, traces)


def instructions(listing, operation):
    everything = (i for body in parse_listing(listing).values() for i in body.values())
    return [i for i in everything if i.operation == operation]


@pytest.mark.parametrize("tpu", TPUS)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.needs_libtpu
def test_training_reduces_every_gradient_over_all_cores(listings, style, tpu):
    listing = listings[style, tpu]
    assert f"replica_count={parse_slice(tpu).cores}" in listing.partition("\n")[0]
    reduces = instructions(listing, "all-reduce")
    # No groups means one group of all replicas.
    assert {i.attribute(r"replica_groups=(\S+),") for i in reduces} == {"{}"}
    # A few numbers more carry the metrics.
    assert 0 <= sum(i.result_bytes for i in reduces) / 4 - PARAMETERS <= 8


@pytest.mark.parametrize("tpu", TPUS)
@pytest.mark.needs_libtpu
def test_steps_and_accumulation_are_loops_on_the_device(listings, tpu):
    loops = {style: len(instructions(listings[style, tpu], "while")) for style in STYLES}
    assert loops["looped"] - loops["one step"] == 2
    assert " bf16[" in listings["looped", tpu]


@pytest.mark.needs_libtpu
def test_a_sharded_program_takes_and_gives_only_shards(traces, listings):
    header = listings["sharded"].partition("\n")[0]
    assert "num_partitions=8" in header
    # The linear layer's 3 x 256, over 2 and over 4; Adam has two more of each, in and out.
    assert (header.count("f32[2,64]"), header.count("f32[3,256]")) == (6, 0)
    # The dropout mask of the global batch, 64 x 4 x 4 x 4, is drawn by no core.
    assert "u32[64," not in listings["sharded"]
    assert traces["sharded", 8].optimizer_bytes < traces["looped", 8].optimizer_bytes / 5


@pytest.mark.parametrize("tpu", TPUS)
@pytest.mark.needs_libtpu
def test_evaluation_is_a_loop_with_no_collective(listings, tpu):
    assert instructions(listings["evaluation", tpu], "while")
    assert not instructions(listings["evaluation", tpu], "all-reduce")


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.needs_libtpu
def test_the_new_state_takes_the_memory_of_the_old(traces, listings, style):
    aliases = re.findall(r"\((\d+), \{\}, may-alias\)", listings[style, "v5e-8"])
    donated = traces[style, 8].source.donated
    assert donated
    assert sorted(map(int, aliases)) == sorted(donated)


def test_operations_are_lowered_as_for_a_tpu(traces):
    assert b"ResizeBilinearGrad" in traces["one step", 8].source.hlo


def test_sizes_match_a_count_by_hand(traces):
    traced = traces["looped", 8]
    assert traced.parameters == PARAMETERS
    # BatchNorm has two vectors and a counter. Adam has two moments, and a count for each tensor.
    assert traced.weight_bytes == 4 * PARAMETERS + 4 * 8 + 8
    assert traced.optimizer_bytes == 4 * (2 * PARAMETERS + 5)
    assert traced.total_steps == 512 // (8 * 8 * 2)
    assert traced.evaluation.batches == 512 // (8 * 8)
    # Nothing needs the gradient of the images.
    convolution, linear = 2 * 36 * 4 * 4, 2 * 3 * 256
    assert traced.flops_per_step == 8 * 2 * (2 * convolution + 3 * linear)


@pytest.mark.parametrize("tpu", TPUS)
@pytest.mark.needs_libtpu
def test_a_step_of_two_batches_takes_longer_than_one_and_less_than_three(listings, tpu):
    one = time_program(listings["one step", tpu], parse_slice(tpu), [1, 1])
    looped = time_program(listings["looped", tpu], parse_slice(tpu), [4, 2]) * (1 / 4)
    assert looped.communication_seconds == pytest.approx(one.communication_seconds)
    assert one.compute_seconds < looped.compute_seconds < 3 * one.compute_seconds


def time_products(names):
    import jax

    from xlatrain.tpu.compiler import HloProgram

    square = jax.ShapeDtypeStruct((8192, 8192), "bfloat16")
    hlo = jax.jit(jax.numpy.matmul).lower(square, square).compiler_ir("hlo")
    source = HloProgram(hlo.as_serialized_hlo_module_proto())
    tpus = map(parse_slice, names)
    return {tpu: time_program(compile_for(tpu, source).listing, tpu, []).seconds for tpu in tpus}


@pytest.mark.slow
@pytest.mark.needs_libtpu
def test_on_every_generation_a_large_product_runs_just_below_the_peak():
    names = ["v2-8", "v3-2", "v4-32", "v5e-1", "v5e-256", "v5p-8", "v6e-4"]
    for tpu, seconds in isolated(time_products, names).items():
        assert 0.65 < 2 * 8192**3 / seconds / tpu.spec.flops_per_core < 1, tpu.name
