"""A resumed run is the run that was never stopped."""

import json
import random
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
import torch.nn.functional as F
import yaml
from datafiles import write_image_folder
from harness import records, summary, weights, xlatrain
from objectstore import object_store
from reference import assert_same_weights, blobs, small_net, train
from runtimes import installed_backends
from safetensors.torch import load_file

from xlatrain import InputError, Trainer

STORED = Path(__file__).parents[2] / "stored"
RECIPE = """
model: {name: cnn, args: {widths: [4], dropout: 0.3}}
data: {name: image_folder, root: images, image_size: 8, crop: 0.2, flip: true,
       transform: "host:jitter"}
optimizer: {name: adamw, lr: 0.01}
schedule: cosine
epochs: 3
global_batch_size: 8
log_every: 3
checkpoint: {every_steps: 7, keep: 5}
"""
HOST = """
import os, random
import numpy as np

def jitter(image, training):
    if training:
        with open(os.environ["READS"], "a") as reads:
            reads.write(".")
        return image.rotate(random.uniform(-20, 20) + np.random.uniform(-20, 20))
    return image
"""


def measured(history):
    """Without what depends on the machine."""
    endings = ("_per_second", "_seconds", "_bytes", "_share")
    return [{k: v for k, v in record.items() if not k.endswith(endings)} for record in history]


@pytest.fixture(scope="module")
def whole(where, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resuming")
    write_image_folder(folder / "images", train=42, val=6)
    (folder / "recipe.yaml").write_text(RECIPE + yaml.dump(where))
    (folder / "host.py").write_text(HOST)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("READS", str(folder / "reads"))
        xlatrain("recipe.yaml", "output_dir=whole", cwd=folder)
        yield folder


def cut_back(whole, name, step):
    """A copy of the run as a kill just after `step` would have left it, and more records."""
    run = Path(shutil.copytree(whole / "whole", whole / name))
    for checkpoint in (run / "checkpoints").iterdir():
        if int(checkpoint.name.split("-")[1]) > step:
            shutil.rmtree(checkpoint)
    (run / "model.safetensors").unlink()
    return run


@pytest.mark.xdist_group("resuming")
def test_resuming_mid_epoch_is_bit_identical_and_skips_what_was_read(whole):
    run = cut_back(whole, "resumed", 7)
    (whole / "reads").write_text("")
    xlatrain("recipe.yaml", "output_dir=resumed", "num_workers=0", cwd=whole)

    assert summary(run)["resumed_from_step"] == 7
    torch.testing.assert_close(weights(run), weights(whole / "whole"), atol=0, rtol=0)
    assert measured(records(run)) == measured(records(whole / "whole"))
    assert summary(run)["metrics"] == summary(whole / "whole")["metrics"]
    # Eight steps of eight, and each process's look at a few examples, but not the first seven.
    assert 64 <= len((whole / "reads").read_text()) < 64 + 7 * 8


@pytest.mark.xdist_group("resuming")
def test_another_recipe_is_refused_and_the_run_is_untouched(whole):
    def contents():
        files = (path for path in (whole / "whole").rglob("[!.]*") if path.is_file())
        return {path: path.read_bytes() for path in files}

    before = contents()
    keys = "output_dir=whole", "optimizer.lr=0.02", "seed=1", "log_every=1"
    printed = xlatrain("recipe.yaml", *keys, cwd=whole, status=2)

    assert "optimizer.lr: 0.01 -> 0.02" in printed and "seed: 42 -> 1" in printed
    assert "log_every" not in printed
    assert contents() == before


@pytest.mark.xdist_group("resuming")
@pytest.mark.parametrize(
    "words", [("eval", "copy"), ("recipe.yaml", "output_dir=copy")], ids=" ".join
)
def test_class_folders_that_would_be_numbered_anew_are_refused(whole, words):
    shutil.copytree(whole, ".", dirs_exist_ok=True)
    Path("whole").rename("copy")
    for split in Path("images").iterdir():
        (split / "cat").rename(split / "kitten")
    assert "number 0 is 'cat'" in xlatrain(*words, "data.root=images", status=2)


@pytest.mark.slow
def test_a_run_in_an_object_store_is_extended_on_another_core_count(capsys):
    model, data = small_net(), blobs(330)
    keys = {"model": model, "data": data, "optimizer": {"lr": 0.02}, "global_batch_size": 32}
    with object_store() as store:
        Trainer(**keys, cores=8, max_steps=13, output_dir=store.url).fit()
        result = Trainer(**keys, cores=2, max_steps=24, output_dir=store.url).fit()
        with fsspec.open(f"{store.url}/metrics.jsonl") as lines:
            assert [json.loads(line)["step"] for line in lines] == [13, 20, 24]

    assert result.run_dir == store.url
    assert "Extending the run from 13 to 24 steps" in capsys.readouterr().out
    expected, _ = train(model, data, 24, 32, lambda params: torch.optim.Adam(params, lr=0.02))
    assert_same_weights(result.model, expected)


@pytest.mark.slow
def test_a_changed_python_object_is_refused():
    keys = {"data": blobs(64), "output_dir": "run"}
    Trainer(model=small_net(torch.nn.Dropout(0.1)), **keys).fit()
    with pytest.raises(InputError, match=r"model\.1\.p: 0\.1 -> 0\.5"):
        Trainer(model=small_net(torch.nn.Dropout(0.5)), **keys).fit()


@pytest.mark.slow
def test_a_stream_resumes_from_a_checkpoint_that_time_asked_for():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for _ in range(40):
                yield torch.randn(6), random.randrange(3)

    trainer = Trainer(
        model=small_net(),
        data=Stream(),
        epochs=2,
        batch_size=4,
        cores=2,
        steps_per_execution=1,
        checkpoint={"every_steps": None, "every_minutes": 1e-6, "keep": 10},
        output_dir="run",
    )
    whole = trainer.fit()
    saved = sorted(Path("run/checkpoints").iterdir())
    assert len(saved) == 10
    for checkpoint in saved[7:]:
        shutil.rmtree(checkpoint)

    assert_same_weights(trainer.fit().model, whole.model, tolerance=0)
    assert summary("run")["resumed_from_step"] == 7


@pytest.mark.parametrize(
    ("seconds", "every_steps", "saved"),
    [
        (1e9, "auto", [1100]),
        (0, "auto", [500, 1000, 1100]),
        pytest.param(1e9, 500, [500, 1000, 1100], marks=pytest.mark.slow),
    ],
)
def test_only_the_default_skips_checkpoints_that_come_too_fast(seconds, every_steps, saved):
    def data():
        from xlatrain.training.checkpoint.timer import SaveTimer

        SaveTimer._AUTO_SECONDS, SaveTimer._AUTO_RATIO = seconds, 0  # On a machine of any speed.
        return blobs(4096)

    checkpoint = {"every_steps": every_steps, "background": False}
    keys = {"batch_size": 2, "max_steps": 1100, "cores": 2, "output_dir": "run"}
    Trainer(model=torch.nn.Linear(6, 3), data=data, checkpoint=checkpoint, **keys).fit()
    assert sorted(int(path.name[5:]) for path in Path("run/checkpoints").iterdir()) == saved


@pytest.mark.parametrize("name", ["format-1", "format-1-sharded"])
def test_a_stored_run_of_format_1_resumes(name):
    """Never regenerate a folder: it stands for every run that users have kept."""
    shutil.copytree(STORED / name / "run", "run")
    printed = xlatrain("run/recipe.yaml", "output_dir=run")

    assert "Resuming from step 8" in printed
    assert [record["step"] for record in records("run")] == [5, 10, 12]
    torch.testing.assert_close(weights("run"), weights(STORED / name), atol=1e-5, rtol=0)


def test_a_stored_run_of_format_2_resumes():
    shutil.copytree(STORED / "format-2", ".", dirs_exist_ok=True)
    assert "Resuming from step 260" in xlatrain("recipe.yaml", "output_dir=run")

    assert [record["step"] for record in records("run")] == list(range(1, 271))
    torch.testing.assert_close(weights("run"), weights(STORED / "format-2"), atol=1e-5, rtol=0)


def test_a_stored_adapter_run_of_format_3_resumes():
    shutil.copytree(STORED / "format-3", ".", dirs_exist_ok=True)
    assert "Resuming from step 4" in xlatrain("recipe.yaml", "output_dir=run")

    assert [record["step"] for record in records("run")] == [2, 4, 6]
    found, expected = (load_file(f"{f}/adapter_model.safetensors") for f in ("run", "."))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_the_next_fold_or_another_model_or_schedule_is_refused_by_name():
    inputs, labels = blobs(64)

    def fit(start=0, activation=torch.nn.ReLU, gamma=0.9):
        return Trainer(
            model=torch.nn.Sequential(torch.nn.Linear(6, 3), activation()),
            data=(inputs[start:][:32], labels[start:][:32]),
            schedule=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma),
            batch_size=8,
            output_dir="run",
        ).fit()

    first = fit()
    for change, named in [
        ({"start": 32}, "other data:\n  training example 0"),
        ({"activation": torch.nn.Tanh}, "another model:\n  model.1: ReLU -> Tanh"),
        ({"gamma": 0.5}, "another schedule:\n  optimizer's lr at step 2: 0.0009 -> 0.0005"),
    ]:
        with pytest.raises(InputError, match=named):
            fit(**change)
    assert_same_weights(fit().model, first.model, tolerance=0)


def test_an_edited_loss_resumes_only_on_purpose():
    x, y = blobs(32)

    def fit(loss, epochs, edited_code="refuse"):
        loss.__qualname__ = "loss"
        return Trainer(
            model=small_net(),
            data=((x, y), (x, y)),
            loss=loss,
            optimizer={"name": "sgd", "lr": 0.01},
            schedule={"name": "plateau", "patience": 0},
            early_stopping={"patience": 1},
            checkpoint={"edited_code": edited_code},
            epochs=epochs,
            batch_size=32,
            output_dir="run",
        ).fit()

    def larger(output, target):
        return 5 * F.cross_entropy(output, target)

    fit(lambda output, target: F.cross_entropy(output, target), 1)
    with pytest.raises(InputError, match=r"other code:\n  the code of loss\n.*edited_code"):
        fit(larger, 1)
    with pytest.raises(InputError, match="no step left"):
        fit(larger, 1, "new")
    before = fit(lambda a, b: F.cross_entropy(a, b), 2).model

    # Its larger scores neither stop the run, nor lower the rate, nor lose to the earlier best.
    result = fit(larger, 4, "new")
    optimizer = torch.optim.SGD(before.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        larger(before(x), y).backward()
        optimizer.step()
    assert_same_weights(result.model, before, 1e-6)
    assert result.best_step == 4


def test_a_run_moves_between_back_ends(backend):
    model, data = small_net(), blobs(330)
    keys = {"model": model, "data": data, "optimizer": {"lr": 0.02}, "global_batch_size": 32}
    other = next(name for name in installed_backends() if name != backend)
    Trainer(**keys, backend=other, max_steps=13, output_dir="run").fit()
    result = Trainer(**keys, backend=backend, max_steps=24, output_dir="run").fit()

    assert (summary("run")["backend"], summary("run")["resumed_from_step"]) == (backend, 13)
    expected, _ = train(model, data, 24, 32, lambda params: torch.optim.Adam(params, lr=0.02))
    assert_same_weights(result.model, expected)


def test_a_stored_run_from_torch_xla_goes_on_under_each_back_end(backend):
    shutil.copytree(STORED / "format-1/run", "run")
    keys = f"backend={backend}", "cores=1", "batch_size=8"
    assert "Resuming from step 8" in xlatrain("run/recipe.yaml", "output_dir=run", *keys)
    assert [record["step"] for record in records("run")] == [5, 10, 12]
