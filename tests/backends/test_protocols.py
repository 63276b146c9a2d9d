"""What every back end promises: graphs, seeds, loops and donation, against plain PyTorch."""

import pytest
import torch
from devices import on_device
from runtimes import installed_backends

from xlatrain.backends import load_backend

PUBLIC_API = {"XLATRAIN_TORCH_TPU_PUBLIC_API": "1"}
WAYS = [pytest.param((name, {}), id=name) for name in installed_backends()]
if "torch_tpu" in installed_backends():
    WAYS.append(pytest.param(("torch_tpu", PUBLIC_API), id="torch.compile"))

pytestmark = pytest.mark.on_each_backend


@pytest.fixture(params=WAYS)
def run(request):
    """Gives what a function of the back end returns, from a process of its own."""
    name, environment = request.param

    def on_backend(function):
        backend = load_backend(name)
        return backend.download(function(backend))

    return lambda function: on_device(on_backend, function, environment=environment)


def test_one_program_loops_over_any_rows_with_a_seed_for_each(run):
    rows, seeds = torch.arange(12.0).view(6, 2), torch.arange(6) + 2**62

    def loop(backend):
        def noisy(total, row):
            noise = torch.rand_like(row)
            return total * 0.5 + row + noise, noise

        total, *columns = backend.upload((torch.zeros(2), rows, seeds))
        graph = backend.trace(noisy, *backend.upload((torch.zeros(2), torch.ones(2))))

        def steps(total, columns, scale, bounds):
            def body(total, row):
                return graph(total, row[0] * scale, seed=row[1])

            return backend.while_loop(body, total, columns, bounds)

        def given(start, stop):
            bounds = torch.tensor([start, stop], dtype=torch.int32)
            return columns, *backend.upload((torch.tensor(3.0), bounds))

        program = backend.compile(steps, total, *given(0, 1), donate=True)
        whole, noise = program(total, *given(0, 6))
        in_parts = backend.upload(torch.zeros(2))
        for start, stop in [(0, 1), (1, 5), (5, 6)]:
            in_parts, _ = program(in_parts, *given(start, stop))
        backend.set_seed(seeds[4].item())
        return whole, in_parts, noise, torch.rand_like(whole)

    whole, in_parts, noise, uncompiled = run(loop)
    expected = torch.zeros(2)
    for row in 3 * rows + noise:
        expected = expected * 0.5 + row
    torch.testing.assert_close(whole, expected)
    assert in_parts.equal(whole)
    assert len(noise.unique()) == 12
    assert uncompiled.equal(noise[4])


def test_a_loop_repeats_for_as_long_as_its_own_values_say(run):
    def collatz(backend):
        def body(carry, factor):
            _, number, steps = carry
            number = torch.where(number % 2 == 0, number // 2, number * factor + 1)
            return number != 1, number, steps + 1

        def count(number, factor):
            return backend.repeat_while(body, (number != 1, number, number * 0), factor)[2]

        given = [backend.upload((torch.tensor(start), torch.tensor(3))) for start in (27, 1, 6)]
        program = backend.compile(count, *given[0])
        return [program(*each) for each in given]

    assert [int(steps) for steps in run(collatz)] == [111, 0, 8]


def test_a_stock_module_and_optimizer_take_bound_tensors(run):
    def build():
        torch.manual_seed(0)
        nn = torch.nn
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def step(model, x):
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1, foreach=False).step()
        model.zero_grad()

    x = torch.linspace(-1, 1, 15).view(5, 3)

    def train(backend):
        model = build().to(backend.device())
        targets = list(model.parameters())

        def pure(weights, x):
            backend.assign(targets, [weight.clone() for weight in weights])
            step(model, x)
            return [target.detach().clone() for target in targets]

        weights, inputs = backend.upload(([w.data for w in build().parameters()], x))
        program = backend.compile(
            backend.trace(pure, weights, inputs), weights, inputs, donate=True
        )
        for _ in range(3):
            weights = program(weights, inputs)
        return weights

    expected = build()
    for _ in range(3):
        step(expected, x)
    torch.testing.assert_close(run(train), [weight.data for weight in expected.parameters()])


def constants_and_views(x):
    """Writes into tensors that started as constants, through views made before and after."""
    ramp = torch.arange(4.0, device=x.device)
    early = x[0] + ramp
    ramp += 1
    table = torch.zeros(3, 4, device=x.device)
    column = table[:, 1]
    table[1] = x[1] * ramp
    table.t()[2] += 5
    given = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=x.device).t()
    x[2, [0, 3]] = 7.0
    return early, table, column * 2, given.reshape(-1) * x[0], x, torch.ones(2, device=x.device)


def test_constants_views_and_writes_in_place(run):
    def twice(backend):
        x = backend.upload(torch.ones(3, 4))
        program = backend.compile(backend.trace(constants_and_views, x), x)
        program(x)[-1].add_(1)
        wider = backend.upload(torch.arange(20.0).view(4, 5))
        view = wider.t()[1:4]
        if backend.lazy:
            backend.lazy.materialize([view])
        return program(view), wider

    found, wider = run(twice)
    assert wider.equal(torch.arange(20.0).view(4, 5))
    torch.testing.assert_close(found, constants_and_views(wider.t()[1:4]))


def test_a_program_writes_its_result_over_donated_state(backend):
    def double():
        runtime = load_backend(backend)
        state = runtime.upload(torch.ones(1000))
        program = runtime.compile(lambda x: x * 2, state, donate=True)
        if backend == "torch_xla":
            import torch_xla

            address = torch_xla._XLAC._unsafe_buffer_pointer
            before, doubled = address(state), program(state)
            return runtime.download(doubled), address(doubled) == before
        doubled = runtime.download(program(state))
        try:
            runtime.download(state)
        except RuntimeError:
            return doubled, True
        return doubled, False

    doubled, was_reused = on_device(double)
    assert doubled.equal(torch.full((1000,), 2.0))
    assert was_reused == (backend != "torch")
