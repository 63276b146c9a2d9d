"""Plateaus, timm's schedulers, the gradients' norm, callbacks that take the model, and Optuna."""

import copy

import numpy as np
import optuna
import pytest
import torch
import torch.nn.functional as F
from harness import summary
from reference import assert_same_weights, blobs, small_net
from timm.scheduler import CosineLRScheduler, create_scheduler_v2
from torch.optim.lr_scheduler import ReduceLROnPlateau

from xlatrain import InputError, Trainer
from xlatrain.data.loading.sampling import training_indices
from xlatrain.optim.schedules import build_schedule
from xlatrain.recipe.schema import Schedule

X, Y = blobs(96)
WEIGHTS = (Y + 1.0).double()
# One for every third step. The rate drops after steps 9 and 18, in the middle of the one epoch.
SCORES = [1.0, 0.9, 0.8, 1.1, 1.0, 1.0, 1.2, 1.3]


def scored(record, model):
    return {"score": SCORES[record["step"] // 3 - 1], "bias": model[-1].bias[0].item()}


def plain_run():
    """Each step's rate, gradient norm and first bias, and the final model."""
    model, rows = copy.deepcopy(small_net()), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    scheduler = ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=1)
    for step, (batch,) in enumerate(training_indices(96, 0, 42, 0, 1, 1, 4, WEIGHTS), 1):
        optimizer.zero_grad()
        F.cross_entropy(model(X[batch]), Y[batch]).backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        optimizer.step()
        rows.append([optimizer.param_groups[0]["lr"], norm.item(), model[-1].bias[0].item()])
        if step % 3 == 0:
            scheduler.step(SCORES[step // 3 - 1])
    return np.array(rows), model


def test_a_plateau_follows_a_callbacks_metric_through_a_resume_as_in_plain_pytorch():
    def fit(*callbacks):
        return Trainer(
            model=small_net(),
            data={"name": (X, Y), "sample_weights": WEIGHTS},
            optimizer={"name": "sgd", "lr": 0.5},
            schedule={"name": "plateau", "gamma": 0.5},
            eval={"every_steps": 3, "metric": "val_score", "mode": "max"},
            callbacks=[scored, *callbacks],
            log_grad_norm=True,
            log_every=3,
            batch_size=2,
            cores=2,
            output_dir="run",
        ).fit()

    assert fit(lambda record: record["step"] == 15).history[-1]["step"] == 15
    result = fit()

    rows, model = plain_run()
    logged = np.array([[r["lr"], r["train_grad_norm"], r["val_bias"]] for r in result.history])
    assert sorted(set(logged[:, 0])) == [0.125, 0.25, 0.5]
    rates, norms, biases = rows.reshape(8, 3, 3).transpose(2, 0, 1)
    np.testing.assert_allclose(logged.T, [rates[:, -1], norms.mean(1), biases[:, -1]], atol=1e-4)
    assert_same_weights(result.model, model)
    assert result.metrics["val_score"] == 1.3


def test_a_pruned_trial_ends_in_good_order():
    def objective(trial):
        def report(record):
            trial.report(record["val_loss"], record["epoch"])
            if trial.should_prune():
                raise optuna.TrialPruned

        data = ((X, Y), (X, Y))
        Trainer(model=small_net(), data=data, epochs=3, callbacks=report, output_dir="run").fit()

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.0))
    study.optimize(objective, n_trials=1)

    assert study.trials[0].state == optuna.trial.TrialState.PRUNED
    assert (summary("run")["status"], summary("run")["steps"]) == ("pruned", 3)


def rates(factory, rises=None):
    groups = torch.optim.SGD([torch.zeros(1)], 1.0).param_groups
    return build_schedule(Schedule(name=factory), groups, 20, 5, pytest.fail, rises)


@pytest.mark.parametrize(
    "factory",
    [
        lambda o: CosineLRScheduler(o, t_initial=4, warmup_t=1, warmup_lr_init=0.1),
        lambda o: CosineLRScheduler(o, t_initial=20, warmup_t=3, t_in_epochs=False),
        lambda o: create_scheduler_v2(o, "step", num_epochs=4, decay_epochs=2),
    ],
)
def test_timms_schedulers_are_stepped_as_in_its_own_loop(factory):
    optimizer, wanted = torch.optim.SGD([torch.zeros(1)], 1.0), []
    scheduler = made[0] if isinstance(made := factory(optimizer), tuple) else made
    for epoch in range(4):
        for _ in range(5):
            wanted.append(optimizer.param_groups[0]["lr"])
            scheduler.step_update(len(wanted))
        scheduler.step(epoch + 1)
    (curve,) = rates(factory).values()
    assert curve(np.arange(20)).tolist() == wanted


def test_your_own_reduce_on_plateau_must_go_the_metrics_way():
    plateau = rates(lambda optimizer: ReduceLROnPlateau(optimizer, patience=0))
    assert [plateau.follow(5, 1.0), plateau.follow(10, 2.0)] == [False, True]
    (curve,) = plateau.values()
    assert curve(np.array([9, 10])).tolist() == [1, 0.1]
    with pytest.raises(InputError, match="improves the other way"):
        rates(ReduceLROnPlateau, rises=True)
