"""`xlatrain doctor --full` passes on a healthy machine, and fails runs that went wrong."""

import json
from pathlib import Path

import pytest
from harness import xlatrain
from runtimes import CORES, installed_backends
from safetensors.numpy import load_file, save_file

from xlatrain import RunError
from xlatrain.cli import main
from xlatrain.doctor.full import try_agreement, try_attention, try_resuming
from xlatrain.doctor.rig import Rig


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.on_each_backend
def test_a_sound_machine_passes():
    report = json.loads(xlatrain("doctor", "--full", "--json"))
    checks = {check["topic"]: check for check in report["checks"]}
    backend = installed_backends()[0]
    assert f"backend: {backend}" in checks["backend"]["text"]
    for topic in ["all-reduce", "agreement", "attention", "resume", "speed"] + ["fsdp"] * (
        CORES[backend] > 1
    ):
        assert checks[topic]["status"] == "ok"
        assert f"{CORES[backend]} CPU core" in checks[topic]["text"]
    assert not list(Path().iterdir())


class OneCoreShort(Rig):
    """Steps as short as they would be if one core in eight added nothing."""

    def train(self, name, recipe):
        optimizer = recipe["optimizer"] | {"lr": recipe["optimizer"]["lr"] * 7 / 8}
        return super().train(name, recipe | {"optimizer": optimizer})


class SeesPadding(Rig):
    """Trains as a kernel would that hides the padding from the first query alone."""

    def train(self, name, recipe):
        (self.folder / "misreading.py").write_text(MISREADING)
        return super().train(name, recipe | {"model": "misreading:model"})


MISREADING = """
import torch
from xlatrain.doctor.samples import PaddedEncoder

def misread(layer, args, kwargs):
    padding = kwargs.pop("src_key_padding_mask")
    is_first = torch.arange(padding.shape[1], device=padding.device)[:, None] == 0
    mask = (padding[:, None] & is_first).repeat_interleave(layer.self_attn.num_heads, 0)
    return args, kwargs | {"src_mask": mask}

def model():
    net = PaddedEncoder()
    net.layer.register_forward_pre_hook(misread, with_kwargs=True)
    return net
"""


class OneBitOff(Rig):
    def train(self, name, recipe):
        summary = super().train(name, recipe)
        if summary["resumed_from_step"]:
            weights = load_file(file := self.folder / name / "model.safetensors")
            weights["0.0.weight"].view("int32").flat[0] ^= 1
            save_file(weights, file)
        return summary


@pytest.mark.slow
def test_slightly_wrong_training_does_not_agree(tmp_path):
    status, text = try_agreement(OneCoreShort("auto", "cpu", 1, tmp_path))
    assert status == "error"
    assert "do NOT match" in text


@pytest.mark.slow
def test_attention_that_sees_the_padding_does_not_agree(tmp_path):
    status, text = try_attention(SeesPadding("torch", "cpu", 1, tmp_path))
    assert status == "error"
    assert "do NOT match" in text


@pytest.mark.slow
def test_one_changed_bit_fails_the_resume_and_is_named(tmp_path):
    status, text = try_resuming(OneBitOff("auto", "cpu", 1, tmp_path))
    assert status == "error"
    assert text.endswith("in 0.0.weight.")


def test_a_failed_run_is_reported_in_its_own_words(tmp_path):
    with pytest.raises(RunError, match=r"on 2 CPU cores failed\.\n.*data: this key is required"):
        Rig("auto", "cpu", 2, tmp_path).train("run", {"model": "mlp"})


def test_it_is_refused_for_another_machine(capsys):
    assert main(["doctor", "--full", "--wait"]) == 2
    assert "run it on that host" in capsys.readouterr().err
