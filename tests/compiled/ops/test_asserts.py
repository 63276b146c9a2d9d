"""Where PyTorch raises on a value, a compiled step raises too, and nowhere else."""

import math
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from devices import on_device
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions, nn

from xlatrain import InputError, RunError, Trainer, compile_step
from xlatrain.backends import load_backend
from xlatrain.compiled.ops import value_checks

X = torch.arange(1.0, 13).view(3, 4)
CUBE = torch.arange(24.0).view(2, 3, 4)


def written(x, index):
    x = x.clone()
    x[index] = 0.0
    return x


def rows(x):
    return torch.arange(len(x), device=x.device)


def halved_in_place(k):
    whole = k * 0 + 7
    whole //= k
    return whole


def summed_by_row(x, k):
    return torch.func.vmap(lambda row, i: row.gather(0, i[None]))(x, k)


# Each is called on X and three indices, the second of which is each of VALUES in turn.
VALUES = 2, -1, 0, 3, 4, -4, -5, 12, -100, 2**32
OF_INDICES = {
    "gather": lambda x, k: x.gather(1, k[:, None]),
    "gather by keywords": lambda x, k: torch.gather(input=x, axis=-1, index=k[:, None]),
    "gather under vmap": summed_by_row,
    "scatter_": lambda x, k: x.clone().scatter_(1, k[:, None], 0.0),
    "scatter_add": lambda x, k: x.scatter_add(1, k[:, None], x),
    "scatter_reduce": lambda x, k: x.scatter_reduce(1, k[:, None], -x, "amin"),
    "index_select": lambda x, k: x.index_select(0, k),
    "index_add": lambda x, k: x.index_add(0, k, x),
    "index_copy": lambda x, k: x.index_copy(0, k[1:2], -x[:1]),
    "index_fill": lambda x, k: x.index_fill(1, k, 0.0),
    "index_put": lambda x, k: x.index_put((k,), x, accumulate=True),
    "take": lambda x, k: x.take(k),
    "put": lambda x, k: x.put(k[1:2], -x[0, :1]),
    "take_along_dim": lambda x, k: x.take_along_dim(k[:, None], 1),
    "x[k]": lambda x, k: x[k],
    "x[rows, k]": lambda x, k: x[rows(x), k],
    "x[None, ..., k]": lambda x, k: x[None, ..., k],
    "x[k] = 0": written,
    "one_hot": lambda x, k: F.one_hot(k, 4),
    "embedding": lambda x, k: F.embedding(k, x),
    "embedding_bag": lambda x, k: F.embedding_bag(k[None], -x, mode="max"),
    "bags' offsets": lambda x, k: F.embedding_bag(
        rows(x), -x, k[:2].abs() * rows(x)[:2], mode="max"
    ),
    "max_unpool": lambda x, k: F.max_unpool1d(x[None, :1, :1], k[None, None, 1:2], 4),
    "masked_scatter": lambda x, k: x.masked_scatter(k[:, None] < 1, x[0, :3]),
    "cross_entropy": F.cross_entropy,
    "nll_loss": lambda x, k: F.nll_loss(x, k, ignore_index=-1),
    "multi_margin_loss": F.multi_margin_loss,
    "a // k": lambda x, k: x[:, 0].long() // k,
    "a //= k": lambda x, k: halved_in_place(k),
    "a % k": lambda x, k: x[:, 0].long() % k,
    "7 // k": lambda x, k: 7 // k,
    "7 % k": lambda x, k: 7 % k,
    "fmod": lambda x, k: torch.fmod(x[:, 0].long(), k),
    "div": lambda x, k: torch.div(x[:, 0].long(), k, rounding_mode="trunc"),
    "true division": lambda x, k: torch.div(x[:, 0].long(), k),
    "floats // k": lambda x, k: x[:, 0] // k,
    "bce input": lambda x, k: F.binary_cross_entropy(k / 3, x[:, 0] / 12),
    "bce target": lambda x, k: F.binary_cross_entropy(x[:, 0] / 12, k / 3),
    "bernoulli": lambda x, k: torch.bernoulli(k / 3) * 0,
    "multinomial": lambda x, k: torch.multinomial(k.float(), 1) * 0,
    "normal": lambda x, k: torch.normal(x[:, 0], k.float()).isnan(),
    "a scale": lambda x, k: distributions.Normal(x[:, 0], k.float()).entropy(),
    "a support": lambda x, k: distributions.Bernoulli(logits=x[:, 0]).log_prob(
        (k - 1).float() / 2 * (k != 2)
    ),
    "categorical": lambda x, k: distributions.Categorical(x / 20).log_prob(k),
    "inverse": lambda x, k: torch.linalg.inv(torch.diag(k.float())),
    "solve": lambda x, k: torch.linalg.solve(torch.diag(k.float()), x),
    "cholesky": lambda x, k: torch.linalg.cholesky(torch.diag(k.float())),
}
# These are at fault whatever the indices.
CONSTANT = {
    "a list": lambda x, k: x[:, [0, 4]],
    "an array": lambda x, k: x[np.array([3])],
    "a CPU tensor": lambda x, k: written(x, torch.tensor([-4])),
    "an integer": lambda x, k: x[3],
    "k // 0": lambda x, k: k // 0,
}


def indices(value):
    return torch.tensor([1, value, 1])


def outcome(function, *arguments):
    try:
        return function(*arguments).cpu()
    except (InputError, RuntimeError, IndexError, ValueError) as error:
        return f"{type(error).__name__}: {error}"


def all_outcomes(name):
    from xlatrain.compiled.live import compile_step as step

    step._CALLS_BETWEEN_CHECKS = 1  # One program then serves all the values.
    backend, found = load_backend(name), {}
    for case, function in (OF_INDICES | CONSTANT).items():
        compiled = compile_step(function, backend=name)
        for value in VALUES if case in OF_INDICES else VALUES[:1]:
            found[case, value] = outcome(compiled, *backend.upload((X, indices(value))))
    return found


@pytest.fixture(scope="module")
def outcomes(backend):
    return on_device(all_outcomes, backend)


@pytest.mark.xdist_group("asserts")
@pytest.mark.parametrize("case", OF_INDICES | CONSTANT)
def test_a_step_raises_where_pytorch_does_and_else_gives_its_answer(outcomes, case):
    for value in VALUES if case in OF_INDICES else VALUES[:1]:
        theirs = outcome((OF_INDICES | CONSTANT)[case], X, indices(value))
        ours = outcomes[case, value]
        assert isinstance(ours, str) == isinstance(theirs, str), (value, ours, theirs)
        if not isinstance(theirs, str):
            torch.testing.assert_close(
                ours, theirs, equal_nan=True, msg=f"{value}: {ours} {theirs}"
            )


@pytest.mark.xdist_group("asserts")
def test_the_error_names_the_index_and_the_size(outcomes, backend):
    assert "label 12, but the model has 4 classes" in outcomes["one_hot", 12]
    ours = "index -100 in gather is outside a dimension of size 4"
    assert ("index -100 is out of" if backend == "torch" else ours) in outcomes["gather", -100]


_LISTS = st.lists(st.integers(-5, 4), min_size=1, max_size=1)
_PARTS = st.one_of(
    st.sampled_from([None, slice(None), 0, True, torch.tensor([True, False])]),
    _LISTS,
    _LISTS.map(torch.tensor),
    _LISTS.map(np.array),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(_PARTS, max_size=4), st.integers(0, 6), st.sampled_from([tuple, list]))
def test_any_subscript_is_out_of_range_just_when_pytorch_says_so(parts, ellipsis, kind):
    if ellipsis <= len(parts):
        parts = [*parts[:ellipsis], ..., *parts[ellipsis:]]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a list stands for a tuple.
        theirs = outcome(CUBE.__getitem__, kind(parts))
    is_at_fault = any(value for _, value in value_checks._subscript(CUBE, kind(parts)))
    if not isinstance(theirs, str) or "out of bounds" in theirs:
        assert is_at_fault == isinstance(theirs, str)


_LAST_CALL = """
import torch, xlatrain
step = xlatrain.compile_step(lambda labels: torch.nn.functional.one_hot(labels, 3))
step(torch.tensor([2])), step(torch.tensor([3]))
"""


@pytest.mark.cold
def test_a_fault_in_a_loops_last_call_is_told_at_exit():
    done = subprocess.run([sys.executable, "-c", _LAST_CALL], capture_output=True, text=True)
    assert "label 3, but the model has 3 classes" in done.stderr


def focal(scores, labels):
    picked = scores.log_softmax(1).gather(1, labels[:, None])
    return -((1 - picked.exp()) ** 2 * picked).mean()


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.eye(3))

    def forward(self, ids):
        return self.table[ids]


def test_the_trainer_raises_in_training_evaluation_and_prediction(backend):
    good = torch.arange(8) % 3
    common = {"loss": focal, "batch_size": 4, "epochs": 1, "backend": backend, "cores": 1}
    at_fault = pytest.raises((InputError, RunError), match="index 3")
    with at_fault:
        Trainer(model=Lookup(), data=(good, good + 1), output_dir="bad", **common).fit()
    trainer = Trainer(model=Lookup(), data=(good, good), output_dir="good", **common)
    trainer.fit()
    with at_fault:
        trainer.evaluate((good, good + 1))
    with at_fault:
        trainer.predict(good + 1)


HOLED = torch.arange(-16.0, 16).view(2, 4, 4)
HOLED[0, 0, 1] = HOLED[1, 2, 0] = math.nan


def maxima(x):
    groups = torch.arange(4, device=x.device).expand(2, 4, 4) // 2
    wide = x.flatten(1).repeat(1, 64)
    return [
        *(x.max(), x.min(), wide.amax(1), wide.amin(1), *x.max(2), *x.min(1)),
        *(x.relu(), F.relu6(x), x.clamp(min=0), x.clamp(-1, 1), x.clamp_max(1), F.hardtanh(x)),
        *(torch.maximum(x, x.flip(2)), torch.minimum(x, x.flip(2)), x.flip(2).clamp(min=x)),
        *(F.max_pool1d(x, 2), F.max_pool2d(x, 2), F.adaptive_max_pool2d(x, 2), x.argmax(2)),
        *(x.cummax(2).values, x.norm(math.inf), x.scatter_reduce(2, groups, x, "amax")),
        *(x.scatter_reduce(2, groups, x, "amin"), x.bfloat16().amax(2)),
        F.max_pool2d(torch.where(x < 0, -math.inf, torch.finfo().min), 2),
    ]


def maxima_without_flags(name):
    os.environ.pop("XLA_FLAGS")
    backend = load_backend(name)
    x = backend.upload(HOLED)
    backend.download(x.max())  # By now XLA has read its flags.
    return [
        backend.download(compile_step(maxima, backend=name, capture=c)(x)) for c in ("auto", False)
    ]


def test_a_maximum_keeps_nan_in_a_process_that_set_no_flags(backend):
    for found in on_device(maxima_without_flags, backend):
        torch.testing.assert_close(found, maxima(HOLED), equal_nan=True)
