"""A test split is scored, and decides nothing unless the recipe names it as validation."""

import shutil
from pathlib import Path

import datasets
import numpy as np
import optuna
import pytest
from datafiles import write_idx, write_image_folder
from harness import summary
from reference import blobs, small_net

from xlatrain import InputError, Trainer
from xlatrain.data.sources.load import load_data
from xlatrain.recipe.schema import Data
from xlatrain.runs.checkpoints import CheckpointStore
from xlatrain.runs.folder import RunFolder


def folder(name="test"):
    write_image_folder("images", train=12, val=6, size=(8, 8))
    Path("images/val").rename(f"images/{name}")
    return {"name": "image_folder", "root": "images", "image_size": 8}


def mnist():
    write_idx(Path("idx"), train=12, val=6)
    return {"name": "mnist", "root": "idx"}


def dataset_dict():
    rows = datasets.Dataset.from_dict({"x": [[0.5]] * 18, "label": [0, 1] * 9})
    return {"name": rows.train_test_split(6, seed=0)}


def fit(data, **keys):
    return Trainer(model="mlp", data=data, batch_size=4, output_dir="run", **keys).fit()


@pytest.mark.parametrize("source", [folder, lambda: folder("Testing"), mnist, dataset_dict])
def test_each_source_tells_a_test_split_from_validation_data(source):
    keys = source()
    name = "testing" if Path("images/Testing").exists() else "test"
    plain, named, held = (
        load_data(Data(**keys, **more), 0) for more in ({}, {"val_split": name}, {"folds": 3})
    )
    assert name in plain.test_split.lower() and len(plain.val) == 6
    assert named.test_split is None and len(named.val) == 6
    assert held.test_split is None and (len(held.train), len(held.val)) == (8, 4)
    with pytest.raises(InputError, match=f"(?i)'dev', but .* has {name}"):
        load_data(Data(**keys, val_split="dev"), 0)


def test_a_validation_folder_comes_first_and_held_out_ids_are_of_training_images():
    keys = folder()
    held = load_data(Data(**keys, val_fraction=0.5), 0)
    assert [f"{name}.png" for name in held.val_ids] == [n.decode() for n in held.val.names]
    shutil.copytree("images/train", "images/val")
    assert load_data(Data(**keys), 0).test_split is None
    assert len(load_data(Data(**keys, val_split="test"), 0).val) == 6


def test_a_pair_of_ones_own_has_no_split_to_name():
    with pytest.raises(InputError, match="no named split"):
        Trainer(model=small_net(), data={"name": blobs(64), "val_split": "test"}).fit()


def test_it_chooses_no_checkpoint_and_prunes_nothing(capsys):
    def prune(record):
        if record.get("val_loss", 0) > 0:
            raise optuna.TrialPruned

    def stop_at_step_9(record):
        return record["step"] == 9

    result = fit(folder(), epochs=4, callbacks=[prune, stop_at_step_9], eval={"keep_outputs": True})

    printed, facts = capsys.readouterr().out, summary("run")
    assert "score the folder test/" in printed and "may not stop the run" in printed
    assert (facts["status"], facts["steps"], facts["best_step"]) == ("finished", 9, None)
    assert facts["test_split"] == "the folder test/" and "val_accuracy" in result.metrics
    assert result.best_model is result.model and np.load("run/val_outputs.npz")["step"] == 9


@pytest.mark.parametrize(
    "keys",
    [{"early_stopping": True}, pytest.param({"schedule": "plateau"}, marks=pytest.mark.slow)],
)
def test_what_needs_a_score_is_refused_before_training(keys):
    with pytest.raises(InputError, match=r"only the folder test/.*data\.val_split"):
        fit(folder(), **keys)


def test_a_stored_run_that_it_has_steered_goes_on_as_it_began(capsys):
    data, keys = folder(), {"early_stopping": {"patience": 9}}
    fit(data | {"val_split": "test"}, **keys)
    assert summary("run")["best_step"] == 3
    store = CheckpointStore(RunFolder("run"), 1)
    stored = store.latest(pytest.fail)
    del stored.meta["validation_decides"], stored.meta["recipe"]["data"]["val_split"]
    store.save(stored)

    history = fit(data, epochs=3, **keys).history
    assert "began with that as its validation data" in capsys.readouterr().out
    assert summary("run")["best_step"] == min(history, key=lambda r: r["val_loss"])["step"]
