"""A step that cannot be replayed is found out, and still trains correctly on all cores."""

import json
import os
import random
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import SUPPORT, summary
from reference import assert_same_weights, blobs, small_net, train
from torch import nn, optim

from xlatrain import InputError, Trainer

DATA = blobs(330)


@pytest.fixture(scope="module")
def verdicts(backend):
    command = [sys.executable, SUPPORT / "capture_cases.py", backend]
    environment = os.environ | {"PJRT_DEVICE": "CPU"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.xdist_group("verdicts")
@pytest.mark.parametrize(
    ("case", "cause", "line"),
    [
        ("item", "reads a tensor's value", ".item()"),
        ("branch", "reads a tensor's value", "if x.sum() > 0"),
        ("to_cpu", "reads a tensor's value", "x.cpu()"),
        ("boolean_index", "runs on the CPU", "x[x > 0]"),
        ("python_random", "Python's random generator", "random.random()"),
        ("numpy_random", "NumPy's random generator", "np.random.rand()"),
        ("cpu_random", "the CPU's random generator", "torch.rand(())"),
        ("private_generator", "GENERATOR", "GENERATOR.random()"),
        ("global_counter", "CALLS", "CALLS += 1"),
        ("closure_counter", "calls", "calls += 1"),
        ("iterator_counter", "TICKS", "next(TICKS)"),
        ("attribute_counter", "step.calls", "self.calls += 1"),
        ("class_counter", "Shared.calls", "Shared.calls += 1"),
        ("growing_list", "SEEN", "SEEN.append"),
        ("cpu_tensor_counter", "COUNT", "COUNT.add_(1)"),
        ("running_tensor", "step.mean", "self.mean ="),
        ("first_call_differs", "step.ready", "self.ready = True"),
        ("first_value_kept", "step.first", "self.first = x.mean()"),
        ("printing", "reads a tensor's value", "print(x)"),
        ("caught_read", "reads a tensor's value", "x.tolist()"),
        ("hidden_total", "different each time", None),
        ("reseeding", "different each time", None),
        ("clock", "different each time", None),
    ],
)
def test_each_cause_is_named_with_its_line(verdicts, backend, case, cause, line):
    verdict = verdicts[case]
    if backend == "torch" and case in ("to_cpu", "cpu_random"):  # The CPU is its device.
        assert verdict == "replayed"
        return
    if backend != "torch_xla" and case == "reseeding":
        cause, line = "sets the random generator's state", "rand_like"
    assert cause in verdict["cause"]
    assert line in verdict["line"] if line else verdict["line"] is None


@pytest.mark.xdist_group("verdicts")
@pytest.mark.parametrize(
    "case", ["device_random", "cached_constant", "lru_cache", "stashed_tensor", "in_place"]
)
def test_harmless_code_is_replayed(verdicts, case):
    assert verdicts[case] == "replayed"


@pytest.mark.xdist_group("verdicts")
def test_trying_a_step_out_leaves_no_trace(verdicts):
    assert verdicts["state_after"] == verdicts["state_before"]


@pytest.mark.xdist_group("verdicts")
def test_special_functions_and_permutations_run_on_the_device(verdicts):
    assert verdicts["special_functions"] == "replayed"
    assert verdicts["special_error"] < 2e-5


def unsafe_net():
    class Net(nn.Module):
        """Branches on values, counts its calls, draws on the host, and uses `rare` at times."""

        def __init__(self):
            super().__init__()
            self.body, self.rare = small_net(), nn.Parameter(torch.ones(3))
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            scale = 1 + random.random()
            output = self.body(x * scale / scale) * (2 if self.calls > 5 else 1)
            unusual = x[:, 0] > 2
            return output + unusual[:, None] * self.rare if unusual.any() else output

    return Net()


def counting_optimizer():
    class Warming(optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})
            self.steps = 0

        @torch.no_grad()
        def step(self):
            self.steps += 1
            for group in self.param_groups:
                for p in (p for p in group["params"] if p.grad is not None):
                    state = self.state[p]
                    state["mean"] = 0.5 * state.get("mean", p.grad) + 0.5 * p.grad
                    p.mul_(0.99).sub_(state["mean"], alpha=group["lr"] * min(self.steps / 8, 1))

    return Warming


def test_an_unsafe_model_and_optimizer_match_plain_pytorch(where, tmp_path, capsys):
    train_unsafely(tmp_path, capsys, **where)


def test_they_match_across_a_resume(tmp_path, capsys):
    train_unsafely(tmp_path, capsys, cores=1)


def train_unsafely(tmp_path, capsys, cores, backend="auto"):
    model, optimizer = unsafe_net(), counting_optimizer()
    keys = {
        "model": model,
        "data": DATA,
        "global_batch_size": 32,
        "cores": cores,
        "backend": backend,
    }
    keys |= {"optimizer": {"name": optimizer, "lr": 0.3, "clip_norm": 0.5}, "output_dir": tmp_path}
    if cores == 1:
        Trainer(**keys, max_steps=3).fit()
        capsys.readouterr()
    result = Trainer(**keys, max_steps=14).fit()

    expected, _ = train(model, DATA, 14, 32, partial(optimizer, lr=0.3), clip=0.5)
    assert_same_weights(result.model, expected)
    assert not summary(tmp_path)["replayed"]
    printed = capsys.readouterr().out
    assert printed.count("Note: The training step cannot be replayed") == 1
    assert "if unusual.any()" in printed, printed
    assert "The optimizer cannot be replayed" in printed


def test_an_optimizer_that_counts_in_python_is_refused_when_capture_is_required():
    class Decaying(optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                self.state[p]["steps"] = self.state[p].get("steps", 0) + 1
            super().step()

    with pytest.raises(InputError, match=r"optimizer cannot be replayed"):
        Trainer(model=small_net(), data=DATA, optimizer=Decaying, capture=True).fit()


def test_cores_whose_batches_differ_in_shape_still_agree(where):
    torch.manual_seed(0)
    lengths = torch.randint(1, 4, (64,))
    rows = [torch.randint(1, 9, (length,)) for length in lengths]

    def collate(rows):
        return {"ids": nn.utils.rnn.pad_sequence(rows, batch_first=True), "note": "ignored"}

    def objective(model, batch):
        ids = batch["ids"]
        loss = F.cross_entropy(model(ids).transpose(1, 2), ids, ignore_index=0)
        return {"loss": loss, "weight": (ids != 0).sum()}

    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    result = Trainer(
        model=model,
        data={"name": rows, "collate_fn": collate},
        objective=objective,
        optimizer={"name": "sgd", "lr": 0.5},
        max_steps=6,
        global_batch_size=16,
        accumulate=2,
        **where,
        capture=True,
    ).fit()

    expected, _ = train(
        model,
        (torch.arange(64),),
        6,
        16,
        partial(optim.SGD, lr=0.5),
        objective=lambda net, b: objective(net, collate([rows[i] for i in b[0]]))["loss"],
    )
    assert_same_weights(result.model, expected)


def test_many_shapes_get_one_warning_that_names_the_input(capsys):
    rows = torch.utils.data.Subset([torch.rand(length) for length in range(1, 7)], range(6))
    Trainer(
        model=nn.Linear(1, 1),
        data={"name": rows, "collate_fn": lambda rows: {"text": rows[0][:, None]}},
        objective=lambda model, batch: model(batch["text"]).mean(),
        batch_size=1,
    ).fit()

    assert capsys.readouterr().out.count("batch['text'] has had [") == 1


def test_evaluation_follows_what_a_traced_step_changes():
    class Counting(nn.Linear):
        steps = 0

    def objective(model, batch):
        model.steps += model.training
        return {"loss": model(batch[0]).mean(), "steps": model.steps}

    keys = {"objective": objective, "epochs": 3, "cores": 2, "batch_size": 16}
    result = Trainer(model=Counting(6, 1), data=(blobs(64), blobs(8)), **keys).fit()

    assert [record["val_steps"] for record in result.history] == [2, 4, 6]
    assert result.model.steps == 6
