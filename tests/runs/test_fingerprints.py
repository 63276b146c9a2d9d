"""Another experiment is told from the same run, and a true resume never is refused."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datafiles import write_image_folder
from PIL import Image, ImageOps
from sklearn.model_selection import KFold, StratifiedKFold
from torch import nn
from torch.utils.data import Dataset, Subset
from torchvision import transforms

from xlatrain.data.fingerprint import data_fingerprint
from xlatrain.data.sources.load import load_data
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data
from xlatrain.runs.fingerprints import (
    differences,
    model_fingerprint,
    require_same,
    schedule_fingerprint,
)

X = torch.randn(600, 3, 8, 8, generator=torch.Generator().manual_seed(0))
Y = torch.arange(600) // 200


def changes(saved, given):
    return list(differences(json.loads(json.dumps(saved)), given))


def of_data(source, **keys):
    return data_fingerprint(load_data(Data(name=source, **keys), 0))


class Augmented(Dataset):
    def __init__(self, draw, inputs=X):
        self.draw, self.inputs = draw, inputs

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        image = self.inputs[index]
        return image.flip(-1) if self.draw() < 0.3 else image, int(Y[index])


@pytest.mark.parametrize("folds", [KFold(10), StratifiedKFold(5)], ids=["plain", "stratified"])
@pytest.mark.parametrize(
    "part",
    [lambda rows: (X[rows], Y[rows]), lambda rows: Subset(Augmented(random.random), rows)],
    ids=["arrays", "augmented"],
)
def test_the_next_fold_differs_with_or_without_its_validation_split(folds, part):
    first, second, *_ = (tuple(map(part, rows)) for rows in folds.split(X, Y))
    assert not changes(of_data(first), of_data(first))
    assert changes(of_data(first), of_data(second))
    assert changes(of_data((first[0], None)), of_data((second[0], None)))


def test_one_corrected_label_and_a_small_column_beside_a_huge_one_differ():
    labels = Y.clone()
    labels[77] = 2
    assert changes(of_data((X, Y)), of_data((X, labels))) == ["a training label differs"]
    table = torch.cat([torch.full((600, 1), 1e9), X[:, 0, 0, :4]], 1)
    assert changes(of_data((table, Y)), of_data((table[:, [0, 2, 1, 3, 4]], Y)))


def test_one_changed_token_differs():
    tokens = (X.flatten(1) * 100).long()
    other = tokens.clone()
    other[77, 5] += 1
    found = changes(of_data((tokens, Y)), of_data((other, Y)))
    assert found == ["column 0 of the training data differs"]


def test_augmentation_with_a_generator_of_its_own_is_the_same_data():
    prints = [of_data(Augmented(np.random.default_rng(seed).random)) for seed in range(10)]
    assert not any(changes(prints[0], other) for other in prints)
    assert any(name.endswith("[1]") for name in prints[0])


def test_other_libraries_may_draw_and_round_otherwise(monkeypatch):
    augmented, plain = of_data(Augmented(random.random)), of_data((X, Y))
    monkeypatch.setattr(torch, "__version__", "3.0")
    assert not changes(augmented, of_data(Augmented(lambda: 1 - random.random())))
    assert not changes(plain, of_data((X + 0.01 * torch.rand_like(X), Y)))


class Files(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(path := self.paths[index]) as image:
            return {"pixels": transforms.ToTensor()(image), "path": str(path)}


def test_moved_files_are_the_same_data_in_any_order_and_cached_or_not():
    write_image_folder("here", size=(20, 30))
    shutil.copytree("here", "there")
    here, there = (sorted(Path(root).rglob("*.png")) for root in ("here", "there"))
    assert not changes(of_data(Files(here)), of_data(Files(there[::-1])))
    keys = {"transform": ImageOps.mirror, "image_size": 16}
    folder = of_data("image_folder", root="here", **keys)
    assert not changes(folder, of_data("image_folder", root="there", cache=True, **keys))
    there[0].write_bytes(there[-1].read_bytes())
    assert changes(folder, of_data("image_folder", root="there", **keys))


def test_a_fingerprint_leaves_the_generators_alone():
    splits, before = load_data(Data(name=Augmented(random.random)), 0), random.getstate()
    data_fingerprint(splits)
    assert random.getstate() == before


def net(forward=lambda self, x: F.relu(x), **settings):
    model = type("Net", (nn.Module,), {"forward": forward})()
    for key, value in settings.items():
        setattr(model, key, value)
    return model


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (nn.Sequential(nn.ReLU()), nn.Sequential(nn.Tanh()), "model.0: ReLU -> Tanh"),
        (nn.Sequential(nn.ReLU()), nn.Sequential(nn.ReLU(), nn.Tanh()), "model's parts: 0 -> 0, 1"),
        (nn.Conv1d(1, 1, 3), nn.Conv1d(1, 1, 3, stride=2), "model.stride: (1,) -> (2,)"),
        (nn.GELU(), nn.GELU("tanh"), "model.approximate: none -> tanh"),
        (net(), net(lambda self, x: x.tanh()), "model's code: relu -> tanh"),
        (net(act=F.gelu), net(act=F.silu), "model.act: gelu -> silu"),
        (net(act="gelu"), net(act="relu"), "model.act: gelu -> relu"),
        (net(residual=True), net(residual=False), "model.residual: True -> False"),
    ],
)
def test_another_structure_is_named(old, new, named):
    assert changes(model_fingerprint(old), model_fingerprint(new)) == [named]


def test_the_same_structure_is_the_same_model(monkeypatch):
    old = net(weights="/old/a.pt", verbose=True, act=nn.ReLU(), block=nn.MultiheadAttention(4, 2))
    new = net(
        lambda self, x: print(x.shape) or torch.relu_(x),
        block=nn.MultiheadAttention(4, 2).eval(),
        act=nn.ReLU(inplace=True),
        weights="/new/a.pt",
        verbose=False,
    )
    saved = model_fingerprint(old)
    assert not changes(saved, model_fingerprint(new))
    monkeypatch.setattr(torch, "__version__", "3.0")
    new.block.out_proj = nn.Linear(4, 4)
    assert not changes(saved, model_fingerprint(new))


def test_another_schedule_is_refused_unless_the_run_is_extended():
    def decay(gamma, steps):
        return {"schedule": schedule_fingerprint({"lr": lambda at: 0.1 * gamma**at}, steps)}

    require_same(decay(0.9, 31), decay(0.9, 31))
    require_same(decay(0.9, 31), decay(0.95, 62))
    require_same({}, decay(0.9, 31))
    with pytest.raises(InputError, match=r"another schedule:\n  lr at step 3: 0\.081 -> 0\.025"):
        require_same(decay(0.9, 31), decay(0.5, 31))
