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
    default_collate,
    random_split,
)
from torchvision.transforms import v2

from xlatrain.data.loading.batches import EVALUATION_EPOCH, Fetcher
from xlatrain.data.loading.table import as_table, belongs_on_device, take
from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.predicting import load_inputs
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
    assert splits.collate.train is list
    assert not isinstance(splits.train, Arrays)
    assert "batch_size" in notices[0]
    ragged = [torch.ones(length) for length in (1, 2, 3)]
    assert load(ragged, collate_fn="torch.nn.utils.rnn:pad_sequence").train is ragged


PICTURES = TensorDataset(torch.arange(640.0).view(10, 1, 8, 8), Y)


def cutmix(examples):
    return v2.CutMix(num_classes=4)(*default_collate(examples))


def cutmix_in_training(examples, training):
    return cutmix(examples) if training else default_collate(examples)


def first_batch(data, collate, epoch):
    batch = Fetcher(data, collate, seed=0)[epoch, [0, 1, 2, 3]]
    return batch.skeleton.fill(batch.tensors)["examples"]


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ((DataLoader(PICTURES, collate_fn=cutmix), DataLoader(PICTURES)), {}),
        ((PICTURES, PICTURES), {"collate_fn": cutmix_in_training}),
        ((DataLoader(PICTURES, collate_fn=cutmix_in_training), PICTURES), {}),
    ],
)
def test_only_training_is_mixed(source, keys):
    notices = []
    splits = load(source, notice=notices.append, **keys)
    inputs = load_inputs(PICTURES, Data(name=source, **keys), splits, notices.append)
    assert first_batch(splits.train, splits.collate, 0)[1].shape == (4, 4)
    for data, collate in ((splits.val, splits.collate), (inputs.train, inputs.collate)):
        torch.testing.assert_close(first_batch(data, collate, EVALUATION_EPOCH), PICTURES[:4])
    assert not any("random" in notice for notice in notices)


def test_a_collate_fn_that_mixes_everything_is_pointed_out():
    notices, section = [], Data(name=(PICTURES, PICTURES), collate_fn=cutmix)
    splits = load_data(section, 0, notice=notices.append)
    load_inputs(PICTURES, section, splits, notices.append)
    assert "collate_fn draws random numbers in validation" in notices[0]
    assert "collate_fn draws random numbers in prediction" in notices[1]
    with pytest.raises(InputError, match="other parts than the training examples"):
        load_inputs(PICTURES.tensors[0], section, splits, print)


def test_predictions_are_collated_as_validation_was():
    def halved(examples):
        inputs, labels = default_collate(examples)
        return inputs / 2, labels

    section = Data(name=(DataLoader(PLAIN, collate_fn=list), DataLoader(PLAIN, collate_fn=halved)))
    splits = load_data(section, 0)
    inputs = load_inputs(PLAIN, section, splits, print)
    assert first_batch(inputs.train, inputs.collate, EVALUATION_EPOCH)[0].equal(X[:4] / 2)
    assert load_inputs(X, section, splits, print).collate is None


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
        (
            DataLoader(PLAIN, sampler=WeightedRandomSampler([1] * 10, 10, replacement=False)),
            {},
            "WeightedRandom",
        ),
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


@pytest.mark.parametrize(
    ("shape", "held"),
    [((), ()), ((10,), (10,)), ((100,), (128,)), ((1, 28, 28), (896,)), ((3, 32, 32), (3072,))],
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.float32])
def test_a_tpus_table_has_rows_of_whole_lanes_and_gives_the_same_examples(shape, held, dtype):
    examples, indices = torch.randint(3, (5, *shape)).to(dtype), torch.tensor([4, 0, 4])
    table = as_table(Arrays({"x": examples}), for_tpu=True)
    assert table.columns[0].shape[1:] == held
    torch.testing.assert_close(take(table, indices), {"x": examples[indices]}, atol=0, rtol=0)


def test_cpu_devices_keep_no_large_copies_of_the_data():
    small, large = (Arrays(torch.zeros(1).expand(rows)) for rows in (10**6, 10**8))
    assert belongs_on_device(small, "auto", 8) and belongs_on_device(large, "auto", 1)
    assert belongs_on_device(large, True, 8) and not belongs_on_device(large, "auto", 8)
