"""However the steps are grouped and fed, they are the same steps."""

import pytest
import torch
from harness import summary
from reference import assert_same_weights, blobs, small_net, train
from torch import nn
from torch.utils.data import DataLoader, Dataset

from xlatrain import Trainer

pytestmark = pytest.mark.xdist_group("steps_per_execution")


def fit(folder, data=None, **keys):
    return Trainer(
        model=small_net(nn.BatchNorm1d(16), nn.Dropout(0.3)),
        data=data or (blobs(330), blobs(101, seed=1)),
        optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9},
        schedule="cosine",
        max_steps=23,
        global_batch_size=32,
        log_every=3,
        checkpoint={"every_steps": 9},
        output_dir=folder,
        **keys,
    ).fit()


def from_loaders():
    class OneByOne(Dataset):
        def __init__(self, x, y):
            self.x, self.y = x.double().numpy(), y.tolist()

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            return self.x[index], self.y[index]

    return DataLoader(OneByOne(*blobs(330))), DataLoader(OneByOne(*blobs(101, seed=1)))


@pytest.fixture(scope="module")
def one_by_one(where, tmp_path_factory):
    return fit(tmp_path_factory.mktemp("single"), steps_per_execution=1, **where)


@pytest.mark.parametrize(
    "keys",
    [
        {"steps_per_execution": 4, "data": from_loaders()},
        {"steps_per_execution": 4, "unroll": True},
        {"steps_per_execution": "auto"},
        {"capture": False},
    ],
    ids=["looped from a DataLoader", "unrolled", "auto", "traced"],
)
def test_results_match_single_steps_with_dropout_and_batch_norm(one_by_one, where, keys, tmp_path):
    result = fit(tmp_path, **where, **keys)

    assert_same_weights(result.model, one_by_one.model, tolerance=1e-5)
    assert [r["step"] for r in result.history] == [3, 6, 9, 10, 12, 15, 18, 20, 21, 23]
    for ours, single in zip(result.history, one_by_one.history, strict=True):
        for name in ("train_loss", "train_accuracy", "val_loss", "val_examples", "lr", "epoch"):
            assert ours.get(name) == pytest.approx(single.get(name), abs=1e-5)
    assert summary(tmp_path)["replayed"] == keys.get("capture", True)
    assert torch.tensor(summary(tmp_path)["confusion"]).sum() == 101


def test_a_convolutional_model_run_a_row_at_a_time_matches_plain_pytorch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 3, 6), nn.Flatten())
    sgd, (x, y) = {"name": "sgd", "lr": 0.5}, blobs(101, seed=1)
    keys = {"data": (blobs(330), (x, y)), "batch_size": 16, "cores": 2, "max_steps": 13}
    result = Trainer(model=model, optimizer=sgd, **keys).fit()

    expected, _ = train(model, blobs(330), 13, 32, lambda params: torch.optim.SGD(params, lr=0.5))
    assert_same_weights(result.model, expected)
    loss = nn.functional.cross_entropy(expected(x), y).item()
    assert result.metrics["val_loss"] == pytest.approx(loss, abs=1e-5)
