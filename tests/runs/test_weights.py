# ruff: noqa: F811
import pytest
import torch
from objectstore import folder  # noqa: F401
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from xlatrain.errors import InputError
from xlatrain.runs.checkpoints import Checkpoint, CheckpointStore
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.weights import load_weights, save_weights


def tied_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(5, 3), nn.Linear(3, 5), nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2)
    )
    model[1].weight = model[0].weight
    return model.to(memory_format=torch.channels_last)


def test_plain_pytorch_loads_tied_and_strided_weights(tmp_path):
    state, other = tied_model(0).state_dict(), tied_model(1)
    save_weights(RunFolder(str(tmp_path)), "model.safetensors", state, {"classes": "é"})
    path = tmp_path / "model.safetensors"
    other.load_state_dict(load_file(path), strict=True)
    torch.testing.assert_close(other.state_dict(), state, rtol=0, atol=0)
    with safe_open(path, "pt") as file:
        assert file.metadata()["classes"] == "é"
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_weights_load_from_a_file_a_run_or_a_checkpoint(folder):
    final, earlier = tied_model(0).state_dict(), tied_model(1).state_dict()
    tensors = {f"model/{name}": tensor for name, tensor in earlier.items()}
    CheckpointStore(folder, 1).save(Checkpoint(5, tensors | {"optimizer/m": torch.ones(1)}, {}))
    with pytest.raises(InputError, match=r"no model\.safetensors yet.*checkpoints"):
        load_weights(folder.location)
    save_weights(folder, "model.safetensors", final, {})
    for name, expected in [
        ("", final),
        ("model.safetensors", final),
        ("checkpoints/step-000000005/", earlier),
    ]:
        torch.testing.assert_close(load_weights(folder.locate(name)), expected, rtol=0, atol=0)


def test_bad_weights_are_refused(folder, tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "pickle")
    folder.put(tmp_path / "pickle", "model.PTH")
    folder.put(tmp_path / "pickle", "renamed.safetensors")
    folder.write_text("empty.safetensors", "")
    folder.write_text("step/manifest.json", "{")
    save_weights(folder, "cut.safetensors", {"w": torch.ones(9)}, {})
    with folder.writing("cut.safetensors") as draft:
        draft.write_bytes(folder.read_bytes("cut.safetensors")[:-4])
    for name, message in [
        ("model.PTH", "is a pickle"),
        ("renamed.safetensors", "not a safetensors file"),
        ("empty.safetensors", "damaged"),
        ("cut.safetensors", "damaged"),
        ("step", "damaged"),
        ("missing.safetensors", "Found no weights"),
        ("", "Found no weights"),
    ]:
        with pytest.raises(InputError, match=message):
            load_weights(folder.locate(name))
