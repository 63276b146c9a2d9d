"""Each back end, on several cores or one, and plain PyTorch end with the same weights."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import records, summary
from reference import assert_same_weights, blobs, global_batches, small_net, train
from torch import nn, optim
from torch.optim import lr_scheduler

from xlatrain import Trainer

DATA, BATCH, STEPS = blobs(330), 32, 25


def warm_cosine(step):
    if step < 4:
        return (step + 1) / 4
    return 0.1 + 0.9 * (1 + math.cos(math.pi * (step - 4) / (STEPS - 4))) / 2


CASES = {
    "sgd, one cycle": (
        {"name": "sgd", "lr": 0.2, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
        "one_cycle",
        partial(optim.SGD, lr=0.2, momentum=0.9, nesterov=True, weight_decay=0.01),
        partial(lr_scheduler.OneCycleLR, max_lr=0.2, total_steps=STEPS),
    ),
    "adam, linear": (
        {"name": "adam", "lr": 0.02, "betas": (0.8, 0.99), "weight_decay": 0.01},
        "linear",
        partial(optim.Adam, lr=0.02, betas=(0.8, 0.99), weight_decay=0.01),
        partial(lr_scheduler.LinearLR, start_factor=1, end_factor=0, total_iters=STEPS),
    ),
    # Equal numbers share a buffer on the device, which once froze the learning rate.
    "adamw, cosine": (
        {"name": "adamw", "lr": 0.02, "weight_decay": 0.02},
        {"name": "cosine", "warmup_steps": 4, "final_factor": 0.1},
        partial(optim.AdamW, lr=0.02, weight_decay=0.02),
        partial(lr_scheduler.LambdaLR, lr_lambda=warm_cosine),
    ),
    "rmsprop, step": (
        {"name": "rmsprop", "lr": 0.005, "momentum": 0.5},
        {"name": "step", "every_epochs": 1, "gamma": 0.5},
        partial(optim.RMSprop, lr=0.005, momentum=0.5),
        partial(lr_scheduler.StepLR, step_size=10, gamma=0.5),
    ),
    "adafactor, constant": (
        {"name": "adafactor", "lr": 0.3, "weight_decay": 0.01},
        "constant",
        partial(optim.Adafactor, lr=0.3, weight_decay=0.01),
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_optimizer_and_schedule_matches_plain_pytorch(case, where):
    compare_with_plain_pytorch(case, **where)


@pytest.mark.parametrize("case", CASES)
def test_one_core_matches_plain_pytorch_too(case):
    compare_with_plain_pytorch(case, cores=1)


def compare_with_plain_pytorch(case, **where):
    optimizer, schedule, *plain = CASES[case]
    model = small_net()
    result = Trainer(
        model=model,
        data=DATA,
        optimizer=optimizer | {"clip_norm": 0.3},
        schedule=schedule,
        max_steps=STEPS,
        global_batch_size=BATCH,
        **where,
        capture=True,
        log_every=7,
    ).fit()

    expected, losses = train(model, DATA, STEPS, BATCH, *plain, clip=0.3)
    assert_same_weights(result.model, expected)
    assert_same_weights(model, small_net(), tolerance=0)
    assert result.history == records(result.run_dir)
    assert [record["step"] for record in result.history] == [7, 14, 21, 25]
    means = [part.mean().item() for part in torch.tensor(losses).split(7)]
    assert [record["train_loss"] for record in result.history] == pytest.approx(means, abs=1e-4)


def test_tied_frozen_and_unused_parameters_in_groups(where):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.unused = nn.Linear(6, 6), nn.Linear(2, 2)
            self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
            self.second.weight = self.first.weight
            self.head = nn.Linear(6, 3)
            self.register_buffer("floor", torch.full((3,), -math.inf))

        def forward(self, x):
            hidden = self.second(self.first(self.frozen(x)).tanh()).tanh()
            return self.head(hidden).maximum(self.floor)

    torch.manual_seed(0)
    model = Net()
    result = Trainer(
        model={"name": model, "freeze": "frozen"},
        data=DATA,
        loss={"label_smoothing": 0.1},
        optimizer={
            "name": "adamw",
            "lr": 0.01,
            "weight_decay": 0.5,
            "decay_biases_and_norms": False,
            "groups": [{"match": "head.*", "lr": 0.03}],
        },
        schedule=partial(lr_scheduler.OneCycleLR, max_lr=[0.01, 0.01, 0.03, 0.03]),
        max_steps=STEPS,
        global_batch_size=BATCH,
        **where,
        capture=True,
    ).fit()

    def in_groups(params):
        unused_w, unused_b, tied, first_b, second_b, head_w, head_b = params
        groups = [[unused_w, tied], [unused_b, first_b, second_b], [head_w], [head_b]]
        decays = [0.5, 0, 0.5, 0]
        return optim.AdamW(
            [{"params": g, "weight_decay": d} for g, d in zip(groups, decays, strict=True)]
        )

    model.frozen.requires_grad_(False)
    expected, _ = train(
        model,
        DATA,
        STEPS,
        BATCH,
        in_groups,
        partial(lr_scheduler.OneCycleLR, max_lr=[0.01, 0.01, 0.03, 0.03], total_steps=STEPS),
        objective=lambda net, b: F.cross_entropy(net(b[0]), b[1], label_smoothing=0.1),
    )
    assert_same_weights(result.model, expected)
    assert result.model.first.weight is result.model.second.weight
    assert result.model.unused.weight.equal(model.unused.weight)


def test_accumulating_weighted_batches_equals_one_large_batch(where):
    x, y = blobs(330)
    y = torch.where(x[:, 5] > 0, y, -100)  # Some cores' batches have no label at all.
    class_weights = [1.0, 3.0, 0.5]
    model = small_net()
    result = Trainer(
        model=model,
        data={"name": (x, y), "on_device": False},
        loss={"args": {"weight": class_weights}},
        optimizer={"name": "sgd", "lr": 0.5},
        max_steps=13,
        global_batch_size=48,
        accumulate=3,
        **where,
        steps_per_execution=4,
        capture=True,
    ).fit()

    def weighted(net, batch):
        return F.cross_entropy(net(batch[0]), batch[1], weight=torch.tensor(class_weights))

    expected, _ = train(model, (x, y), 13, 48, partial(optim.SGD, lr=0.5), objective=weighted)
    assert_same_weights(result.model, expected)


def test_batch_norm_statistics_are_the_mean_of_the_cores(where):
    model, cores = small_net(nn.BatchNorm1d(16)), where["cores"]
    result = Trainer(
        model=model,
        data=DATA,
        optimizer={"name": "sgd", "lr": 1e-12},
        max_steps=STEPS,
        global_batch_size=32,
        **where,
    ).fit()

    def one_cores_share(core):
        def objective(net, batch):
            return F.cross_entropy(net(batch[0][core::cores]), batch[1][core::cores])

        return train(model, DATA, STEPS, 32, partial(optim.SGD, lr=0), objective=objective)[0][1]

    norms = [one_cores_share(core) for core in range(cores)]
    for name in ("running_mean", "running_var"):
        mean = torch.stack([getattr(norm, name) for norm in norms]).mean(0)
        torch.testing.assert_close(getattr(result.model[1], name), mean)
    assert result.model[1].num_batches_tracked == STEPS


def test_each_core_and_step_draws_its_own_random_numbers(where):
    class Recorder(nn.Module):
        """Row `i` learns the number that was drawn for example `i`, in its one visit."""

        def __init__(self):
            super().__init__()
            self.drawn = nn.Parameter(torch.zeros(256))

    def objective(model, batch, indices):
        noise = F.dropout(torch.rand(len(indices), device=batch.device), 0.25)
        return -(model.drawn[indices] * noise).mean()

    result = Trainer(
        model=Recorder(),
        data=torch.zeros(256, 1),
        objective=objective,
        optimizer={"name": "sgd", "lr": 32},
        global_batch_size=32,
        accumulate=2,
        **where,
        capture=True,
    ).fit()

    drawn = result.model.drawn.detach()
    kept = drawn[drawn > 0]
    assert len(kept.unique()) == len(kept)
    assert len(kept) / 256 == pytest.approx(0.75, abs=0.1)
    assert drawn.mean().item() == pytest.approx(0.5, abs=0.1)


def test_bf16_computes_in_bf16_and_keeps_the_rest_in_fp32(where, capsys):
    def objective(model, batch):
        output = model(batch[0])
        return {"loss": F.cross_entropy(output, batch[1]), "bits": output.element_size() * 8}

    model = small_net()
    result = Trainer(
        model=model,
        data=DATA,
        objective=objective,
        optimizer={"name": "sgd", "lr": 0.1},
        max_steps=STEPS,
        global_batch_size=BATCH,
        **where,
        precision="bf16",
        reduce_dtype="bf16",
        capture=True,
        profile=True,
        steps_per_execution=4,
    ).fit()

    assert result.metrics["train_bits"] == 16
    assert "Compute in bf16, all-reduce in bf16; weights" in capsys.readouterr().out
    expected, _ = train(model, DATA, STEPS, BATCH, partial(optim.SGD, lr=0.1))
    assert_same_weights(result.model, expected, tolerance=5e-3)
    weight = result.model[0].weight
    assert not weight.equal(weight.bfloat16().float())
    assert not torch.allclose(weight, expected[0].weight, atol=1e-6, rtol=0)
    trace = "*.xplane.pb" if where["backend"] == "torch_xla" else "*.pt.trace.json.gz"
    assert next((result.run_dir / "profile").rglob(trace)).stat().st_size > 0
    assert summary(result.run_dir)["replayed"]


def test_common_layers_closures_and_hooks_are_replayed_as_pytorch_runs_them(backend, monkeypatch):
    # An earlier test's libraries may have imported torch_xla here, which swaps in its own.
    monkeypatch.setattr(nn, "GRU", nn.modules.rnn.GRU)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide = nn.utils.parametrizations.weight_norm(nn.Linear(2, 4))
            # The server that tests fork from has torch_xla, whose GRU only its back end removes.
            gru = nn.GRU if backend == "torch_xla" else nn.modules.rnn.GRU
            self.gru = gru(4, 4, batch_first=True)
            layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)
            self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
            self.scale, self.seen = nn.Parameter(torch.ones(3)), {}
            self.scaled = lambda x: x * self.scale
            self.wide.register_forward_hook(lambda _, __, output: self.seen.update(wide=output))
            self.head.bias.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))

        def forward(self, x):
            mask = torch.ones(3, 3, dtype=torch.bool, device=x.device).triu(1)
            hidden = self.encoder(self.gru(self.wide(x.view(-1, 3, 2)))[0], mask=mask)
            return self.scaled(self.head((hidden + self.seen["wide"]).mean(1)))

    def data():
        if backend == "torch_xla":
            import torch_xla.core.xla_model as xm

            xm.rendezvous("the tutorial's own guard")
        return DATA, blobs(8)

    keys = {"optimizer": {"name": "sgd", "lr": 0.2}, "backend": backend, "capture": True}
    result = Trainer(model=Net, data=data, max_steps=5, **keys).fit()

    torch.manual_seed(42)
    expected = Net()
    optimizer = optim.SGD(expected.parameters(), lr=0.2)
    for _, rows in zip(range(5), global_batches(330, 32), strict=False):
        optimizer.zero_grad()
        F.cross_entropy(expected(DATA[0][rows]), DATA[1][rows]).backward()
        optimizer.step()
    assert_same_weights(result.model, expected)
