import json
import os
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import xlatrain

from xlatrain.doctor.holders import examine_chips, find_holders
from xlatrain.doctor.packages import examine_packages
from xlatrain.doctor.rig import judge
from xlatrain.doctor.settings import examine_settings
from xlatrain.tpu.chips import Chip


def doctor(status, **environment):
    report = json.loads(xlatrain("doctor", "--json", status=status, env=os.environ | environment))
    assert report["ok"] == (status == 0)
    return report


def texts(report, status):
    return "\n".join(check["text"] for check in report["checks"] if check["status"] == status)


def pretend_installed(package, version, *requirements):
    folder = Path(f"site/{package}-{version}.dist-info")
    folder.mkdir(parents=True)
    lines = [f"Name: {package}", f"Version: {version}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
    (folder / "METADATA").write_text("\n".join(lines))
    return str(folder.parent.absolute())


def break_imports(error):
    Path("site").mkdir(exist_ok=True)
    for module in ("torch", "torch_xla"):
        Path(f"site/{module}.py").write_text(f"raise ImportError({error!r})")
    return str(Path("site").absolute())


@pytest.mark.slow
@pytest.mark.cold
def test_a_sound_machine_ends_with_a_real_all_reduce():
    report = doctor(0)
    assert report["chips"] == []
    assert report["versions"]["torch-xla"].startswith("2.")
    assert "on 2 CPU cores gave the right answer" in texts(report, "ok")
    assert not list(Path().iterdir())


@pytest.mark.cold
def test_it_works_when_torch_xla_cannot_be_imported():
    pretend_installed("torchvision", "0.1.0", "torch (==0.4.1)")
    report = doctor(2, PYTHONPATH=break_imports("undefined symbol: _ZN3c10"))
    assert "undefined symbol: _ZN3c10\nRun: pip install" in texts(report, "error")
    assert "torchvision 0.1.0 needs torch 0.4.1" in texts(report, "error")
    assert "Not tried" in texts(report, "warning")


@pytest.mark.cold
def test_a_mismatch_and_a_harmful_setting_are_both_reported():
    site = pretend_installed("torch", "2.5.1+cpu")
    said = xlatrain("doctor", status=2, env=os.environ | {"PYTHONPATH": site, "XLA_USE_BF16": "1"})
    assert 'pip install "torch==2.' in said
    assert said.count("XLA_USE_BF16") == 1


@pytest.mark.parametrize(
    ("libtpu", "warns"), [("0.0.21", False), ("0.0.21.1", False), ("0.0.210", True)]
)
@pytest.mark.cold
def test_libtpu_must_be_the_release_that_torch_xla_asks_for(libtpu, warns, monkeypatch):
    pretend_installed("torch_xla", version("torch-xla"), 'libtpu==0.0.21; extra == "tpu"')
    monkeypatch.syspath_prepend(pretend_installed("libtpu", libtpu))
    monkeypatch.setenv("PYTHONPATH", break_imports("no need to wait for the import"))
    monkeypatch.setenv("TPU_LIBRARY_PATH", "libtpu.so")
    assert (
        any("needs libtpu 0.0.21" in check.text for check in examine_packages([Chip("v5e", 1)]))
        == warns
    )


@pytest.mark.cold
def test_an_old_transformers_is_a_warning_with_the_command_to_run(monkeypatch):
    monkeypatch.syspath_prepend(pretend_installed("transformers", "4.57.1"))
    monkeypatch.setenv("PYTHONPATH", break_imports("no need to wait for the import"))
    (warning,) = (check.text for check in examine_packages([]) if check.status == "warning")
    assert '4.57.1 is installed. Run: pip install "transformers>=5,<6"' in warning


@pytest.mark.parametrize("weights", [[1.0, 0.0], [2.0, 2.0], [1.0, float("nan")]])
def test_a_core_left_out_or_a_sum_not_averaged_is_an_error(weights):
    assert judge(weights, "2 TPU cores").status == "error"


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("XLA_USE_BF16", "1", "error"),
        ("XLA_USE_BF16", "0", "ok"),
        ("XLA_PYTHON_CLIENT_ALLOCATOR", "platform", "warning"),
        ("XLA_PYTHON_CLIENT_ALLOCATOR", "default", "ok"),
        ("COLAB_TPU_ADDR", "10.0.0.2:8470", "warning"),
        ("TPU_PROCESS_ADDRESSES", "local", "warning"),
        ("CLOUD_TPU_TASK_ID", "0", "warning"),
        ("PT_XLA_DEBUG", "1", "warning"),
        ("PT_XLA_DEBUG", "False", "ok"),
        ("PJRT_DEVICE", "TPU", "ok"),
    ],
)
def test_settings(name, value, status):
    (check,) = examine_settings({name: value, "HOME": "/home/me"})
    assert check.status == status
    assert (name in check.text) == (status != "ok")


def process(pid, parent, command, *files):
    folder = Path(f"proc/{pid}")
    (folder / "fd").mkdir(parents=True)
    (folder / "status").write_text(f"Name:\tpython\nPid:\t{pid}\nPPid:\t{parent}\n")
    (folder / "cmdline").write_bytes(command)
    for number, file in enumerate(files):
        (folder / "fd" / str(number)).symlink_to(file)


def test_holders_are_named_and_leftovers_told_apart():
    process(900, 1, b"python\0train.py\0\x1b[2J\xff", "/dev/vfio/vfio", "/dev/vfio/3")
    process(1000, 15, b"python\0-m\0ipykernel\0", "/dev/accel1", "/dev/accel0", "/dev/accel0")
    process(7, 1, b"bash\0", "/dev/null", "/home/me/accel0", "/dev/vfio/vfio")
    Path("proc/8").mkdir()  # It ended while the others were being read.
    chips, leftover, kernel = examine_chips([Chip("v2 or v3", 2)] * 4, Path("proc"))
    assert "4 x v2 or v3, with 8 cores" in chips.text
    assert "900, whose parent has ended, holds /dev/vfio/3: python train.py" in leftover.text
    assert "\x1b" not in leftover.text
    assert "1000 holds /dev/accel0, /dev/accel1: python -m ipykernel\n" in kernel.text
    assert {leftover.status, kernel.status} == {"error"}


def test_free_chips_are_no_fault():
    process(7, 1, b"bash\0", "/dev/null")
    assert find_holders(Path("proc")) == []
    assert {check.status for check in examine_chips([Chip("v5e", 1)], Path("proc"))} == {"ok"}
