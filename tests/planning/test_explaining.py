"""A plan up to the compiler and after it. XLA:CPU compiles here, so the times mean nothing."""

import pytest
from devices import on_device

from xlatrain.planning.plan_table import describe_plans
from xlatrain.planning.plans import make_plan
from xlatrain.recipe.loading import make_recipe
from xlatrain.tpu.compiler import Compiled, as_mlir
from xlatrain.tpu.listing import parse_listing
from xlatrain.tpu.specs import parse_slice

pytestmark = pytest.mark.xdist_group("explaining")

WIDTH, ROWS = 32, 8


def net():
    from torch import nn

    def block():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.LayerNorm(WIDTH))

    model = nn.Sequential(nn.Sequential(block(), block()))
    model.head = nn.Linear(WIDTH, 4)
    return model


def deep():
    from torch import nn

    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(6)))


def data():
    import torch

    return torch.utils.data.TensorDataset(torch.zeros(64, WIDTH), torch.arange(64) % 4)


def trace_all():
    from xlatrain.planning.tracing import trace_recipe

    keys = {"model": f"{__name__}:net", "data": f"{__name__}:data", "batch_size": ROWS}
    keys |= {"steps_per_execution": 4, "remat": "0.*"}
    return {
        labelled: trace_recipe(make_recipe(**keys), 1, is_labelled=labelled)
        for labelled in (True, False)
    }


def trace_as_a_loop(labelled):
    from xlatrain.planning.tracing import trace_recipe

    keys = {"model": f"{__name__}:deep", "data": f"{__name__}:data", "steps_per_execution": 1}
    return trace_recipe(make_recipe(**keys, batch_size=ROWS, scan_layers=True), 1, labelled)


def compile_for_cpu(source):
    import jax
    from jax._src.lib import xla_client

    device = jax.devices()[0]
    places, options = xla_client.DeviceList((device,)), xla_client.CompileOptions()
    executable = device.client.compile_and_load(as_mlir(source), places, options)
    return executable.hlo_modules()[0].to_string()


@pytest.fixture(scope="module")
def traces():
    return on_device(trace_all)


@pytest.fixture(scope="module")
def listing(traces):
    return on_device(compile_for_cpu, traces[True].source, environment={"JAX_PLATFORMS": "cpu"})


def test_recomputed_work_is_not_counted(traces):
    # Nothing needs the gradient of the inputs.
    products = 5 * WIDTH * WIDTH + 3 * WIDTH * 4
    assert traces[False].flops_per_step == traces[True].flops_per_step == 2 * ROWS * products


def test_products_keep_their_modules_name_forward_and_backward(traces, listing):
    everything = (i for body in parse_listing(listing).values() for i in body.values())
    names = [i.attribute(r".*xlatrain\[(.*?)\]") for i in everything if i.operation == "dot"]
    assert set(names) == {"0.*.0", "head"}
    assert names.count("head") == 3
    assert b"xlatrain[" not in traces[False].source.hlo


def test_each_grouping_adds_up_to_the_step(traces, listing):
    plan = make_plan(parse_slice("v5e-1"), traces[True], Compiled(0, listing))
    for seconds in plan.explanation.values():
        assert sum(seconds.values()) == pytest.approx(plan.step_seconds)
        assert list(seconds.values()) == sorted(seconds.values(), reverse=True)
    assert {"0.*.0", "0.*.2", "head", "(the optimizer)"} <= set(plan.explanation["modules"])
    assert {"products and convolutions", "elementwise"} <= set(plan.explanation["operations"])
    text = describe_plans([plan])
    assert "A step on v5e-1, by operation\n" in text
    assert "\n  (the optimizer) " in text.partition("by module")[2]
    assert make_plan(parse_slice("v5e-1"), traces[False], Compiled(0, listing)).explanation is None


@pytest.mark.slow
def test_scanned_layers_are_explained_as_the_loop_that_runs():
    plans = []
    for labelled in (False, True):
        traced = on_device(trace_as_a_loop, labelled)
        listing = on_device(compile_for_cpu, traced.source, environment={"JAX_PLATFORMS": "cpu"})
        assert " while(" in listing
        plans.append(make_plan(parse_slice("v5e-1"), traced, Compiled(0, listing)))
    assert plans[1].step_seconds == pytest.approx(plans[0].step_seconds)
    assert not [note for note in plans[1].notes if "unknown length" in note]
    assert "*.0" in plans[1].explanation["modules"]
