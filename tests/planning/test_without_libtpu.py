"""With no TPU compiler, and on TorchTPU, a plan has the memory that XLA's CPU compiler counts."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import xlatrain

from xlatrain.errors import InputError
from xlatrain.planning.plan_table import describe_plans
from xlatrain.planning.planner import Planner
from xlatrain.recipe.loading import make_recipe
from xlatrain.tpu.specs import parse_slice

MIB = 2**20
CODE = """
import torch
from torch import nn

def data(width=1024):
    rows = torch.zeros(64, width), torch.arange(64) % 2
    return torch.utils.data.TensorDataset(*rows), torch.utils.data.TensorDataset(*rows)

def net(width=1024, layers=12):
    return nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(width, width), nn.Tanh())))

def peeking(model, batch):
    loss = model(batch[0]).mean()
    print(loss.item())
    return loss
"""


@pytest.fixture(autouse=True)
def _project():
    Path("mine.py").write_text(CODE)


@pytest.fixture
def runtime(backend):
    if backend == "torch" or (backend == "torch_xla" and not find_spec("jax")):
        pytest.skip("needs a TPU runtime, and a compiler")
    return backend


def plan(tpu="v5e-1", model=(), **keys):
    usual = {"data": "mine:data", "batch_size": 4, "import_paths": [str(Path.cwd())]}
    recipe = make_recipe(model={"name": "mine:net"} | dict(model), **usual | keys)
    return Planner(recipe, on_cpu=True).plan(parse_slice(tpu))


@pytest.mark.parametrize(
    ("dtype", "bits"), [("nf4", 4.5), pytest.param("int8", 8, marks=pytest.mark.slow)]
)
def test_a_quantized_step_never_holds_all_its_weights_converted(runtime, dtype, bits):
    """Each of the 12 matrices has 4 MiB in fp32."""
    found = plan(model={"lora": {"r": 1}, "frozen_dtype": dtype}, backend=runtime)
    assert found.fits and found.compiler == "XLA:CPU" and found.step_seconds is None
    assert found.parameters == 12 * (1024**2 + 3 * 1024)
    assert found.memory["weights"] == pytest.approx(12 * MIB * bits / 8, rel=0.03)
    assert 2 * MIB < found.memory["activations"] < 12 * MIB
    table = describe_plans([found])
    assert "the XLA:CPU compiler" in table and "estimate" not in table


@pytest.mark.slow
def test_a_model_larger_than_this_machines_memory_is_told_not_to_fit(runtime):
    wide = {"args": {"width": 2**16}}
    model, data = {"args": {"width": 2**16, "layers": 2}}, {"name": "mine:data"} | wide
    found = plan("v5e-8", model, data=data, optimizer="adamw", backend=runtime)
    assert not found.fits and found.memory["weights"] == pytest.approx(2**35, rel=1e-3)
    assert 3 * 2**35 < found.memory_bytes < 6 * 2**35
    assert "at any batch size" in found.advice[0]


@pytest.mark.slow
def test_a_base_in_bf16_is_not_counted_again_in_fp32(runtime):
    found = plan(model={"lora": {"r": 1}, "args": {"layers": 4}}, precision="bf16", backend=runtime)
    assert found.memory["weights"] == pytest.approx(8 * MIB, rel=0.03)
    assert found.memory["activations"] < 10 * MIB  # The copies would take 16.


@pytest.mark.slow
def test_the_state_is_counted_once_as_a_step_updates_it_in_place(runtime):
    keys = {"optimizer": "adamw", "steps_per_execution": 1, "backend": runtime}
    found = plan(model={"args": {"layers": 2}}, **keys)
    assert found.memory["activations"] < found.memory["weights"] + found.memory["optimizer"]


@pytest.mark.slow
def test_under_fsdp_it_counts_one_cores_share():
    if not find_spec("jax"):
        pytest.skip("needs JAX's compiler")
    found = plan("v5e-8", parallel="fsdp", optimizer="adamw")
    assert found.memory["weights"] == pytest.approx(48 * MIB / 8, rel=0.02)
    assert 3 * 48 * MIB / 8 < found.memory_bytes < 3 * 48 * MIB


@pytest.mark.slow
def test_a_step_that_reads_a_value_gets_its_line(runtime):
    with pytest.raises(InputError, match=r"(?s)cannot be planned.*print\(loss.item\(\)\)"):
        plan(model={"args": {"layers": 1}}, objective="mine:peeking", backend=runtime)


def test_what_it_cannot_tell_is_refused_before_any_work(runtime):
    recipe = make_recipe(model="mlp", data="digits", backend=runtime)
    with pytest.raises(InputError, match="--explain needs the TPU compiler"):
        Planner(recipe, explains=True, on_cpu=True)
    Path("r.yaml").write_text("model: mlp\ndata: digits\nbackend: torch\n")
    assert "Set backend: auto" in xlatrain("plan", "r.yaml", "--tpu", "v5e-1", status=2)
