"""Code that was written for a GPU or the CPU is replayed, and gives plain PyTorch's answer."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from devices import on_device
from reference import blobs, small_net
from torch import nn, optim
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import xlatrain
from xlatrain.backends import load_backend

X, Y = blobs(16)


def gradients_of(forwards, make_model):
    """A scenario that gives each forward's loss, gradients and buffers after two calls."""

    def scenario(device, wrap):
        found = {}
        for name, forward in forwards.items():
            torch.manual_seed(0)
            model = make_model().to(device)

            def step(x, model=model, forward=forward):
                model.zero_grad()
                (loss := forward(model, x).square().mean()).backward()
                return loss, [w.grad for w in model.parameters() if w.grad is not None]

            step.__name__ = name
            step = wrap(step, capture=True)
            found[name] = [step((X * n).to(device)) for n in (1, -2)], list(model.buffers())
        return found

    return scenario


NEW, OLD = (partial(checkpoint, use_reentrant=flag) for flag in (False, True))


def keeping_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


CHECKPOINTS = {
    "a module": NEW,
    "reentrant": lambda net, x: OLD(net[1:], net[0](x)),
    "reentrant, with no input to differentiate": lambda net, x: net[1:](OLD(net[0], x)),
    "a closure": lambda net, x: NEW(lambda h, by: net(h).tanh() * by, x, by=torch.tensor(2.0)),
    "nested": lambda net, x: NEW(lambda h: NEW(net[3].forward, net[0](h).sin()).cos(), x),
    "sequential": lambda net, x: checkpoint_sequential(net, 2, x, use_reentrant=False),
    "selective": lambda net, x: NEW(lambda h: net[0](h).sin(), x, context_fn=keeping_products),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpoints_give_pytorchs_gradients_and_statistics(both_ways):
    both_ways(gradients_of(CHECKPOINTS, lambda: small_net(nn.BatchNorm1d(16))))


def test_a_checkpoint_runs_again_with_the_same_dropout(backend):
    def outcomes():
        found, calls = [], iter(range(10**6))
        weight = nn.Parameter(torch.ones(64).to(load_backend(backend).device()))

        def square(w):
            next(calls)
            return F.dropout(w, 0.5) * w * torch.rand(64)

        def step(wrapper):
            weight.grad, first = None, next(calls)
            (kept := wrapper(square, weight)).sum().backward()
            return kept, weight.grad, next(calls) - first - 1

        for wrapper in NEW, OLD:
            replayed = xlatrain.compile_step(partial(step, wrapper), capture=True, backend=backend)
            found += [replayed(), replayed()]
        return [(kept.detach().cpu(), gradient.cpu(), runs) for kept, gradient, runs in found]

    found = on_device(outcomes)
    for kept, gradient, runs in found:
        torch.testing.assert_close(gradient, 2 * kept)
        assert runs == 2
    assert not (found[0][0] == 0).equal(found[1][0] == 0)


TABLE = torch.linspace(0, 1, 16)


def filled_in(net, x):
    rows, total = torch.zeros(2, 16), torch.tensor(0.0)
    for i in torch.arange(2).tolist():
        rows[i] = net["linear"](x)[i]
        total += rows[i].sum()
    return rows * total


def recurrent(net, x):
    start = torch.zeros(1, 4).requires_grad_(), torch.ones(1, 4)
    return net["lstm"](x[:2], start)[0]


def selected(net, x):
    hidden = net["linear"](x)
    return hidden[x[:, 0] > 0].mean() + hidden[hidden > 0].sum() / 9 + hidden[x[:, 0] > 99].sum()


CPU_CODE = {
    "made": lambda net, x: torch.cat([net["linear"](x) + torch.arange(16), torch.eye(16)]),
    "kept": lambda net, x: net["linear"](x) * TABLE[(x[:, 0] > 0).long()],
    "filled in": filled_in,
    "recurrent": recurrent,
    "type": lambda net, x: net["linear"]((x > 0).type(x.type()) + torch.ones(6).type(x.type())),
    "legacy type": lambda net, x: net["linear"](x.type(torch.LongTensor).type(torch.FloatTensor)),
    "a masked sum and mean": selected,
}


def test_cpu_tensors_casts_and_masked_means(both_ways):
    both_ways(
        gradients_of(
            CPU_CODE, lambda: nn.ModuleDict({"linear": nn.Linear(6, 16), "lstm": nn.LSTM(6, 4)})
        ),
        rtol=1e-3,
    )


def test_a_cpu_tensor_that_others_can_see_is_written_where_it_is(both_ways):
    def scenario(device, wrap):
        total = torch.zeros(6)

        def step(x):
            total.add_(x[0])
            whole = torch.zeros(2, 6)
            whole[0].add_(x[1])
            return whole + x[:2]

        step = wrap(step)
        return [step(X.to(device)) for _ in range(3)], total

    both_ways(scenario)


def test_a_cpu_tensor_is_followed_however_it_is_changed(both_ways):
    def scenario(device, wrap):
        weights, center, calls = torch.ones(6), torch.zeros(6), torch.zeros(6)
        frozen = nn.Linear(6, 6).requires_grad_(False)
        nn.init.eye_(frozen.weight), nn.init.ones_(frozen.bias)

        def centered(x):
            center.data = (center + x[0]) / 2
            return x - center

        def counted(x):
            calls.data += 1
            return x * calls

        def reused(x):
            row = torch.zeros(6)
            return torch.stack([x[0] * row.add_(1) for _ in range(3)])

        def added_up(x):
            x, rows = x.clone().requires_grad_(), torch.zeros(2, 6)
            rows[0] += x[1]
            return torch.autograd.grad((rows * x[:2]).sum(), x)

        x, weigh, found = X.to(device), wrap(lambda x: x * weights, capture=True), []
        for change in (
            lambda: weights.data.mul_(2),
            lambda: weights.numpy().fill(5),
            lambda: setattr(weights, "data", torch.arange(6.0)),
        ):
            change()
            found.append(weigh(x))
        for step in centered, counted, reused, added_up, lambda x: frozen.to(x.device)(x):
            step = wrap(step)
            found += [step(x * n) for n in (1, 2, 3)]
        return found, center, calls

    both_ways(scenario)


def test_large_tensors_and_arrays_on_the_host_are_followed(both_ways):
    def scenario(device, wrap):
        size = 1_100_000
        tensor, array = torch.ones(size), np.ones(size, np.float32)
        counts, tally, bank = torch.zeros(size), np.zeros(size, np.float32), torch.zeros(size)

        def counted(x):
            counts.data += 1
            return x * counts[:6]

        def tallied(x):
            tally[:6] += 1
            return x * torch.tensor(tally[:6])

        def banked(x):
            bank[:6] += x[0].cpu()
            return x

        x, found = X.to(device), []
        steps = lambda x: x * tensor[-6:], lambda x: x * torch.from_numpy(2 * array[-6:])
        steps = [wrap(step, capture=True) for step in steps]
        for change in (lambda: 0, lambda: tensor.data.mul_(2), lambda: array.fill(3)):
            change()
            found += [step(x) for step in steps]
        for step in map(wrap, (counted, tallied, banked)):
            found += [step(x) for _ in range(3)]
        return found, counts[:6], tally[:6], bank[:6]

    both_ways(scenario)


def test_data_too_large_to_follow_is_refused_only_if_the_step_reads_it(backend):
    def run():
        tensor, array = torch.empty(2**24 + 1), np.empty(2**24 + 1, np.float32)
        x = X.to(load_backend(backend).device())
        wrap = partial(xlatrain.compile_step, backend=backend, capture=True)
        assert wrap(lambda x: x * len(array) / tensor.shape[0])(x).cpu().allclose(X)
        with pytest.raises(xlatrain.InputError, match="array, which is over 64 MiB on the host"):
            wrap(lambda x: x * torch.from_numpy(array[:6]))(x)

    on_device(run)


DRAWS = {
    "randn": lambda x: x + torch.randn(x.shape),
    "moved": lambda x: torch.rand(64).to(x.device),
    "type": lambda x: torch.randint(99, (64,)).type(x.type()),
    "filled": lambda x: x + torch.empty(64).uniform_(),
    "bernoulli": lambda x: x + torch.bernoulli(torch.full((64,), 0.5)),
    "randperm": lambda x: (x + torch.arange(64))[torch.randperm(64)],
}


def test_a_draw_on_the_cpu_is_new_at_each_call_unless_the_step_seeds_it(backend):
    def seeded(x):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return x + torch.rand(64)

    def draws():
        x, found = torch.zeros(64).to(load_backend(backend).device()), {}
        for name, draw in (DRAWS | {"seeded": seeded}).items():
            torch.manual_seed(0)
            step = xlatrain.compile_step(draw, capture=name in DRAWS or "auto", backend=backend)
            found[name] = torch.stack([step(x).cpu() for _ in range(3)])
        return found

    found = on_device(draws)
    assert found.pop("seeded").equal(seeded(torch.zeros(3, 64)))
    assert {name: len(v.unique(dim=0)) for name, v in found.items()} == dict.fromkeys(DRAWS, 3)


@pytest.mark.filterwarnings("ignore:.*(CUDA is not available|is deprecated)")
def test_a_loop_with_cudas_autocast_and_scaler(both_ways):
    def scenario(device, wrap):
        is_ours = isinstance(wrap, partial)
        autocast = torch.cuda.amp.autocast if is_ours else partial(torch.autocast, "cpu")
        model, scaler = small_net().to(device), torch.amp.GradScaler("cuda" if is_ours else "cpu")
        optimizer = optim.SGD(model.parameters(), 0.1)

        def step(x, y):
            optimizer.zero_grad()
            with autocast():
                output = model(x)
                with torch.autocast("cuda" if is_ours else "cpu", enabled=False):
                    exact = model(x)
            scaler.scale(F.cross_entropy(output.float(), y)).backward()
            scaler.step(optimizer)
            scaler.update()
            return output.dtype == torch.bfloat16, exact.dtype == torch.float32

        step = wrap(step, capture=True)
        return [step(X.to(device), Y.to(device)) for _ in range(3)], model.state_dict()

    assert both_ways(scenario, atol=5e-3)[0] == [(True, True)] * 3


@pytest.mark.filterwarnings("ignore:.*(CUDA is not available|is deprecated)")
def test_cudas_autocast_as_a_decorator(both_ways):
    def scenario(device, wrap):
        kind = "cuda" if isinstance(wrap, partial) else "cpu"
        model, compile_ = small_net().to(device), partial(wrap, capture=True)
        exact = torch.autocast(kind, enabled=False)(model.forward)

        @torch.autocast(kind)
        def step(x):
            return model(x), exact(x), model(x)

        if kind == "cuda":
            early = torch.autocast(kind, enabled=False)
            del early._was_asked_for  # As if it were made before xlatrain was imported.
            with pytest.raises(xlatrain.InputError, match="inside the function"):
                compile_(torch.autocast(kind)(early(model.forward)))(X.to(device))
        return [(y.dtype == torch.bfloat16, y.float()) for y in compile_(step)(X.to(device))]

    assert [is_bf16 for is_bf16, _ in both_ways(scenario, atol=2e-2)] == [True, False, True]


def test_a_scaler_may_be_updated_outside_the_step(both_ways):
    def scenario(device, wrap):
        model, scaler = small_net().to(device), torch.amp.GradScaler(device.type)
        optimizer = optim.SGD(model.parameters(), 0.1)

        def step(x):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)

        step = wrap(step)
        for _ in range(3):
            step(X.to(device))
            scaler.update()
        return model.state_dict()

    both_ways(scenario)


def with_indices(net, x):
    values, indices = F.adaptive_max_pool2d(net(x).round().view(2, 8, 16), (3, 7), True)
    return values + indices / 100


POOLS = {
    "average, 1d": lambda net, x: F.adaptive_avg_pool1d(net(x), 5),
    "average, larger": lambda net, x: F.adaptive_avg_pool2d(net(x).view(4, 4, 2, 8), (7, 3)),
    "average, 3d": lambda net, x: F.adaptive_avg_pool3d(net(x).view(2, 4, 4, 8), (3, None, 5)),
    "max, 1d": lambda net, x: F.adaptive_max_pool1d(net(x), 5),
    "max, with ties": with_indices,
    "max, 3d": lambda net, x: F.adaptive_max_pool3d(net(x).view(1, 2, 4, 4, 8), 3),
}


def test_adaptive_pooling_to_an_uneven_size(both_ways):
    both_ways(gradients_of(POOLS, lambda: nn.Linear(6, 16)))


def test_muon(both_ways):
    def scenario(device, wrap):
        torch.manual_seed(0)
        model = nn.Linear(6, 8, bias=False).to(device)
        optimizer = optim.Muon(model.parameters(), 0.05)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        step = wrap(step, capture=True)
        for _ in range(3):
            step(X.to(device))
        return model.state_dict()

    both_ways(scenario, atol=5e-3)  # It iterates in bf16. A weight moves by up to 0.1.


def test_adam_warms_up_from_a_rate_of_0(both_ways):
    def scenario(device, wrap):
        torch.manual_seed(0)
        model = nn.Embedding(4, 2).to(device)
        optimizer = optim.AdamW(model.parameters(), 0.1)
        schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)

        def step(rows):
            optimizer.zero_grad()
            model(rows).sum().backward()
            optimizer.step()

        step = wrap(step, capture=True)
        for _ in range(2):
            step(torch.tensor([0, 1]).to(device))  # The other rows have no gradient.
            schedule.step()
        return model.state_dict()

    both_ways(scenario)
