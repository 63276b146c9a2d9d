"""Jobs that are not image classifiers, each against a closed form."""

import importlib.util

import numpy as np
import pytest
import torch
from harness import RECIPES, records, summary, weights, xlatrain
from reference import blobs, global_batches, small_net
from torch import nn

from xlatrain import InputError, Trainer


def beside_recipes(name):
    spec = importlib.util.spec_from_file_location(name, RECIPES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run(recipe, *overrides):
    xlatrain(RECIPES / recipe, "cores=8", "capture=true", "output_dir=run", *overrides)
    return weights("run")


def test_a_line_agrees_with_the_closed_form():
    fitted = run("line.yaml")

    exact = np.polyfit(*beside_recipes("problems").noisy_line(), deg=1)
    assert [fitted["slope"], fitted["intercept"]] == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize(
    ("rows", "size"),
    [(2048, 500), pytest.param(20480, 10000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])],
)
def test_least_squares_agrees_with_the_normal_equations(rows, size):
    sizes = f"data.args.rows={rows}", f"data.args.size={size}", f"model.args.size={size}"
    fitted = run("least_squares.yaml", *sizes, "max_steps=300" if size < 1000 else "seed=42")

    data = beside_recipes("problems").least_squares(rows, size)
    matrix = data["row"].float()
    factor = torch.linalg.cholesky(matrix.T @ matrix)
    exact = torch.cholesky_solve((matrix.T @ data["value"])[:, None], factor)[:, 0]
    assert (fitted["values"] - exact).norm() / exact.norm() < 2e-3


def test_a_batch_that_does_not_divide_is_refused():
    with pytest.raises(InputError, match="1020"):
        Trainer(model=small_net(), data=blobs(2000), global_batch_size=1020, cores=8).fit()


def test_variational_inference_recovers_the_exact_posterior():
    rows = 512
    sizes = f"data.args.rows={rows}", f"model.args.rows={rows}", "global_batch_size=128"
    guide = run("variational.yaml", *sizes, "epochs=200")

    data = beside_recipes("variational").Measurements(rows)
    readings, events = torch.tensor(data.readings), sum(data.counts)
    level = readings.sum().item() / 2 / (rows / 2 + 0.01)
    assert guide["level"][0] == pytest.approx(level, abs=0.01)
    assert guide["level"][1].exp() == pytest.approx((rows / 2 + 0.01) ** -0.5, rel=0.1)
    assert guide["pull"] == pytest.approx(0.5, abs=0.05)
    torch.testing.assert_close(guide["local_z"][:, 0], (readings + level) / 2, atol=0.02, rtol=0)
    assert guide["local_z"][:, 1].exp().mean() == pytest.approx(0.5**0.5, rel=0.02)
    # The rate's posterior is Gamma(events, rows).
    assert guide["log_rate"][0].exp() == pytest.approx(events / rows, rel=2e-3)
    assert guide["log_rate"][1].exp() == pytest.approx(events**-0.5, rel=0.1)


def test_rows_outside_the_batch_stay_where_they_are():
    torch.manual_seed(0)
    model, targets = nn.Embedding(64, 2, sparse=True), torch.randn(64, 2)

    def objective(model, batch, indices, step, dataset_size):
        loss = (model(indices) - batch).square().mean()
        return {"loss": loss, "step": step, "size": dataset_size}

    result = Trainer(
        model=model,
        data=targets,
        objective=objective,
        optimizer={"name": "sgd", "lr": 0.5, "momentum": 0.9, "weight_decay": 0.1},
        max_steps=7,
        batch_size=2,
        cores=8,
        capture=True,
        log_every=1,
    ).fit()

    table, velocity = model.weight.detach().clone(), torch.zeros(64, 2)
    for _, rows in zip(range(7), global_batches(64, 16), strict=False):
        gradient = 2 * (table[rows] - targets[rows]) / 32 + 0.1 * table[rows]
        velocity[rows] = 0.9 * velocity[rows] + gradient
        table[rows] -= 0.5 * velocity[rows]
    torch.testing.assert_close(result.model.weight.detach(), table)
    assert [record["train_step"] for record in result.history] == list(range(7))
    assert result.metrics["train_size"] == 64


def test_own_code_runs_replayed_until_its_callback_stops_it():
    run("own_code.yaml")

    scores = [record["val_accuracy"] for record in records("run")]
    assert scores[-1] >= 0.99 > max(scores[:-1], default=0)
    assert summary("run")["steps"] == 20 * len(scores)
    assert summary("run")["metrics"]["val_examples"] == 500
