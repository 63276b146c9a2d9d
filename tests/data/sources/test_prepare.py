"""The device's image transforms, against torchvision."""

import os
import pickle
import subprocess
import sys
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import functional

from xlatrain.data.sources.vision.prepare import PrepareImages
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Normalize

STATISTICS = Normalize(mean=[0.2, 0.4, 0.6], std=[0.5, 0.25, 2.0])


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(5, 40), st.integers(5, 40), st.integers(2, 50))  # torch errs at a width of 1.
def test_resize_and_normalize(height, width, size):
    images = noise(2, 3, height, width)
    expected = functional.center_crop(functional.resize(images / 255, [size]), [size])
    expected = functional.normalize(expected, STATISTICS.mean, STATISTICS.std)
    prepare = pickle.loads(pickle.dumps(PrepareImages(size, 0.2, True, STATISTICS)))
    torch.testing.assert_close(prepare(images, False), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("side", [8, 5, 20])
def test_every_crop_and_flip_is_drawn_and_nothing_else(side):
    image = noise(1, 3, side, side)
    padded = functional.pad(functional.resize(image / 255, [8]), [2])
    crops = torch.cat([padded[..., y : y + 8, x : x + 8] for y, x in product(range(5), repeat=2)])
    allowed = functional.normalize(
        torch.cat([crops, crops.flip(-1)]), STATISTICS.mean, STATISTICS.std
    )
    torch.manual_seed(0)
    drawn = PrepareImages(8, 0.25, True, STATISTICS)(image.expand(2000, -1, -1, -1), True)
    nearest = torch.cdist(drawn.flatten(1), allowed.flatten(1), p=float("inf")).min(1)
    assert nearest.values.max() < 1e-4
    counts = nearest.indices.bincount(minlength=50)
    assert counts.min() > 15 and counts.max() < 70


def test_only_the_first_tensor_changes_and_floats_keep_their_scale():
    batch = {"pixels": torch.full((2, 1, 6, 6), 3.0), "label": torch.tensor([1, 2])}
    expected = {"pixels": torch.full((2, 1, 9, 9), 3.0), "label": batch["label"]}
    torch.testing.assert_close(PrepareImages(size=9)(batch, True), expected)


def test_normalizing_alone_costs_one_multiply_add():
    operations, images = [], noise(2, 1, 28, 28)

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs):
            operations.append(function.overloadpacket.__name__)
            return function(*args, **kwargs)

    with Record():
        PrepareImages(28, normalize=Normalize(mean=[0.3], std=[0.4]))(images, True)
    assert operations == ["_to_copy", "mul", "add"]


@pytest.mark.parametrize("shape", [(2, 32, 32, 3), (2, 28, 28), (2, 784)])
def test_other_layouts_are_refused(shape):
    with pytest.raises(InputError, match="channels, height, width"):
        PrepareImages(flip=True)(noise(*shape), True)


def test_prepare_and_the_small_nets_lower_to_xla():
    script = """
import torch, torch_xla
from torch_xla.debug import metrics
from xlatrain.data.sources.vision.prepare import PrepareImages
from xlatrain.models.building import build_model
from xlatrain.recipe.schema import Model, Normalize

prepare = PrepareImages(12, 0.2, True, Normalize(mean=[0.2, 0.4, 0.6], std=[0.5]))
images = torch.randint(256, (4, 3, 7, 9), dtype=torch.uint8)
device = torch_xla.device()
first, second, plain = (prepare(images.to(device), mode) for mode in (True, True, False))
for name in ("mlp", "cnn"):
    model = build_model(Model(name=name), (3, 12, 12), 10).to(device)
    model(first).sum().backward()
    torch_xla.sync()
assert not metrics.executed_fallback_ops(), metrics.executed_fallback_ops()
assert "TransferFromDeviceTime" not in metrics.metric_names()
assert not torch.equal(first.cpu(), second.cpu())
torch.testing.assert_close(plain.cpu(), prepare(images, False))
"""
    environment = os.environ | {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
