"""Which back end a run gets, on machines whose packages are only metadata. Nothing is started."""

import importlib
import os
import sys
from pathlib import Path

import pytest
from datafiles import write_files
from harness import RECIPES, ROOT, xlatrain

from xlatrain.doctor.packages import examine_packages
from xlatrain.errors import InputError
from xlatrain.launching.hardware import choose_hardware
from xlatrain.recipe.loading import make_recipe
from xlatrain.tpu.chips import Chip

V3, V6E = [Chip("v2 or v3", 2)] * 4, [Chip("v6e", 1)]
REQUIREMENTS = {"torch_tpu": ["libtpu>=0.0.50", "torch>=2.11.0,<=2.15.0"]}

COLAB = {"torch": "2.14.1+cpu", "torch_tpu": "0.2.0", "libtpu": "0.0.50"}
KAGGLE = {"torch": "2.8.0+cpu", "torch_xla": "2.8.0", "libtpu": "0.0.17"}
LAPTOP = {"torch": "2.14.1"}
PLUGIN = {"xla_cpu_pjrt": "0.0.1"}

OWN_STEP = {"step": "a:b", "optimizers": {"main": {"name": "adam"}}}


def install(**versions):
    for name, version in versions.items():
        lines = [f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {needed}" for needed in REQUIREMENTS.get(name, ())]
        write_files("site", {f"{name}-{version}.dist-info/METADATA": "\n".join(lines).encode()})
    if "libtpu" in versions:
        write_files("site", {"libtpu/__init__.py": b""})
    importlib.invalidate_caches()
    return str(Path("site").absolute())


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    monkeypatch.delitem(sys.modules, "libtpu", raising=False)

    def choose(packages, chips, **keys):
        recipe = make_recipe(model="mlp", data="digits", **keys)
        with monkeypatch.context() as only_these_packages:
            path = [entry for entry in sys.path if "site-packages" not in entry]
            only_these_packages.setattr(sys, "path", [install(**packages), *path])
            return choose_hardware(recipe, chips).backend

    return choose


@pytest.mark.parametrize(
    ("packages", "chips", "keys", "expected"),
    [
        (KAGGLE, V3, {}, "torch_xla"),
        (KAGGLE, [], {"cores": 8}, "torch_xla"),
        (KAGGLE, [], {"backend": "torch"}, "torch"),
        (COLAB, V6E, {}, "torch_tpu"),
        (COLAB, V6E, {"device": "cpu"}, "torch"),
        (COLAB | {"torch_xla": "2.9.0"}, V6E, {}, "torch_tpu"),
        (COLAB | PLUGIN, [], {}, "torch_tpu"),
        (COLAB | PLUGIN, [], {"cores": 2}, "torch"),
        (LAPTOP, [], {"cores": 4}, "torch"),
    ],
)
def test_auto_takes_the_first_that_can_use_the_device(choose, packages, chips, keys, expected):
    assert choose(packages, chips, **keys) == expected


@pytest.mark.parametrize(
    ("packages", "chips", "keys", "message"),
    [
        (LAPTOP, V6E, {}, "neither torch_xla nor torch_tpu.*pip install torch-tpu$"),
        ({"torch": "2.9.0"}, V6E, {}, r'neither .*pip install "xlatrain\[tpu\]"'),
        (LAPTOP, V3, {}, r'neither .*pip install "xlatrain\[tpu\]"'),
        (LAPTOP, V6E, {"backend": "torch"}, "TPU idle. Set device: cpu"),
        (LAPTOP, [], {"backend": "torch_xla"}, r'pip install "xlatrain\[xla\]"'),
        (LAPTOP | {"torch_xla": "2.9.0"}, [], {}, r'needs torch 2.9, .*"torch==2.9.\*"'),
        (KAGGLE, V6E, {"backend": "torch_tpu"}, "uninstall -y torch-xla && pip install"),
        (KAGGLE | {"torch_tpu": "0.2.0"}, V6E, {}, "`import torch` fails. Run: pip uninstall"),
        ({"torch": "2.8.1", "torch_xla": "2.8.0"}, V6E, {}, r'not libtpu.*"xlatrain\[tpu\]"'),
        (COLAB | {"libtpu": "0.0.21"}, V6E, {}, "needs libtpu >=0.0.50, but 0.0.21"),
        (COLAB, V3, {}, "cannot drive a TPU v2 or v3"),
        (COLAB, [], {"backend": "torch_tpu"}, "pip install xla-cpu-pjrt"),
        (COLAB | PLUGIN, [], {"backend": "torch_tpu", "cores": 2}, "has one core"),
        (COLAB, V6E, {"parallel": "spmd"}, r'spmd needs PyTorch/XLA.*-y torch-tpu && .*\[tpu\]"'),
        (COLAB, V6E, {"parallel": "fsdp", "sharding": {"0": ["data"]}}, "`sharding` needs PyTorch"),
        (LAPTOP, [], OWN_STEP | {"parallel": "fsdp", "cores": 2}, "`step` under fsdp needs"),
        (KAGGLE, [], {"backend": "torch", "parallel": "spmd"}, "set backend: torch_xla.$"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cure(choose, packages, chips, keys, message):
    with pytest.raises(InputError, match=message):
        choose(packages, chips, **keys)


def test_a_pod_on_torch_tpu_must_be_described(choose, monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b")
    with pytest.raises(InputError, match=r"one of 2 hosts.* NODE_RANK to .*TORCH_TPU_TOPOLOGY to"):
        choose(COLAB, V6E)
    monkeypatch.setenv("NODE_RANK", "1")
    monkeypatch.setenv("TORCH_TPU_TOPOLOGY", "1,2,1")
    assert choose(COLAB, V6E, parallel="fsdp") == "torch_tpu"


@pytest.mark.parametrize(
    ("settings", "cores", "message"),
    [
        ({"NNODES": "1:4"}, 2, "NNODES must be the number of hosts"),
        ({"MASTER_ADDR": ""}, 2, "set MASTER_ADDR to"),
        ({"NODE_RANK": "2"}, 2, "NODE_RANK must be from 0 to 1"),
        ({}, 3, "2 hosts of NNODES cannot share evenly"),
    ],
)
def test_hosts_of_cpus_must_be_described(choose, monkeypatch, settings, cores, message):
    whole = {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "127.0.0.1"}
    for name, value in (whole | settings).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        choose(LAPTOP, [], backend="torch", cores=cores)


def test_the_libtpu_inside_torch_xla_will_do(choose):
    write_files("site", {"torch_xla/lib/libtpu.so": b""})
    assert choose({"torch": "2.8.1", "torch_xla": "2.8.0"}, V6E) == "torch_xla"


def test_a_library_path_that_leads_nowhere_is_named(choose, monkeypatch):
    monkeypatch.setenv("TPU_LIBRARY_PATH", "/gone/libtpu.so")
    with pytest.raises(InputError, match="TPU_LIBRARY_PATH"):
        choose(KAGGLE, V6E)


def test_a_mismatch_is_named_before_the_import_fails():
    site = install(torch="2.12.0+cpu", torch_xla="2.1.0")
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}
    output = xlatrain(RECIPES / "digits.yaml", "backend=torch_xla", status=2, env=environment)
    assert "torch_xla 2.1.0 needs torch 2.1, but torch 2.12.0+cpu is installed" in output
    assert 'pip install "torch==2.1.*"' in output


def test_the_doctor_says_why_torch_xla_is_passed_over(monkeypatch):
    monkeypatch.syspath_prepend(install(**COLAB, torch_xla="2.9.0"))
    checks = examine_packages(V6E)
    warning = next(check for check in checks if check.status == "warning")
    assert "passed over: torch_xla 2.9.0 needs torch 2.9" in warning.text
