import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xlatrain.errors import RunError
from xlatrain.planning.advice import SIZES, advise, largest_batch
from xlatrain.planning.plan_table import describe_plans
from xlatrain.planning.planner import cached
from xlatrain.planning.plans import Plan
from xlatrain.recipe.loading import make_recipe
from xlatrain.tpu.compiler import Compiled, HloProgram, bytes_needed, flags_for
from xlatrain.tpu.specs import parse_slice
from xlatrain.tpu.timing import time_program

GIB = 2**30
V5E = parse_slice("v5e-8")
LISTING = """HloModule m

%hidden (p: f32[]) -> f32[] {
  ROOT %n = f32[] negate(%p), backend_config={"estimated_cycles":"999999"}
}

%until_five (p: (s32[])) -> pred[] {
  %five = s32[]{:T(128)} constant(5)
  ROOT %c = pred[] compare(%i, %five), direction=LT
}

%until_given (p: (s32[])) -> pred[] {
  ROOT %c = pred[] compare(%i, %stop), direction=LT
}

%small (p: (s32[])) -> (s32[]) {
  ROOT %f = f32[8]{0} fusion(%p), calls=%hidden, backend_config={"estimated_cycles":"150"}
}

%batch (p: (s32[])) -> (s32[]) {
  %f = f32[8]{0:T(128)S(1)} fusion(%p), calls=%hidden, backend_config={"estimated_cycles":"15000"}
  %copy-start = (f32[1000000], f32[1000000]) copy-start(%f)
  ROOT %sort = (bf16[1000,410]{1,0:T(8,128)(2,1)}, /*index=1*/pred[820000]{0}) sort(%f)
}

%step (p: (s32[])) -> (s32[]) {
  %a = (s32[]) while(%p), condition=%until_five, body=%small
  %b = (s32[]) while(%p), condition=%until_given, body=%batch
  ROOT %r = (f32[500,1000]{1,0}, f32[500000]{0}) all-reduce(%b, %a), replica_groups={}
}

ENTRY %main (p: s32[]) -> (s32[]) {
  ROOT %w = (s32[]) while(%p), condition=%until_given, body=%step
}
"""


def test_an_operation_that_the_compiler_could_not_estimate_runs_at_the_memorys_speed():
    unknown = f'sort(%f), backend_config={{"estimated_cycles":"{2**63 - 1}"}}'
    timing = time_program(LISTING.replace("sort(%f)", unknown), V5E, [10, 3])
    assert timing == time_program(LISTING, V5E, [10, 3])


def test_transfers_in_the_background_cost_only_what_outlasts_the_computing():
    listing = """HloModule m

ENTRY %main (p: f32[]) -> f32[] {
  %g = f32[1000000] all-gather(%p), replica_groups=[2,4]<=[8]
  %f = f32[8] fusion(%p), backend_config={"estimated_cycles":"CYCLES"}
  ROOT %d = f32[25000000] collective-permute-done(%f)
}
"""
    # One way among 4 chips, with 2 hops. Then 100 MB over a link in each direction.
    gather, permute = 4e6 * 3 / 4 / 100e9 + 2e-6, (1e8 / 50e9 + 1e-6) / 2
    for cycles in (150_000, 15_000_000):
        seconds = time_program(listing.replace("CYCLES", str(cycles)), V5E, []).seconds
        assert seconds == pytest.approx(gather + max(cycles / 1.5e9, permute))


def test_a_loop_that_counts_in_twos_runs_half_as_often():
    counter = "%i = s32[] get-tuple-element(%p), index=1\n  ROOT %c"
    twos = """%two = s32[] constant(2)
  %next = s32[] add(%i, %two), backend_config={"estimated_cycles":"0"}
  %f = f32[8]{0} fusion(%p), backend_config={"estimated_cycles":"150"}
  ROOT %t = (f32[8], s32[]) tuple(%f, %next)"""
    listing = re.sub(r"ROOT %f = .*", twos, LISTING.replace("ROOT %c", counter, 1))
    saved = (
        time_program(LISTING, V5E, [10, 3]).seconds - time_program(listing, V5E, [10, 3]).seconds
    )
    assert saved == pytest.approx(10 * (5 - 3) * 0.1e-6)


def test_time_adds_up_over_nested_loops():
    timing = time_program(LISTING, V5E, [10, 3])
    # At 1.5 GHz and 820 GB/s, in microseconds.
    small_loop, batch = 5 * 0.1, 10 + 2 * 1.64e6 / 820e3
    assert timing.compute_seconds == pytest.approx(10 * (small_loop + 3 * batch) * 1e-6)
    # 4 MB there and back among 8 chips over two 50 GB/s links, and 8 hops.
    assert timing.communication_seconds == pytest.approx(10 * (2 * 4e6 * 7 / 8 / 100e9 + 8e-6))
    assert not timing.caveats


def test_a_loop_of_unknown_length_is_reported():
    (caveat,) = time_program(LISTING, V5E, [10, 1]).caveats
    assert "unknown length" in caveat


def test_only_a_lack_of_main_memory_counts_as_not_fitting():
    start = "RESOURCE_EXHAUSTED: Ran out of memory in memory space"
    assert bytes_needed(f"{start} hbm. Used 16.50G of 15.75G hbm.") == 16.5 * GIB
    with pytest.raises(RunError, match=r"vmem\.$"):
        bytes_needed(f"{start} vmem. Used 16.50M of 16.00M vmem.\nMany pages follow.")


def sketch(batch_size, activations, weights=GIB / 8, optimizer=0, **more):
    memory = {"weights": weights, "optimizer": optimizer, "activations": activations, "data": 0}
    total = sum(memory.values())
    fits = total <= 16 * GIB
    speed = {"step_seconds": 0.1, "communication_seconds": 0.001} if fits else {}
    sizes = total, 16 * GIB, memory, 100, 1, 0
    return Plan("v5e-8", 8, batch_size, 8 * batch_size, 1, fits, *sizes, **speed | more)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 5000), st.floats(1e3, 2e10), st.floats(0.5, 2), st.integers(5000, 10**5))
def test_the_search_finds_what_trying_every_size_would(start, each, power, most):
    tried = []

    def plan_for(size):
        tried.append(size)
        return sketch(size, each * size**power, examples=8 * most)

    found = largest_batch(plan_for, plan_for(start))
    assert len(tried) == len(set(tried))
    fitting = [size for size in (*SIZES, start) if size <= most and plan_for(size).fits]
    assert (found.batch_size, found.fits) == (max(fitting, default=1), bool(fitting))


def test_memory_that_grows_evenly_takes_two_more_compiles():
    tried = []

    def plan_for(size):
        tried.append(size)
        return sketch(size, size * GIB / 20)

    assert largest_batch(plan_for, sketch(8, 8 * GIB / 20)).batch_size == 256
    assert tried == [256, 384]


def advice(plan, **keys):
    return " ".join(advise(plan, make_recipe(model="mlp", data="digits", **keys)))


def test_advice_for_too_large_a_batch_keeps_the_global_batch():
    said = advice(sketch(96, 40 * GIB), accumulate=2)
    assert "batch_size=32 accumulate=6" in said
    assert "precision=bf16" in said
    assert "precision=bf16" not in advice(sketch(96, 40 * GIB), precision="bf16")


def test_advice_names_only_a_batch_that_would_fit():
    assert "batch_size=128" in advice(sketch(100, 4 * GIB))
    assert "batch_size=104" in advice(sketch(100, 14 * GIB))
    assert "batch_size=104" in advice(sketch(100, 4 * GIB, examples=1000))
    assert "batch_size=16" in advice(sketch(12, GIB, tokens_per_second=1e5))


def test_advice_on_a_heavy_optimizer_and_a_slow_all_reduce():
    plan = sketch(128, GIB, optimizer=4 * GIB, communication_seconds=0.04)
    assert "adafactor" in advice(plan, optimizer="adamw")
    assert "adafactor" not in advice(plan, optimizer="sgd")
    assert "takes 40% of a step" in advice(plan)


def test_a_good_plan_gets_no_advice():
    assert advice(sketch(128, 8 * GIB), precision="bf16") == ""


def test_several_plans_make_one_table():
    small, large = sketch(8, 20 * GIB, notes=["Both."]), sketch(8, GIB, notes=["Both.", "One."])
    large.tpu = "v4-8"
    rows = [" ".join(line.split()) for line in describe_plans([small, large]).splitlines()]
    assert rows[:2] == ["v5e-8 v4-8", "Fits NO yes"]
    assert "Step time, estimated - 100 ms" in rows
    assert rows[-2:] == ["Note: Both.", "Note for v4-8: One."]


def test_the_cache_tells_programs_apart_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    answers = (Compiled(number, "listing") for number in range(10))

    def ask(name="v5e-8", hlo=b"a", donated=()):
        tpu = parse_slice(name)
        return cached(tpu, HloProgram(hlo, donated), flags_for(tpu), answers.__next__).memory_bytes

    assert [ask(), ask("v6e-8"), ask(hlo=b"b"), ask(donated=(0,)), ask()] == [0, 1, 2, 3, 0]
    for file in tmp_path.rglob("*.gz"):
        file.write_bytes(file.read_bytes()[:20])
    assert [ask(), ask()] == [4, 4]
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--mine=1")
    assert [ask(), ask()] == [5, 5]
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file")
    assert [ask(), ask()] == [6, 7]
