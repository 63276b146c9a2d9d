"""Stratified folds, and drawing examples by weight."""

import numpy as np
import pytest
import torch
from datafiles import write_competition
from sklearn.model_selection import StratifiedKFold
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from xlatrain import InputError
from xlatrain.data.loading.sampling import training_indices
from xlatrain.data.sources.load import load_data
from xlatrain.recipe.loading import make_recipe

LABELS = torch.tensor([0] * 80 + [1] * 15 + [2] * 6)
ROWS = torch.arange(101.0)[:, None]


class ByExample(torch.utils.data.Dataset):
    def __len__(self):
        return len(LABELS)

    def __getitem__(self, row):
        return ROWS[row], int(LABELS[row])


def load(name, seed=3, **keys):
    return load_data(make_recipe(model="mlp", data={"name": name, **keys}).data, seed)


def rows_of(split):
    return [int(split[row][0]) for row in range(len(split))]


@pytest.mark.parametrize("data", [(ROWS, LABELS), ByExample()])
def test_folds_are_scikit_learns(data):
    folds = StratifiedKFold(3, shuffle=True, random_state=3).split(ROWS, LABELS)
    for fold, (train, val) in enumerate(folds):
        splits = load(data, folds=3, fold=fold)
        assert rows_of(splits.train) == list(train)
        assert rows_of(splits.val) == list(val) == list(splits.val_ids)


def test_numbers_and_several_classes_are_stratified_too():
    flags = torch.stack([LABELS >= 0, LABELS == 2], 1).float()
    for fold in range(3):
        assert load((ROWS, flags), folds=3, fold=fold).val.columns[1][:, 1].sum() == 2
        held = load((ROWS, ROWS / 2), folds=3, fold=fold).val_ids
        assert set(np.bincount(held * 10 // 101)) <= {3, 4}


@pytest.mark.parametrize("keys", [{}, {"cache": True}, {"transform": lambda image: image}])
def test_the_folds_of_a_table_hold_each_id_once(keys):
    truth = write_competition("input", train=13, test=0)
    keys |= {"root": "input", "labels": "input/train.csv", "sample_weights": "balanced"}
    found = []
    for fold in range(2):
        splits = load("image_folder", folds=2, fold=fold, **keys)
        found += [(n, splits.classes[splits.val[i][1]]) for i, n in enumerate(splits.val_ids)]
        assert splits.sample_weights.sum() == pytest.approx(3)
    assert sorted(found) == sorted(truth.items())


def test_balanced_draws_each_class_as_often_on_any_number_of_cores():
    weights = load(ByExample(), sample_weights="balanced").sample_weights
    epochs = [training_indices(101, epoch, 1, 0, 1, 1, 16, weights) for epoch in range(100)]
    shares = LABELS[torch.cat(epochs).flatten()].bincount() / 9600
    assert shares.tolist() == pytest.approx([1 / 3] * 3, abs=0.02)
    by_core = [training_indices(101, 5, 1, core, 8, 1, 2, weights) for core in range(8)]
    assert torch.stack(by_core, -1).flatten().equal(epochs[5].flatten())


def test_weights_follow_their_examples_through_a_fold():
    weights = ROWS[:, 0] % 2
    sampler = WeightedRandomSampler(weights, 101)
    for splits in (
        load(DataLoader(TensorDataset(ROWS, LABELS), 4, sampler=sampler), folds=2),
        load((ROWS, LABELS), sample_weights=weights.tolist(), val_fraction=0.3),
    ):
        count = len(splits.train)
        drawn = training_indices(count, 0, 1, 0, 1, 1, count, splits.sample_weights).flatten()
        assert (splits.train[drawn][0] % 2 == 1).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sample_weights": [1, 2, 3]}, "not for each class"),
        ({"sample_weights": ROWS[:, 0] - 1}, "example 0 has -1"),
        ({"sample_weights": np.zeros(101)}, "the weight 0"),
        ({"sample_weights": "balance"}, "Did you mean 'balanced'"),
        ({"folds": 2, "fold": 2}, "numbered from 0"),
        ({"fold": 0}, "needs data.folds"),
        ({"folds": 102}, "only 101 examples"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(InputError, match=message):
        load((ROWS, LABELS), **keys)
