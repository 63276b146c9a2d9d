"""safetensors files read and written a tensor at a time, against the library; deferred tensors."""
# ruff: noqa: F811

import copy
import os
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from objectstore import folder  # noqa: F401
from safetensors.torch import load_file, save_file
from torch import nn

from xlatrain.errors import InputError
from xlatrain.models.memory import load_all, spill
from xlatrain.runs.checkpoints import Checkpoint, CheckpointStore
from xlatrain.runs.folder import RunFolder
from xlatrain.runs.tensor_files import open_tensors, write_one_by_one
from xlatrain.sharding.deferred import Deferred, NotInMemory, loaded
from xlatrain.sharding.shards import Shards, deferred_shards

DTYPES = [torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.complex64]
FORMS = st.tuples(st.lists(st.integers(0, 3), max_size=3), st.sampled_from(DTYPES))


def assert_same(found, expected):
    found = {name: loaded(tensor) for name, tensor in found.items()}
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def deferred(tensor, reads):
    return Deferred(tensor.shape, tensor.dtype, lambda: reads.append(1) or tensor.clone())


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.dictionaries(st.text("aé/.@", min_size=1), FORMS, max_size=5))
def test_the_library_and_we_read_each_others_files(tmp_path_factory, forms):
    folder = tmp_path_factory.mktemp("files")
    tensors = {name: (9 * torch.rand(shape)).to(dtype) for name, (shape, dtype) in forms.items()}
    write_one_by_one(folder / "ours", tensors, {"a": "é"})
    assert_same(load_file(folder / "ours"), tensors)
    save_file(tensors, folder / "theirs", {"a": "é"})
    found, metadata = open_tensors(RunFolder(str(folder)), "theirs")
    assert_same(found, tensors)
    assert metadata == {"a": "é"}


@pytest.mark.parametrize("kept", [0, 5, 20, -1])
def test_a_file_that_is_cut_short_is_refused_as_it_is_opened(kept):
    save_file({"w": torch.ones(9)}, "file")
    Path("file").write_bytes(Path("file").read_bytes()[:kept])
    with pytest.raises(ValueError, match="cut short"):
        open_tensors(RunFolder("."), "file")


def test_a_file_that_changes_before_it_is_read_is_refused():
    save_file({"w": torch.ones(9)}, "file")
    os.utime("file", (1, 1))
    tensors, _ = open_tensors(RunFolder("."), "file")
    save_file({"w": torch.zeros(9)}, "file")
    with pytest.raises(InputError, match="changed while the run was reading it"):
        loaded(tensors["w"])


def test_a_checkpoint_goes_from_deferred_shards_to_deferred_tensors(folder):
    whole, corners = torch.arange(35.0).view(7, 5), [(0, 0), (3, 0), (6, 0), (9, 0)]
    held = {corner: whole[corner[0] :][:3] for corner in corners[:3]}
    shards = deferred_shards(
        whole, (3, 5), corners, lambda: Shards((7, 5), whole.dtype, (3, 5), held)
    )
    CheckpointStore(folder, 1).save(Checkpoint(1, {"split": shards, "count": torch.tensor(3)}, {}))
    found = CheckpointStore(folder, 1, deferred=True).latest(print).tensors
    assert isinstance(found["split"], Deferred)
    assert_same(found, {"split": whole, "count": torch.tensor(3)})


def test_rearranging_and_rounding_read_nothing_and_give_pytorchs_values():
    def rearranged(x):
        first, second = x.float().t().chunk(2)
        return torch.stack([second, first])[:, 1:].bfloat16().float().contiguous()

    values, reads = torch.randn(3, 4, dtype=torch.float16), []
    found = rearranged(copy.deepcopy(deferred(values, reads)))
    assert isinstance(found, Deferred) and reads == []
    assert loaded(found).equal(rearranged(values))
    assert (found + 1).equal(rearranged(values) + 1)


def test_a_deferred_parameter_takes_new_values_and_no_view_of_it_does():
    layer, new = nn.Linear(4, 3, bias=False), torch.randn(3, 4)
    layer.weight = nn.Parameter(deferred(torch.zeros(3, 4), []))
    layer.load_state_dict({"weight": new})
    with pytest.raises(NotInMemory):
        layer.weight.data[0].zero_()
    load_all(layer)
    assert type(layer.weight) is nn.Parameter and layer.weight.equal(new)


def test_spilled_weights_keep_their_values_and_their_ties():
    model = nn.Sequential(nn.Embedding(600, 500), nn.Linear(500, 600), nn.Linear(600, 700))
    model[1].weight = model[0].weight
    expected = copy.deepcopy(model).state_dict()
    spill(model)
    assert [isinstance(w, Deferred) for w in model.parameters()] == [True, False, True, False]
    assert model[1].weight is model[0].weight
    assert_same(model.state_dict(), expected)
