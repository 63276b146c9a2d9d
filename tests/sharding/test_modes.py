"""spmd, fsdp, tensor parallelism and remat, on 8 CPU devices."""

import copy
import json
from pathlib import Path

import pytest
import reference
import torch
from harness import SUPPORT, summary, xlatrain
from runtimes import CORES
from sharded_cases import TENSOR_PARALLEL, sentences, transformer, validation_loss
from torch import nn

from xlatrain import Trainer
from xlatrain.compiled.transforms.remat import modules_to_recompute
from xlatrain.errors import InputError

TRAIN, VAL = sentences(200), sentences(43, seed=1)
MODES = {
    "spmd": {"parallel": "spmd"},
    "fsdp": {"parallel": "fsdp"},
    "4 x 2": {"parallel": "spmd", "mesh": {"data": 4, "model": 2}, "sharding": TENSOR_PARALLEL},
}
# Adam's usual eps would blow up the rounding in gradients that are zero in theory.
ADAMW = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.01}


def fit(steps, model=None, **keys):
    settings = {"cores": 8, "global_batch_size": 32, "max_steps": steps, "data": (TRAIN, VAL)}
    optimizer = {"name": "adamw", "clip_norm": 1.0, **ADAMW}
    return Trainer(model=model or transformer(), optimizer=optimizer, **settings | keys).fit()


def in_plain_pytorch(steps, model=None):
    model = model or transformer()
    return reference.train(model, TRAIN, steps, 32, lambda p: torch.optim.AdamW(p, **ADAMW), clip=1)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_matches_plain_pytorch_and_holds_its_share(mode):
    result = fit(14, log_every=1, **MODES[mode])
    expected, losses = in_plain_pytorch(14)
    reference.assert_same_weights(result.model, expected)
    assert [record["train_loss"] for record in result.history] == pytest.approx(losses, abs=1e-4)
    assert result.metrics["val_examples"] == 43
    assert result.metrics["val_loss"] == pytest.approx(validation_loss(expected, VAL), abs=1e-4)

    facts = summary(result.run_dir)
    # Training, evaluation, and its short last batch. Reading a split tensor would add one.
    assert (facts["replayed"], facts["cores"], facts["compiles"]) == (True, 8, 3)
    # Weights and Adam's two moments. Under fsdp the vectors, a thirtieth of this model, are whole.
    share = facts["state_bytes"] / (3 * 4 * facts["parameters"])
    assert share == pytest.approx(
        {"spmd": 1, "fsdp": 1 / 8 + 1 / 32, "4 x 2": 0.52}[mode], abs=0.01
    )


def test_a_run_saved_under_fsdp_resumes_under_replicas():
    fit(4, parallel="fsdp", output_dir="run", checkpoint={"keep": 9})
    saved = Path("run/checkpoints/step-000000004")
    sharded = json.loads((saved / "manifest.json").read_text())["sharded"]
    assert sharded["optimizer/words.weight/exp_avg"]["piece_shape"] == [67, 4]

    reference.assert_same_weights(fit(8, output_dir="run").model, in_plain_pytorch(8)[0])
    assert summary("run")["resumed_from_step"] == 4


@pytest.mark.slow
def test_a_run_saved_under_replicas_resumes_on_a_mesh_of_fewer_cores():
    fit(8, output_dir="run")
    both = {
        "parallel": "fsdp",
        "mesh": {"model": 2},
        "sharding": TENSOR_PARALLEL,
        "remat": "blocks",
    }
    result = fit(12, output_dir="run", cores=4, **both)
    reference.assert_same_weights(result.model, in_plain_pytorch(12)[0])
    assert summary("run")["resumed_from_step"] == 8


def test_a_traced_step_is_sharded_too_and_batch_norm_sees_the_global_batch():
    model = reference.small_net(nn.BatchNorm1d(16))
    data, keys = reference.blobs(100), {"parallel": "fsdp", "capture": False, "cores": 8}
    optimizer = {"name": "sgd", "lr": 0.1, "momentum": 0.9}
    trainer = Trainer(
        model=model, data=data, optimizer=optimizer, max_steps=5, batch_size=4, **keys
    )
    expected, _ = reference.train(model, data, 5, 32, lambda p: torch.optim.SGD(p, 0.1, 0.9))
    reference.assert_same_weights(trainer.fit().model, expected)
    torch.testing.assert_close(
        trainer.predict(data[0][:41]), expected.eval()(data[0][:41]).detach()
    )


def test_images_that_are_not_kept_on_the_device_are_split_too():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 2 * 3, 3))
    data = torch.randn(70, 3, 4, 5), torch.arange(70) % 3
    keys = {"optimizer": {"name": "sgd", "lr": 0.1}, "max_steps": 4, "batch_size": 2, "cores": 8}
    source = {"name": (data, data), "on_device": False}
    result = Trainer(model=model, data=source, parallel="fsdp", accumulate=2, **keys).fit()
    expected, _ = reference.train(model, data, 4, 32, lambda p: torch.optim.SGD(p, 0.1))
    reference.assert_same_weights(result.model, expected)
    assert result.metrics["val_loss"] == pytest.approx(validation_loss(expected, data), abs=1e-5)


def with_gradient_penalty(model, batch):
    x = batch[0].detach().requires_grad_()
    scores = model(x)
    (slope,) = torch.autograd.grad(scores[:, 0].sum(), x, create_graph=True)
    return (
        nn.functional.cross_entropy(scores, batch[1]) + (slope.square().sum(1) - 1).square().mean()
    )


def test_gradients_of_gradients_pass_through_fsdp_and_remat():
    model = reference.small_net(
        nn.Tanh(), nn.Sequential(nn.Linear(16, 13), nn.Tanh(), nn.Linear(13, 16))
    )
    data, keys = reference.blobs(128), {"parallel": "fsdp", "remat": ["0", "2"], "capture": True}
    keys |= {"optimizer": {"name": "sgd", "lr": 0.1}, "max_steps": 4, "batch_size": 8, "cores": 4}
    result = Trainer(model=model, data=data, objective=with_gradient_penalty, **keys).fit()
    expected, _ = reference.train(
        model, data, 4, 32, lambda p: torch.optim.SGD(p, 0.1), objective=with_gradient_penalty
    )
    reference.assert_same_weights(result.model, expected, 1e-5)


class Noisy(nn.Module):
    """Randomness, statistics, a keyword, a change in place and two outputs."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.5))

    def forward(self, x, *, scale):
        hidden = self.layers(x.relu_()).tanh()
        return {"out": scale * (hidden * torch.randn_like(hidden)).sin(), "mean": hidden.mean()}


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 16), nn.Linear(16, 3)
        self.blocks = nn.ModuleList([Noisy(), Noisy()])

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            found = block(x, scale=0.5)
            x = x + found["out"] + found["mean"]
        return self.last(x)


def test_remat_that_keeps_products_matches_plain_pytorch(backend):
    result = fit(4, backend=backend, cores=1, remat=True, remat_keeps="products", capture=True)
    reference.assert_same_weights(result.model, in_plain_pytorch(4)[0])


def test_remat_of_every_layer_needs_layers():
    with pytest.raises(InputError, match="remat: true finds no layers"):
        modules_to_recompute(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), True)


def test_remat_changes_no_result(backend):
    model = Outer()
    keys = {"data": reference.blobs(64), "optimizer": "sgd", "max_steps": 6, "batch_size": 8}
    keys |= {"backend": backend, "cores": min(CORES[backend], 2)}
    plain, again, partly = (
        Trainer(model=copy.deepcopy(model), capture=True, **remat, **keys).fit().model
        for remat in (
            {},
            {"remat": ["first", "blocks"]},
            {"remat": True, "remat_keeps": "products"},
        )
    )
    reference.assert_same_weights(again, plain, 1e-6)
    reference.assert_same_weights(partly, plain, 1e-6)
    assert (plain.first.weight - model.first.weight).abs().max() > 1e-4


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_sharded_run_with_every_option_resumes_to_the_same_bits_and_is_scored():
    Path("recipe.yaml").write_text(
        """
model: {name: "sharded_cases:transformer", args: {dropout: 0.1}}
data: sharded_cases:splits
optimizer: {name: adafactor, lr: 1e-2, ema: true, lookahead: true}
parallel: fsdp
mesh: {model: 2}
sharding:
  blocks.*.linear1: [model, None]
remat: blocks.*
precision: bf16
accumulate: 2
cores: 8
batch_size: 2
"""
        + f"import_paths: {SUPPORT}"
    )
    xlatrain("recipe.yaml", "max_steps=30", "output_dir=whole")
    xlatrain("recipe.yaml", "max_steps=9", "output_dir=parts")
    xlatrain("recipe.yaml", "max_steps=30", "output_dir=parts")
    assert (
        Path("whole/model.safetensors").read_bytes() == Path("parts/model.safetensors").read_bytes()
    )
    assert summary("whole")["compiles"] == summary("parts")["compiles"]
    printed = xlatrain("eval", "whole", "init_from=parts/checkpoints/step-000000030")
    scores = json.loads(printed.splitlines()[-1])
    assert scores["val_loss"] == summary("whole")["metrics"]["val_loss"]
