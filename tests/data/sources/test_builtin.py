"""The built-in data sets, from files that are already there."""

import gzip
import os
import pickle

import numpy as np
import pytest
import torch
from datafiles import idx_bytes, serve, write_cifar, write_idx
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from torchvision import datasets, transforms

from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.vision.mnist import read_idx
from xlatrain.data.splits import Arrays
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data


@pytest.fixture
def load(tmp_path):
    """Loads from tmp_path. A lookup that goes wrong asks an empty mirror, not the real host."""
    with serve(tmp_path / "empty") as server:
        yield lambda name, **keys: load_data(
            Data(name=name, root=str(tmp_path), url=server.url, **keys), seed=0
        )
        assert not server.requests


def assert_holds(splits, expected):
    for split, (images, labels) in zip((splits.train, splits.val), expected, strict=True):
        assert type(split) is Arrays
        torch.testing.assert_close(split.columns, (torch.tensor(images), torch.tensor(labels)))


def digits(seed=0, notice=print, **keys):
    return load_data(Data(name="digits", **keys), seed, notice=notice)


def test_digits_has_a_fixed_split_and_standard_pixels():
    splits = digits()
    assert (len(splits.train), len(splits.val)) == (1438, 359)
    assert (splits.input_shape, splits.num_classes) == ((1, 8, 8), 10)
    torch.testing.assert_close(splits.val.columns, digits(seed=1).val.columns)
    images, _ = splits.prepare(splits.train.columns, False)
    assert (images.mean(), images.std()) == pytest.approx((0, 1), abs=0.01)


def test_val_fraction_follows_the_seed():
    first, second = digits(0, val_fraction=0.1).val, digits(1, val_fraction=0.1).val
    assert len(first) == len(second) == 180
    assert not torch.equal(first.columns[1], second.columns[1])


@pytest.mark.parametrize("gz", [True, False])
@pytest.mark.parametrize(
    ("name", "folder"),
    [("mnist", ""), ("mnist", "MNIST/raw"), ("fashion_mnist", "FashionMNIST/raw")],
)
def test_idx_layouts(tmp_path, load, name, folder, gz):
    expected = write_idx(tmp_path / folder, gz=gz)
    before = sorted(tmp_path.rglob("*"))
    assert_holds(load(name), expected)
    assert sorted(tmp_path.rglob("*")) == before


def test_idx_files_read_as_torchvision_reads_them(tmp_path, load):
    write_idx(tmp_path / "MNIST/raw", gz=False)
    assert torch.equal(load("mnist").train.columns[0][:, 0], datasets.MNIST(tmp_path).data)


def test_idx_files_as_browsers_and_unzippers_name_them(tmp_path, load):
    expected = write_idx(tmp_path, gz=False)
    for path in list(tmp_path.iterdir()):
        path.rename(tmp_path / f"{path.name.replace('-idx', '.idx')}.gz")
    assert_holds(load("mnist"), expected)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(array=arrays(np.uint8, array_shapes()))
def test_idx_round_trip(tmp_path_factory, array):
    path = tmp_path_factory.mktemp("idx") / "file"
    path.write_bytes(gzip.compress(idx_bytes(array)))
    assert np.array_equal(read_idx(path), array)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "train-labels.* not a whole IDX"),
        (b"<html>Not found</html>", "wrong header"),
        (idx_bytes(np.zeros(64))[:-1], "length"),
        (gzip.compress(idx_bytes(np.zeros(64)))[:-6], "not a whole IDX"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "limit"),
        (idx_bytes(np.zeros(63)), "64 images and 63 labels"),
        (idx_bytes(np.full(64, 10)), "10 classes"),
    ],
    ids=range(7),
)
def test_bad_idx_files(tmp_path, load, contents, message):
    write_idx(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        load("mnist")


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_versions(tmp_path, load, classes, binary, packed):
    expected = write_cifar(tmp_path, classes, binary=binary, packed=packed)
    splits = load(f"cifar{classes}", image_size=40)
    assert_holds(splits, expected)
    assert splits.classes == [f"class{label}" for label in range(classes)]
    assert (splits.input_shape, splits.num_classes) == ((3, 40, 40), classes)


def test_a_cifar_pickle_runs_no_code(tmp_path, load):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_cifar(tmp_path, packed=False)
    (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(InputError, match=r"would call .*mkdir"):
        load("cifar10")
    assert not (tmp_path / "made").exists()


def test_options_that_would_do_nothing_are_refused(load):
    with pytest.raises(InputError, match="the data has test"):
        load("cifar10", val_split="val")
    with pytest.raises(InputError, match=r"data\.args"):
        load("mnist", args={"download": True})
    with pytest.raises(InputError, match="cifar10"):
        load("cifr10")
    with pytest.raises(InputError, match=r"3 values.* 1 channel"):
        digits(normalize={"mean": [0, 0, 0], "std": [1, 1, 1]})


def test_a_float_transform_is_taken_as_it_is_in_both_splits():
    plain, splits = digits(), digits(transform=transforms.ToTensor())
    assert splits.prepare is None
    torch.testing.assert_close(splits.train[3][0], plain.train[3][0] / 255)
    torch.testing.assert_close(splits.val[3][0], plain.val[3][0] / 255)


def test_a_transform_can_tell_the_splits_apart():
    def invert(image, training):
        return image.point(lambda value: 255 - value) if training else image

    notices = []
    plain, splits = digits(), digits(transform=invert, image_size=32, notice=notices.append)
    assert torch.equal(splits.train[5][0], 255 - plain.train[5][0])
    assert torch.equal(splits.val[5][0], plain.val[5][0])
    assert splits.input_shape == (1, 32, 32)
    assert not notices


def test_random_validation_is_pointed_out():
    notices = []
    digits(transform=transforms.RandomHorizontalFlip(), notice=notices.append)
    assert "validation examples too" in notices[0]


def test_a_transform_cannot_scale_only_one_split():
    def uneven(image, training):
        return transforms.ToTensor()(image) if training else image

    with pytest.raises(InputError, match="same kind"):
        digits(transform=uneven)
