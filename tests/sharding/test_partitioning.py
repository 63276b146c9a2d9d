"""The rewrites of a graph that gathers shards, on three processes, against whole tensors."""

import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from devices import on_device
from torch.utils._python_dispatch import TorchDispatchMode

from xlatrain.backends import load_backend
from xlatrain.sharding.mesh import Mesh
from xlatrain.trees import tensors_in

pytestmark = pytest.mark.on_each_backend

CORES, LAYERS, WIDTH = 3, 16, 48


def through_a_view(w, g):
    flat = w.view(-1)
    w.mul_(g)
    flat[::2] += 1
    return w


def through_an_alias(w, g):
    w.detach().addcdiv_(g, g.abs().add_(1), value=0.5)
    return w


def read_before_and_after_a_change(w, g):
    before = w @ w.T
    w.add_(g)
    return (before - w @ w.T) @ g


def into_an_output(w, g):
    most = torch.zeros_like(w)
    torch.maximum(w, g, out=most)
    return torch.ones(w.shape).mul_(g).add_(most)


def by_rows_and_columns(w, g):
    rows, columns = g.square().mean(-1, True), g.square().sum(0)
    return w - g * (rows * columns).rsqrt() + w[0] * w.sum(1, keepdim=True)


def by_every_norm(w, g):
    norms = (torch.linalg.vector_norm(g.exp(), order) for order in (0, 1, 2, torch.inf, -torch.inf))
    return w / sum(norms) + (g + 1).mean() + g.sum([]) + g.max() + g.std() + (g > 0).sum()


UPDATES = [
    through_a_view,
    through_an_alias,
    read_before_and_after_a_change,
    into_an_output,
    by_rows_and_columns,
    by_every_norm,
    lambda w, g: w.addmm_(g @ g.T, g, alpha=0.1),
    lambda w, g: (g.T.contiguous().T + w).T.flatten().cumsum(0).view_as(w),
    lambda w, g: torch._foreach_add([w], [g])[0].bfloat16().float(),
]
# The last two leave padding, and in the very last a whole shard is padding.
LAYOUTS = [((6, 4), 0, 0), ((4, 6), 1, 1), ((6, 6), 0, 1), ((5, 7), 1, 1), ((2, 4), 0, 0)]


def operands(shape):
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).unbind()


def layers():
    return torch.randn(LAYERS, WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / 6


def gradients_of(weights, x):
    weights = [weight.detach().requires_grad_() for weight in weights]
    for weight in weights:
        x = torch.nn.functional.linear(x, weight).tanh()
    return torch.autograd.grad(x.square().mean(), weights)


def rows_of(core):
    return torch.linspace(-1, core, WIDTH)[None]


class PeakBytes(TorchDispatchMode):
    """The most that the results of operations held at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.alive.update(tensor.untyped_storage() for tensor in tensors_in(result))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def on_core(core):
    backend, mesh = load_backend("torch"), Mesh.of({}, [[i] for i in range(CORES)], core)
    sharding, found = backend.sharding, {}

    def spec(dim):
        return tuple("data" if i == dim else None for i in range(2))

    def updated(update, dim, *shards):
        return sharding.pin(update(*map(torch.clone, sharding.gather(shards))), mesh, spec(dim))

    def differentiated(shards, x):
        return list(map(sharding.scatter, gradients_of(sharding.gather(shards), x), shards))

    for number, update in enumerate(UPDATES):
        for layout in LAYOUTS:
            shape, *dims = layout
            given = list(map(sharding.upload_sharded, operands(shape), [mesh] * 2, map(spec, dims)))
            graph = backend.trace(partial(updated, update, dims[0]), *given)
            found[number, layout] = sharding.gather(graph(*given))
            found["code", number, layout] = graph.module.code

    given = [sharding.upload_sharded(weight, mesh, spec(1)) for weight in layers()], rows_of(core)
    graph = backend.trace(differentiated, *given)
    with PeakBytes() as memory:
        gradients = graph(*given)
    found |= {"gradients": torch.stack(sharding.gather(gradients)), "peak": memory.peak}
    torch.save(found, f"core-{core}")


@pytest.fixture(scope="module")
def by_core(tmp_path_factory):
    def run(folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            load_backend("torch").spawn(on_core, "each core")
            return [torch.load(Path(f"core-{core}")) for core in range(CORES)]

    return on_device(run, tmp_path_factory.mktemp("cores"), devices=CORES)


@pytest.mark.parametrize("number", range(len(UPDATES)))
def test_an_update_of_shards_is_that_of_the_whole_and_one_program(by_core, number):
    for layout in LAYOUTS:
        expected = UPDATES[number](*map(torch.clone, operands(layout[0])))
        for found in by_core:
            torch.testing.assert_close(found[number, layout], expected, msg=str(layout).__add__)
        assert len({found["code", number, layout] for found in by_core}) == 1


def test_an_elementwise_update_gathers_nothing(by_core):
    for layout in LAYOUTS:
        code = by_core[0]["code", UPDATES.index(through_an_alias), layout]
        assert ("sharding_gather(" in code) == (layout[1] != layout[2])


def test_a_pass_holds_a_few_whole_weights_at_a_time(by_core):
    batch = torch.cat([rows_of(core) for core in range(CORES)])
    for found in by_core:
        torch.testing.assert_close(found["gradients"], torch.stack(gradients_of(layers(), batch)))
        # Without the rewrites, it would hold all of the weights and all of their gradients.
        assert found["peak"] < layers().nbytes
