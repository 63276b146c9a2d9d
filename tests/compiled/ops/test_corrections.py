"""Ordinary code that a runtime gets wrong, at the sizes and values where it shows."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from devices import on_device
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from xlatrain.backends import load_backend
from xlatrain.backends.protocols import Untraceable
from xlatrain.compiled.context import step_context


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def penalty(function):
    """The squared slope, whose gradient is of the second order."""

    def run(x):
        (slope,) = torch.autograd.grad(function(x.tanh()).sum(), x, create_graph=True)
        return slope.square()

    return run


class Packed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(3, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        packed = pack_padded_sequence(x, torch.tensor([1, 3, 2]), True, enforce_sorted=False)
        return pad_packed_sequence(self.layer(packed)[0], True)[0]


class Halved(nn.Sequential):
    """As under autocast, with fp32 weights and an input in bf16."""

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return tree_leaves(super().forward(x.bfloat16()))[0].float()


def teacher(x):
    with torch.inference_mode():
        steps = (x > 0).cumsum(0)[1:]
    return x[1:] * steps.clone()


def spectral(x, weights):
    mixed = torch.einsum("bi,io->bo", torch.complex(x, x.flip(1)), weights)
    return (mixed / (mixed + 3)).T.abs() + mixed.conj().T.imag + mixed.mean().angle()


torch.manual_seed(0)
EDGES = torch.tensor([-3.0, -0.01, 0, 3, 6, 7])
STAMPS = torch.tensor([1700002790, 20241299, -(2**24) - 1, 2**62 + 12345])
FAR = random(8, 4, 6) + 1000
IMAGE = random(1, 2, 5, 7)
CASES = {
    "elu": (F.elu, EDGES),
    "selu": (F.selu, EDGES),
    "celu in place": (lambda x: F.celu(x * 1, 0.5, inplace=True), EDGES),
    "leaky relu": (F.leaky_relu, EDGES),
    "mish": (F.mish, EDGES),
    "relu6": (F.relu6, EDGES),
    "hardswish": (F.hardswish, EDGES),
    "max pool twice": (penalty(lambda x: F.max_pool2d(x, 3, 2, 1).square()), IMAGE),
    "average pool twice": (penalty(lambda x: F.avg_pool2d(x, 2, ceil_mode=True).square()), IMAGE),
    "einsum twice": (penalty(lambda x: torch.einsum("bcij,bckj->bik", x, x)), IMAGE),
    "frozen batch norm": (nn.BatchNorm2d(2).eval(), IMAGE),
    "batch norm far from 0": (nn.BatchNorm1d(4), FAR),
    "layer norm far from 0": (nn.LayerNorm(6), FAR),
    "group norm far from 0": (nn.GroupNorm(2, 4), FAR),
    "instance norm far from 0": (nn.InstanceNorm1d(4, track_running_stats=True), FAR),
    "layer norm of bf16": (Halved(nn.LayerNorm(7)), IMAGE),
    "group norm of bf16": (Halved(nn.GroupNorm(1, 2)), IMAGE),
    "batch norm of bf16": (Halved(nn.BatchNorm2d(2)), IMAGE),
    "gru of bf16": (Halved(nn.modules.rnn.GRU(7, 3)), IMAGE[0]),
    "indices apart": (lambda x: x[:, [0, 1], :, [0, 1]], random(3, 3, 3, 3)),
    "dilated pool twice": (penalty(lambda x: F.max_pool1d(x[0], 2, 1, 1, 2).square()), IMAGE),
    "cummin": (lambda x: x.cummin(0).values, EDGES),
    "halved": (lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear"), IMAGE),
    "enlarged": (lambda x: F.interpolate(x, scale_factor=1.7), IMAGE),
    "pixel shuffle": (lambda x: F.pixel_shuffle(x, 2)[..., -1], random(1, 4, 2, 3)),
    "floor division": (lambda x: torch.stack([x // 3600 % 24, x // -7, 2**40 // x]), STAMPS),
    "truncating division": (lambda x: x.clone().div_(100, rounding_mode="trunc"), STAMPS),
    "cumsum of bools": (lambda x: (x > 0).cumsum(0), EDGES),
    "norms": (lambda x: torch.stack([x.norm(math.inf), x.norm(-math.inf), x.norm(0)]), IMAGE),
    "arange": (lambda x: torch.arange(0, 100, 0.1, device=x.device), EDGES),
    "arange in bf16": (lambda x: torch.arange(600, dtype=torch.bfloat16, device=x.device), EDGES),
    "one example's loss": (F.cross_entropy, EDGES, torch.tensor(2)),
    "masked logsumexp": (lambda x: x.logsumexp(1), torch.tensor([[0, 1], [-math.inf] * 2])),
    "log determinant": (lambda x: torch.slogdet(x)[1], random(2, 3, 3)),
    "packed lstm": (Packed(nn.LSTM), random(3, 3, 3)),
    "packed gru": (Packed(nn.modules.rnn.GRU), random(3, 3, 3)),
    "packed rnn": (Packed(nn.RNN), random(3, 3, 3)),
    "inference mode": (teacher, EDGES),
    "inverse fft twice": (penalty(lambda x: torch.fft.irfft(x, dim=-2).square()), IMAGE[0]),
    "complex weights": (spectral, random(3, 4), random(4, 2, dtype=torch.cfloat)),
}


def step_of(name):
    """A function that gives the case's output, gradients and buffers; and its arguments."""
    function, *inputs = copy.deepcopy(CASES[name])
    module = function if isinstance(function, nn.Module) else nn.Module()

    def step(weights, buffers, *inputs):
        leaves = [*inputs, *weights.values()]
        leaves = [t.requires_grad_() for t in leaves if t.is_floating_point() or t.is_complex()]
        if function is module:
            output = functional_call(module, (weights, buffers), inputs)
        else:
            output = function(*inputs)
        found = [output, *buffers.values()]
        if output.requires_grad:
            along = random(output.numel()).view(output.shape).to(output.device)
            found += torch.autograd.grad(output, leaves, along)
        return [tensor.detach() for tensor in found]

    return step, (dict(module.named_parameters()), dict(module.named_buffers()), *inputs)


def run_compiled(backend, step, *arguments):
    given = backend.upload(arguments)
    try:
        graph = backend.trace(step_context(backend)(step), *given)
    except Untraceable:
        return backend.download(step_context(backend)(step)(*given))
    given = backend.upload(torch.tensor(0)), *given
    program = backend.compile(lambda seed, *rest: graph(*rest, seed=seed), *given)
    return backend.download(program(*given))


def all_results(backend):
    found = {}
    for name in CASES:
        step, arguments = step_of(name)
        try:
            found[name] = run_compiled(load_backend(backend), step, *arguments)
        except Exception as error:
            found[name] = repr(error)
    return found


@pytest.fixture(scope="module")
def compiled(backend):
    return on_device(all_results, backend)


@pytest.mark.xdist_group("corrections")
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_pytorchs(compiled, name):
    assert not isinstance(compiled[name], str), compiled[name]
    step, arguments = step_of(name)
    tolerance = 0.06 if "of bf16" in name else 2e-3 if "far" in name else 2e-5
    for ours, theirs in zip(compiled[name], step(*arguments), strict=True):
        exact = not theirs.is_floating_point() and not theirs.is_complex()
        close = {} if exact else {"rtol": 1e-5, "atol": tolerance, "equal_nan": True}
        torch.testing.assert_close(ours, theirs, **close)


def dropped_shares(backend):
    def step(ones):
        masks = F.dropout(ones, 0.001), 1 - torch.bernoulli(ones * 0.001), F.dropout(ones, 0.1)
        return torch.stack([(mask == 0).float().mean() for mask in masks])

    backend = load_backend(backend)
    ones = backend.upload(torch.ones(2000, 1000).bfloat16())
    with step_context(backend):
        return backend.download(step(ones)).tolist()


def test_dropout_keeps_its_rate_in_bf16(backend):
    assert on_device(dropped_shares, backend) == [
        pytest.approx(0.001, rel=0.1),
        pytest.approx(0.001, rel=0.1),
        pytest.approx(0.1, rel=0.007),
    ]


def executions_around_markers():
    import torch_xla
    import torch_xla.core.xla_model as xm
    from torch_xla.debug.metrics import metric_data

    doubled = torch.ones(3).to(torch_xla.device()) * 2
    with step_context(load_backend()):
        with step_context(load_backend()):
            torch_xla.sync(wait=True)
        xm.mark_step(wait=True)
    inside = metric_data("ExecuteTime")
    torch_xla.sync(wait=True)
    return inside, metric_data("ExecuteTime")[0], doubled.cpu().tolist()


def test_a_step_marker_does_nothing_inside_a_step_and_works_after_it():
    assert on_device(executions_around_markers) == (None, 1, [2, 2, 2])
