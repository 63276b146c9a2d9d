"""A user's own step with several optimizers, against the same loop in plain PyTorch."""

import copy
import runpy

import pytest
import torch
import torch.nn.functional as F
from harness import RECIPES, summary, weights, xlatrain
from reference import assert_same_weights, blobs, global_batches, small_net, train
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn, optim

from xlatrain import InputError, Trainer
from xlatrain.recipe.loading import load_recipe, make_recipe

# Real rows, and each one's noise: drawn beforehand, so that both sides get the same.
DATA = blobs(200)[0], blobs(200, features=3, seed=1)[0]
OPTIMIZERS = {
    "d": {"name": "adam", "lr": 0.01, "match": "d", "clip_norm": 0.2},
    "g": {"name": "sgd", "lr": 0.2, "momentum": 0.9, "match": "g"}
    | {"schedule": {"name": "step", "every_steps": 5, "gamma": 0.5}},
}


def nets():
    torch.manual_seed(0)
    d = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
    return {"d": d, "g": nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 6))}


def gan_step(model, optimizers, batch):
    real, noise = batch
    fake = model.g(noise)
    for _ in range(2):
        critic = (F.softplus(-model.d(real)) + F.softplus(model.d(fake.detach()))).mean()
        optimizers["d"].zero_grad()
        critic.backward()
        optimizers["d"].step()
    for weight in model.d.parameters():
        weight.data.clamp_(-0.4, 0.4)
    loss = F.softplus(-model.d(fake)).mean()
    optimizers["g"].zero_grad()
    loss.backward()
    optimizers["g"].step()
    return {"loss": loss, "critic": critic}


def reading_step(model, optimizers, batch):
    scores = gan_step(model, optimizers, batch)
    assert scores["loss"].item() > 0
    return scores


def plain_gan(steps):
    model = nn.ModuleDict(nets())
    d, g = optim.Adam(model.d.parameters(), 0.01), optim.SGD(model.g.parameters(), 0.2, 0.9)
    d.register_step_pre_hook(
        lambda *_: (nn.utils.clip_grad_norm_(model.d.parameters(), 0.2), None)[1]
    )
    scheduler, critics = optim.lr_scheduler.StepLR(g, 5, 0.5), []
    for _, rows in zip(range(steps), global_batches(200, 32), strict=False):
        scores = gan_step(model, {"d": d, "g": g}, [column[rows] for column in DATA])
        critics.append(scores["critic"].item())
        scheduler.step()
    return model, critics


def fit(step=gan_step, **keys):
    keys = {"max_steps": 14, "global_batch_size": 32, "log_every": 1} | keys
    return Trainer(model=nets(), data=DATA, step=step, optimizers=OPTIMIZERS, **keys).fit()


def test_an_alternating_gan_matches_plain_pytorch(where):
    compare_with_plain_gan(fit(**where, steps_per_execution=4))


def test_it_matches_under_fsdp():
    compare_with_plain_gan(fit(cores=4, parallel="fsdp"))


def compare_with_plain_gan(result):
    expected, critics = plain_gan(14)
    assert_same_weights(result.model, expected)
    assert [record["train_critic"] for record in result.history] == pytest.approx(critics, abs=1e-4)
    assert (result.history[-1]["lr_d"], result.history[-1]["lr_g"]) == (0.01, 0.05)
    assert summary(result.run_dir)["replayed"]


def test_it_resumes_to_the_same_bits():
    def noisy(model, optimizers, batch):
        return gan_step(model, optimizers, (batch[0], torch.randn_like(batch[1])))

    fit(noisy, cores=2, max_steps=8, output_dir="parts")
    resumed, whole = fit(noisy, cores=2, output_dir="parts"), fit(noisy, cores=2)
    assert_same_weights(resumed.model, whole.model, tolerance=0)


def test_predict_refuses_a_dictionary_of_models():
    trainer = Trainer(model=nets(), data=DATA, step=gan_step, optimizers=OPTIMIZERS, max_steps=1)
    trainer.fit()
    with pytest.raises(InputError, match="a ModuleDict has no `forward`"):
        trainer.predict(DATA[1])


def test_an_unsafe_step_is_traced_on_one_core_and_refused_on_several(backend, capsys):
    assert_same_weights(fit(reading_step, max_steps=6, backend=backend).model, plain_gan(6)[0])
    assert "Note: The step cannot be replayed" in capsys.readouterr().out

    with pytest.raises(InputError, match=r'(?s)scores\["loss"\]\.item\(\).*On several cores'):
        fit(reading_step, cores=2, backend="torch" if backend == "torch_tpu" else backend)


def test_batches_that_differ_among_the_cores_are_refused():
    def collate(rows):
        real, noise = torch.utils.data.default_collate(rows)
        return (real[:3], noise[:3]) if real[0, 0] > 0 else (real, noise)

    data = {"name": list(zip(*DATA, strict=True)), "collate_fn": collate}
    with pytest.raises(InputError, match="batches differ in shape"):
        Trainer(model=nets(), data=data, step=gan_step, optimizers=OPTIMIZERS, cores=2).fit()


def test_without_a_step_every_optimizer_updates_its_own_parameters():
    model, data = small_net(), blobs(100)
    optimizers = {
        "body": {"lr": 0.02, "match": "0"},
        "head": {"name": "sgd", "lr": 0.3, "match": "2"},
    }
    result = Trainer(model=model, data=data, optimizers=optimizers, max_steps=7).fit()

    class Both:
        def __init__(self, params):
            self.parts = optim.Adam(params[:2], 0.02), optim.SGD(params[2:], 0.3)

        def __getattr__(self, name):
            return lambda: [getattr(part, name)() for part in self.parts]

    assert_same_weights(result.model, train(copy.deepcopy(model), data, 7, 32, Both)[0])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizers": {}}, "step: this needs optimizers"),
        ({"accumulate": 2}, "accumulate: this has no effect with step"),
        ({"optimizer": "sgd"}, "optimizers or optimizer, not both"),
        ({"optimizers": {"d": {"momentum": 0.9}}}, "optimizers.d.momentum: this is for sgd"),
        ({"optimizers": {"d": {"schedule": "step"}}}, "optimizers.d.schedule.name: step needs"),
        ({"optimizers": {"d": {"mtach": "d"}}}, "optimizers.d.mtach: .*Did you mean 'match'"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        make_recipe(
            **{"model": "mlp", "data": "digits", "step": "a:b", "optimizers": {"d": {}}} | keys
        )


def test_an_override_changes_one_key_of_one_optimizer():
    overrides = ["optimizers.g.lr=5e-4", "optimizers.d={eps: 1e-6}"]
    d, g = load_recipe(RECIPES / "gan.yaml", overrides).optimizers.values()
    assert (d.lr, d.eps, d.match, g.lr, g.ema.decay) == (2e-3, 1e-6, ["d"], 5e-4, 0.99)


@pytest.mark.slow
def test_the_shipped_gan_draws_digits_that_a_classifier_recognises():
    xlatrain(RECIPES / "gan.yaml", "cores=8", "output_dir=run")

    model = runpy.run_path(RECIPES / "gan.py")["Gan"](10)
    model.load_state_dict(weights("run"))
    labels, (pixels, digits) = torch.arange(500) % 10, load_digits(return_X_y=True)
    drawn = model(labels).detach()
    assert LogisticRegression(max_iter=300).fit(pixels / 16, digits).score(drawn, labels) > 0.8
    assert drawn[labels == 3].std(0).mean() > 0.05
