"""Data that users pass as Python objects."""

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from xlatrain.data.sources import load_data
from xlatrain.data.splits import Arrays
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data

X, Y = torch.arange(30.0).view(10, 3), torch.arange(10) % 4
PLAIN = TensorDataset(X, Y)


class Doubled(TensorDataset):
    classes = ("a", "b", "c", "d", "e")

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return 2 * inputs, label


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def load(source, seed=0, notice=print, **keys):
    return load_data(Data(name=source, **keys), seed, notice=notice)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "source",
    [
        (X, Y),
        ((X, Y), None),
        (X.double().numpy(), Y.int().numpy()),
        (X.numpy().astype(">f8"), Y.numpy().astype(">u2")),
        (X.flip(0).numpy()[::-1], read_only(Y.numpy().copy())),
        PLAIN,
        Subset(Subset(TensorDataset(X.flip(0), Y.flip(0)), range(10)), list(range(9, -1, -1))),
        DataLoader(PLAIN, batch_size=3, shuffle=True),
        [(x.numpy(), int(y)) for x, y in PLAIN],
        lambda: (X, Y),
    ],
)
def test_every_spelling_gives_the_same_arrays(source):
    splits = load(source)
    assert type(splits.train) is Arrays
    torch.testing.assert_close(splits.train.columns, (X, Y))
    assert (splits.val, splits.prepare, splits.collate) == (None, None, None)
    assert (splits.input_shape, splits.num_classes) == ((3,), 4)


@pytest.mark.parametrize(
    "source",
    [
        ((X[:7], Y[:7]), (X[7:], Y[7:])),
        ({"x": X[:7], "label": Y[:7]}, {"x": X[7:], "label": Y[7:]}),
        random_split(PLAIN, [7, 3]),
        (DataLoader(Subset(PLAIN, range(7))), list(PLAIN)[7:]),
    ],
)
def test_pairs(source):
    splits = load(source)
    assert (len(splits.train), len(splits.val), splits.num_classes) == (7, 3, 4)


def test_a_function_is_named_and_given_args():
    splits = load("datafiles:examples", args={"count": 9, "shape": (1, 6, 6), "classes": 3})
    assert (len(splits.train), splits.input_shape, splits.num_classes) == (9, (1, 6, 6), 3)


def test_data_sets_with_code_of_their_own_are_kept():
    doubled, stream = Subset(Doubled(X, Y), [3]), Stream()
    splits = load(doubled)
    assert splits.train is doubled
    assert (splits.classes, splits.num_classes) == (list("abcde"), 5)
    assert load(stream).train is stream


@pytest.mark.parametrize("source", [PLAIN, Doubled(X / 2, Y)])
def test_val_fraction_uses_each_example_once(source):
    splits = load(source, val_fraction=0.3)
    train, val = ([s[i][0][0].item() for i in range(len(s))] for s in (splits.train, splits.val))
    assert len(val) == 3
    assert sorted(train + val) == X[:, 0].tolist()
    assert isinstance(splits.train, Arrays) == (source is PLAIN)


def test_a_collate_fn_sees_single_examples():
    notices = []
    splits = load(DataLoader(PLAIN, collate_fn=list), notice=notices.append)
    assert splits.collate is list
    assert not isinstance(splits.train, Arrays)
    assert "batch_size" in notices[0]
    ragged = [torch.ones(length) for length in (1, 2, 3)]
    assert load(ragged, collate_fn="torch.nn.utils.rnn:pad_sequence").train is ragged


def test_image_options_apply_only_when_set():
    images = torch.full((10, 1, 6, 6), 51, dtype=torch.uint8)
    assert load((images, Y)).prepare is None
    splits = load((images, Y), image_size=12, normalize={"mean": [0.1], "std": [0.5]})
    assert splits.input_shape == (1, 12, 12)
    expected = (torch.full((10, 1, 12, 12), 0.2), Y)
    torch.testing.assert_close(splits.prepare(splits.train.columns, True), expected)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ((X, Y[:9]), {}, r"\(10, 3\), \(9,\)"),
        ([X, Y], {}, "columns or examples"),
        ([X[:7], X[7:], Y[:7], Y[7:]], {}, "columns or examples"),
        ((X, Y.tolist()), {}, "inputs and labels"),
        ((X.tolist(), Y.tolist()), {}, "inputs and labels"),
        ((X.tolist(), ["cat"] * 10), {}, "inputs and labels"),
        ((X, np.array(["cat"] * 10)), {}, "numbers"),
        ([torch.ones(2), torch.ones(2), torch.ones(5)], {}, r"example 2 has \[\(5,\)\]"),
        (((X, Y), (X,)), {}, "laid out"),
        (((X, Y), (X[:0], Y[:0])), {}, "no examples"),
        ([], {}, "no examples"),
        ((PLAIN, PLAIN, PLAIN), {}, "cannot train on"),
        (lambda: None, {}, "cannot train on"),
        (DataLoader(PLAIN, sampler=WeightedRandomSampler([1] * 10, 10)), {}, "WeightedRandom"),
        (DataLoader(PLAIN, batch_sampler=[[0]]), {}, "batch_sampler"),
        ((PLAIN, PLAIN), {"val_fraction": 0.1}, "own validation split"),
        (PLAIN, {"val_fraction": 0.01}, "leaves 0"),
        (Stream(), {"val_fraction": 0.1}, "iterable"),
        (PLAIN, {"flip": True}, r"shape \(3,\)"),
        (PLAIN, {"transform": abs}, "built-in"),
    ],
)
def test_refusals(source, keys, message):
    with pytest.raises(InputError, match=message):
        load(source, **keys)
