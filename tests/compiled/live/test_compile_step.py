"""`compile_step` in a user's own loop gives what that loop gives in plain PyTorch."""

import copy
import os
import random
import re
import subprocess
import sys
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from devices import on_cores, on_device
from reference import blobs, small_net
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_map_only

import xlatrain
from xlatrain.backends import load_backend

X, Y = blobs(128)


def batches(device, steps, size=16):
    for step in range(steps):
        rows = torch.arange(step * size, (step + 1) * size) % len(X)
        yield X[rows].to(device), Y[rows].to(device)


def training_step(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    return step


OPTIMIZERS = {
    "sgd, one cycle": (
        partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3),
        partial(lr_scheduler.OneCycleLR, max_lr=0.3, total_steps=12),
    ),
    "adamw, one cycle": (
        partial(optim.AdamW, lr=0.02, weight_decay=0.02),
        partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=12),
    ),
    "rmsprop, warm-up from zero": (
        partial(optim.RMSprop, lr=0.01),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: min(step / 4, 1)),
    ),
    "nadam, a tensor rate": (
        lambda params: optim.NAdam(params, lr=torch.tensor(0.02)),
        partial(lr_scheduler.StepLR, step_size=3),
    ),
}


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_stock_optimizers_and_schedulers_are_replayed(case, both_ways):
    def scenario(device, wrap):
        model = small_net().to(device)
        optimizer = OPTIMIZERS[case][0](model.parameters())
        scheduler, losses = OPTIMIZERS[case][1](optimizer), []
        step = training_step(model, optimizer)
        step = wrap(step, modules=[model], optimizers=[optimizer], capture=True)
        for x, y in batches(device, 11):
            losses.append(step(x, y))
            scheduler.step()
        return losses, model.state_dict(), optimizer.state_dict()["state"]

    both_ways(scenario)


def test_donating_leaves_every_copy_and_alias_as_pytorch_does(both_ways):
    def scenario(device, wrap):
        model = small_net().to(device)
        teacher, optimizer = copy.deepcopy(model), optim.AdamW(model.parameters(), 0.02)
        step = training_step(model, optimizer)
        step = wrap(step, modules=[model], optimizers=[optimizer], capture=True, donate=True)
        weight, held = next(model.parameters()), []

        def restore():
            for name, parameter in model.named_parameters():
                parameter.data = held[0][0][name].clone()
            return 0

        def copied_at_once():
            torch._foreach_copy_(copies := [torch.empty_like(weight)], [weight.detach()])
            return copies

        takes = [
            lambda: copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"])),
            lambda: weight.detach().view(-1).clone(),
            lambda: weight.detach().to(device, copy=True),
            lambda: torch.empty_like(weight).copy_(weight.detach()),
            torch.inference_mode()(lambda: weight.to(device, copy=True)),
            copied_at_once,
            lambda: weight.detach().repeat(1, 1),
            lambda: nn.functional.pad(weight.detach(), (0, 0)),
            lambda: weight.detach().norm(),
            restore,
            lambda: model.load_state_dict(held[0][0]) and 0,
            lambda: (model.state_dict(), weight.detach()[0]),
            lambda: 0,
        ]
        for take, batch in zip(takes, batches(device, len(takes)), strict=True):
            step(*batch)
            step(*batch)
            held.append(take())
        return held, teacher.state_dict(), model.state_dict()

    both_ways(scenario)


def test_a_donating_step_may_meet_a_weight_twice(both_ways):
    def scenario(device, wrap):
        weight = X[:2].clone().to(device)
        alias = weight.detach()

        def step(x):
            weight.add_(x * 0.1)
            return alias.sum()

        step = wrap(step, donate=True)
        scale = wrap(lambda x: weight.mul_(x.sigmoid()).sum(), capture=True, donate=True)
        return [call(weight.detach()) for call in [step, scale] * 3], weight

    both_ways(scenario)


def test_a_state_dict_that_was_taken_earlier_follows_the_weights_inside_the_step(both_ways):
    def scenario(device, wrap):
        model = small_net().to(device)
        if device.type == "cpu":  # Neighbours in one buffer share no memory.
            flat = nn.utils.parameters_to_vector(model.parameters()).detach()
            nn.utils.vector_to_parameters(flat, model.parameters())
        optimizer, state = optim.SGD(model.parameters(), 0.1), model.state_dict()
        train, average = training_step(model, optimizer), copy.deepcopy(state)

        def averaging(*batch):
            train(*batch)
            for name, value in state.items():
                average[name].lerp_(value, 0.5)

        unread = wrap(lambda *batch: (len(state), train(*batch)), capture=True)
        for step, batch in zip([wrap(averaging), unread] * 2, batches(device, 4), strict=True):
            step(*batch)
        return average, state

    both_ways(scenario)


@pytest.mark.parametrize("donate", [False, True])
def test_a_buffer_is_used_up_only_if_it_is_donated(donate, backend):
    def read_what_was_held():
        device = load_backend(backend).device()
        model = small_net().to(device)
        optimizer = optim.SGD(model.parameters(), 0.1)
        step = training_step(model, optimizer)
        step = xlatrain.compile_step(step, modules=[model], backend=backend, donate=donate)
        first, second = batches(device, 2)
        step(*first)
        weight = next(model.parameters()).detach()
        before = weight.cpu().clone()
        with torch._C._InferenceMode(True):  # A copy that xlatrain cannot see.
            held = weight.clone() if backend == "torch_tpu" else weight.to(device, copy=True)
        step(*second).cpu()  # Waits for it.
        return torch.equal(held.cpu(), before)

    if donate and backend != "torch":
        with pytest.raises(RuntimeError, match=r"donated buffer|HasValue"):
            on_device(read_what_was_held)
    else:
        assert on_device(read_what_was_held)


def test_a_tensor_and_a_number_may_swap_places(both_ways):
    def scenario(device, wrap):
        step, x = wrap(lambda a, b: a - b), X[0].to(device)
        return step(x, 1), step(1, x)

    both_ways(scenario)


@pytest.mark.parametrize("case", ["plain", "clipped", "fused"])
def test_a_grad_scaler_skips_and_scales_as_in_pytorch(case, both_ways):
    def scenario(device, wrap):
        model, scales = small_net().to(device), []
        is_fused = case == "fused" and device.type == "cpu"
        sgd = partial(optim.SGD, momentum=0.9, dampening=0.3)
        optimizer = (optim.Adam if case == "fused" else sgd)(
            model.parameters(), 0.1, fused=is_fused
        )
        scaler = torch.amp.GradScaler(device.type, growth_interval=2)

        def step(x, y, factor):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y) * factor).backward()
            if case == "clipped":
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()

        step = wrap(step, modules=[model], optimizers=[optimizer], capture=True)
        for number, (x, y) in enumerate(batches(device, 7)):
            step(x, y, torch.tensor(torch.inf if number in (0, 1, 4) else 1.0).to(device))
            scales.append(scaler.get_scale())
        return scales, model.state_dict()

    assert both_ways(scenario)[0] == [2.0**n for n in (15, 14, 14, 15, 14, 14, 15)]


def test_a_disabled_grad_scaler_is_replayed(both_ways):
    def scenario(device, wrap):
        model, scaler = small_net().to(device), torch.amp.GradScaler(enabled=False)
        optimizer = optim.SGD(model.parameters(), 0.1)

        def step(x, y):
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()

        wrap(step, capture=True)(X.to(device), Y.to(device))
        return model.state_dict()

    both_ways(scenario)


def test_an_optimizer_may_take_a_closure(both_ways):
    def scenario(device, wrap):
        model = small_net().to(device)
        optimizer = optim.LBFGS(model.parameters(), 0.5, max_iter=2)

        def step(x, y):
            def closure():
                optimizer.zero_grad()
                (loss := F.cross_entropy(model(x), y)).backward()
                return loss

            return optimizer.step(closure)

        step = wrap(step, modules=[model], optimizers=[optimizer])
        return [step(X.to(device), Y.to(device)) for _ in range(2)], model.state_dict()

    both_ways(scenario, atol=1e-4)


@pytest.mark.cold
@pytest.mark.slow
def test_a_backward_pass_may_come_before_the_runtime_is_loaded(backend):
    def gradient():
        torch.ones(1, requires_grad=True).sum().backward()
        device = load_backend(backend).device()
        model = nn.Linear(2, 1).to(device)
        step = xlatrain.compile_step(lambda x: model(x).sum().backward(), capture=False)
        step(torch.full((1, 2), 3.0).to(device))
        return model.weight.grad.tolist()

    assert on_device(gradient) == [[3, 3]]


def test_the_objects_stay_live_between_calls(both_ways):
    def scenario(device, wrap):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(16)
        model = nn.Sequential(nn.Linear(6, 16, bias=False), norm, nn.Linear(16, 3)).to(device)
        optimizer = optim.Adam(model.parameters(), 0.02)
        step = wrap(training_step(model, optimizer), capture=True)
        predict = wrap(torch.no_grad()(lambda x: model(x)), modules=[model], capture=True)
        alias, seen = model.state_dict()["2.weight"], []
        for number, (x, y) in enumerate(batches(device, 12)):
            step(x, y)
            if number == 2:
                saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
                saved = tree_map_only(torch.Tensor, torch.Tensor.cpu, saved)
            elif number == 4:
                model.eval()
                seen += [predict(x), model(x)]
                model.train()
                seen.append(predict(x))
            elif number == 5:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            elif number == 7:
                model[2].weight.data.mul_(0.5)
                model[0].requires_grad_(False)
        return seen, alias, model.state_dict()

    both_ways(scenario)


def test_python_values_that_change_between_calls_are_followed(both_ways):
    def scenario(device, wrap):
        model = small_net().to(device)
        teacher, total = copy.deepcopy(model), torch.zeros((), device=device)
        optimizer, settings = optim.Adam(model.parameters(), 0.01), {"strength": 0.0}

        def step(x, y, update):
            loss = F.cross_entropy(model(x), y)
            loss = loss + settings["strength"] * F.mse_loss(model(x), teacher(x).detach())
            loss.backward()
            total.add_(loss.detach())
            if update:
                optimizer.step()
                optimizer.zero_grad()
                for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
                    slow.data.lerp_(fast.data, 0.1)

        step = wrap(step, capture=True)
        for number, (x, y) in enumerate(batches(device, 13)):
            settings["strength"] = 5.0 * (number > 6)
            step(x, y, update=number % 2 == 1)
        return total, model.state_dict(), teacher.state_dict(), model[0].weight.grad

    both_ways(scenario)


def test_gradients_that_a_later_call_reads_are_kept(both_ways):
    def scenario(device, wrap):
        model = small_net().to(device)
        optimizer = optim.SGD(model.parameters(), 0.1)

        def step(x, y):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        step = wrap(step, capture=True)
        for number, (x, y) in enumerate(batches(device, 5)):
            if number == 3:
                optimizer.zero_grad()
            step(x, y)
        return model.state_dict(), model[0].weight.grad

    both_ways(scenario)


def test_what_a_step_leaves_behind_is_left_by_a_replay_too(both_ways):
    def scenario(device, wrap):
        model, mask = small_net(nn.Dropout(0.0)).to(device), torch.ones(16, 6).to(device)
        optimizer, total = optim.SGD(model.parameters(), 0.3), torch.zeros(()).to(device)
        model[0].weight.register_hook(lambda gradient: gradient * mask)

        @dataclass
        class Labels:
            values: torch.Tensor

        def backward(batch, total):
            optimizer.zero_grad()
            model[0].weight.data.clamp_(-0.3, 0.3)
            loss = F.cross_entropy(forward(batch["x"]), batch["y"].values)
            loss.backward()
            total += loss.detach()
            model.eval()
            optimizer.param_groups[0]["lr"] = 0.05

        forward, backward = wrap(lambda x: model(x)), wrap(backward, capture=True)
        modes = []
        for number, (x, y) in enumerate(batches(device, 6)):
            model.train()
            backward(UserDict(x=x, y=Labels(y)), total)
            optimizer.step()
            modes.append(model[1].training)
            mask[number] = 0
            if number == 3:
                model[3].bias.register_hook(torch.zeros_like)
        return total, modes, model.state_dict()

    both_ways(scenario)


def test_a_method_is_replayed_whatever_else_its_object_keeps(both_ways):
    def scenario(device, wrap):
        replayed = partial(wrap, capture=True)

        class Learner:
            def __init__(self):
                self.model, self.history, self.strength = small_net().to(device), [], 1.0
                self.optimizer = optim.SGD(self.model.parameters(), 0.3)
                self.scheduler = lr_scheduler.ExponentialLR(self.optimizer, 0.8)

            def loss(self, x, y):
                return self.strength * F.cross_entropy(self.model(x), y)

            @replayed
            def step(self, x, y):
                self.optimizer.zero_grad()
                (loss := self.loss(x, y)).backward()
                self.optimizer.step()
                return loss

            def fit(self):
                for x, y in batches(device, 8):
                    self.history.append(self.step(x, y))
                    self.scheduler.step()
                    self.strength = 1.0 + (len(self.history) > 4)
                return self.history

        return Learner().fit()

    both_ways(scenario)


@pytest.mark.parametrize("kind", ["rebinds", "appends"])
def test_state_outside_the_tensors_survives_and_so_do_copies_of_the_weights(kind, both_ways):
    def scenario(device, wrap):
        model, carried = small_net().to(device), {"mean": torch.ones(6).to(device)}
        train = training_step(model, optim.SGD(model.parameters(), 0.3))

        def step(x, y, losses):
            loss = train(x + carried["mean"], y)
            if kind == "rebinds":
                carried["mean"] = x.mean(0)
            else:
                losses.append(loss)

        step, losses, copies = wrap(step), [], []
        for x, y in batches(device, 4):
            copies.append(copy.deepcopy(model.state_dict()))
            step(x, y, losses)
        return carried, losses, copies, model.state_dict()

    both_ways(scenario)


def test_a_model_that_its_user_has_sharded_stays_so():
    def shardings():
        import torch_xla
        import torch_xla.distributed.spmd as xs

        torch_xla.runtime.use_spmd()
        model = small_net().to("xla")
        xs.mark_sharding(model[0].weight, xs.Mesh([0, 1], (2,), ("d",)), ("d", None))
        step = xlatrain.compile_step(training_step(model, optim.Adam(model.parameters())))
        for x, y in batches("xla", 2):
            step(x, y)
        return torch_xla._XLAC._get_xla_sharding_spec(model[0].weight)

    assert on_device(shardings, devices=2) == "{devices=[2,1]0,1}"


def test_a_core_that_retraces_meets_those_that_replay():
    def on_each_core():
        import torch_xla.core.xla_model as xm
        import torch_xla.runtime as xr

        me = xr.global_ordinal()

        def step(x, reduces):
            if me == 0:
                x.item()
            return xm.all_reduce("sum", x, groups=[[0, 1], [2, 3]]) if reduces else x

        step, x = xlatrain.compile_step(step), torch.tensor([float(me)]).to(xm.xla_device())
        return [step(x, reduces).item() for reduces in (False, True, False, True)]

    assert on_cores(4, on_each_core) == [[me, total] * 2 for me, total in enumerate([1, 1, 5, 5])]


def test_autocast_computes_in_bf16(both_ways):
    def scenario(device, wrap):
        model = small_net().to(device)
        optimizer = optim.SGD(model.parameters(), 0.1)

        def step(x, y):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16):
                output = model(x)
            F.cross_entropy(output.float(), y).backward()
            optimizer.step()
            return output.element_size()

        step = wrap(step, capture=True)
        return [step(x, y) for x, y in batches(device, 6)], model.state_dict()

    assert both_ways(scenario, atol=5e-3)[0] == [2] * 6


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("reads", "reads a tensor's value on the host.\n  at .*\n    if loss > 1"),
        ("draws", "Python's random generator"),
        ("schedules", "it changes the learning rate"),
        ("counts", "it can reach an argument, which keeps changing"),
    ],
    ids=lambda text: text[:9],
)
def test_an_unsafe_step_is_traced_each_time_with_one_note(kind, cause, capfd, both_ways):
    def scenario(device, wrap):
        model = small_net().to(device)
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x, y, scale):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y) * scale
            if kind == "reads":  # noqa: SIM102
                if loss > 1:
                    loss = loss / 2
            (loss * random.random() if kind == "draws" else loss).backward()
            optimizer.step()
            if kind == "schedules":
                optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] * 0.8

        random.seed(0)
        step = wrap(step, modules=[model], optimizers=[optimizer])
        for number, (x, y) in enumerate(batches(device, 8)):
            step(x, y, 1 + number / 8 * (kind == "counts"))
        return model.state_dict()

    both_ways(scenario)
    printed = capfd.readouterr().out
    assert printed.count("Note: step cannot be replayed") == 1
    assert re.search(cause, printed), printed


def test_a_step_closure_runs_once_for_each_call():
    def seen():
        import torch_xla
        import torch_xla.core.xla_model as xm

        found = []
        step = xlatrain.compile_step(lambda x: xm.add_step_closure(print, (x.sum(),)))
        for number in range(3):
            step(torch.full((2,), float(number)).to("xla"))
            found.append(len(xm._get_device_context().step_closures))
            torch_xla.sync()
        return found

    assert on_device(seen) == [1, 1, 1]


def test_each_call_draws_anew_and_follows_the_seed(backend):
    def draws():
        step = xlatrain.compile_step(lambda x: F.dropout(x, 0.5), capture=True, backend=backend)
        found = []
        for seed in 1, 1, 2:
            load_backend(backend).set_seed(seed)
            found.append(torch.stack([step(torch.ones(64)).cpu() for _ in range(3)]))
        return found

    first, again, other = on_device(draws)
    assert len(first.unique(dim=0)) == 3
    assert first.equal(again)
    assert not first.equal(other)


def test_mistakes_are_named():
    def messages():
        model, x = small_net(), X[:4].to("xla")
        on_cpu = copy.deepcopy(model)
        forward = xlatrain.compile_step(model.to("xla"))
        loss = xlatrain.compile_step(lambda y: F.cross_entropy(model(x), y))
        found = []
        for mistake in (
            lambda: xlatrain.compile_step(on_cpu, modules=[on_cpu]),
            lambda: xlatrain.compile_step(model, optimizers=[model]),
            lambda: (forward(x).sum() + model(x).sum()).backward(),
            lambda: loss(torch.tensor([0, 1, 2, 7])),
            lambda: xlatrain.compile_step(lambda: x.sum().item(), capture=True)(),
        ):
            with pytest.raises((xlatrain.InputError, RuntimeError)) as caught:
                mistake()
            found.append(str(caught.value))
        return found

    expected = "is on the CPU", "must list Optimizers", "inside the step", "label 7", ".item()"
    for message, words in zip(on_device(messages), expected, strict=True):
        assert words in message


def plain_tutorial(cores):
    model = small_net()
    optimizer = optim.Adam(model.parameters(), lr=0.02)
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
    for epoch in range(3):
        order = torch.randperm(len(X), generator=torch.Generator().manual_seed(epoch))
        for rows in order.split(4 * cores):
            optimizer.zero_grad()
            F.cross_entropy(model(X[rows]), Y[rows]).backward()
            optimizer.step()
        scheduler.step()
    return model


TUTORIAL = """
import copy, torch, torch.nn.functional as F, torch_xla, xlatrain
import torch_xla.core.xla_model as xm, torch_xla.runtime as xr
import torch_xla.distributed.parallel_loader as pl, torch_xla.distributed.xla_multiprocessing as xmp
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from reference import blobs, small_net

def map_fn(index, first):
    device, data = torch_xla.device(), TensorDataset(*blobs(128))
    sampler = DistributedSampler(data, xr.world_size(), xr.global_ordinal())
    loader = DataLoader(data, 4, sampler=sampler)
    net = copy.deepcopy(first).to(device)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def train_step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(net(x), y)
        loss.backward()
        xm.optimizer_step(optimizer)
        return loss

    step = xlatrain.compile_step(train_step, modules=[net], optimizers=[optimizer], capture=True)
    right = xlatrain.compile_step(lambda x, y: (net(x).argmax(1) == y).sum(), capture=True)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in pl.MpDeviceLoader(loader, device):
            loss = step(x, y)
        scheduler.step()
        count = sum(right(x, y).item() for x, y in pl.MpDeviceLoader(loader, device))
        xm.master_print(epoch, loss.item())
    count = xm.mesh_reduce("right", count, sum)
    torch.save(({k: v.cpu() for k, v in net.state_dict().items()}, count), f"core-{index}.pt")

if __name__ == "__main__":
    xmp.spawn(map_fn, args=(small_net(),), start_method="fork")
"""


@pytest.mark.parametrize("cores", [1, 8])
def test_the_tutorials_loop_under_its_own_spawn(cores):
    Path("tutorial.py").write_text(TUTORIAL)
    path = os.pathsep.join(sys.path)
    settings = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(cores), "PYTHONPATH": path}
    subprocess.run([sys.executable, "tutorial.py"], env=os.environ | settings, check=True)

    expected = plain_tutorial(cores)
    for core in range(cores):
        weights, right = torch.load(f"core-{core}.pt")
        torch.testing.assert_close(weights, expected.state_dict(), atol=1e-4, rtol=0)
        assert right == (expected(X).argmax(1) == Y).sum()


def test_cores_that_branch_apart_around_the_all_reduce_do_not_hang():
    first = small_net()

    def train(model, shares, reduce):
        optimizer = optim.SGD(model.parameters(), 0.2)

        def step(x, y):
            optimizer.zero_grad()
            losses = [F.cross_entropy(model(x[share]), y[share]) for share in shares]
            (sum(loss / 2 if loss > 1.1 else loss for loss in losses) / len(shares)).backward()
            reduce(optimizer)
            if nn.utils.clip_grad_norm_(model.parameters(), 0.3).item() > 0:
                optimizer.step()

        return step

    def on_each_core():
        import torch_xla.core.xla_model as xm
        import torch_xla.runtime as xr

        model, device = copy.deepcopy(first).to(xm.xla_device()), xm.xla_device()
        share = slice(xr.global_ordinal(), None, 4)
        step = xlatrain.compile_step(train(model, [share], xm.reduce_gradients))
        for x, y in batches(device, 4):
            step(x, y)
        return {name: weight.cpu() for name, weight in model.state_dict().items()}

    found = on_cores(4, on_each_core)
    step = train(first, [slice(core, None, 4) for core in range(4)], lambda _: None)
    for x, y in batches("cpu", 4):
        step(x, y)
    torch.testing.assert_close(found, [first.state_dict()] * 4)


def test_on_the_cpu_it_draws_the_numbers_that_plain_pytorch_draws():
    def draws(wrap):
        step = wrap(lambda x: F.dropout(x, 0.5))
        torch.manual_seed(0)
        return [step(torch.rand(16)) for _ in range(3)]

    ours = draws(partial(xlatrain.compile_step, capture=True, backend="torch"))
    torch.testing.assert_close(ours, draws(lambda step: step))


@pytest.mark.on_each_backend
@pytest.mark.parametrize("branches", [False, True])
def test_processes_all_reduce_through_torch_distributed(branches, tmp_path):
    def train(shares, reduce, wrap):
        model = small_net()
        optimizer = optim.SGD(model.parameters(), 0.2)

        def step(x, y):
            optimizer.zero_grad()
            losses = [F.cross_entropy(model(x[share]), y[share]) for share in shares]
            sum(loss / 2 if branches and loss > 1.1 else loss for loss in losses).backward()
            for weight in model.parameters():
                reduce(weight.grad)
            optimizer.step()

        step = wrap(step)
        for x, y in batches("cpu", 4):
            step(x, y)
        return model.state_dict()

    def on_each_core(rank):
        dist = torch.distributed
        dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=2, rank=rank)
        wrap = partial(xlatrain.compile_step, backend="torch", capture=not branches or "auto")
        return train([slice(rank, None, 2)], dist.all_reduce, wrap)

    with ThreadPoolExecutor(2) as pool:
        run = partial(on_device, on_each_core, environment={"GLOO_SOCKET_IFNAME": "lo"})
        found = list(pool.map(run, range(2)))
    expected = train([slice(0, None, 2), slice(1, None, 2)], lambda _: None, lambda step: step)
    torch.testing.assert_close(found, [expected] * 2)


@pytest.mark.parametrize("capture", [True, False])
def test_operations_are_corrected_under_inference_mode(both_ways, capture):
    def scenario(device, wrap):
        step = wrap(lambda a: (a // 7, (a.add_(1) > 0).cumsum(0)), modules=[], capture=capture)
        with torch.inference_mode():
            large = torch.tensor([2**40 + 3, 5]).to(device)
            return step(large), large

    both_ways(scenario, atol=0, rtol=0)
