"""The table of rewrites: adding a row, the order of rows, and switching one off."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xlatrain
from xlatrain.backends import load_backend
from xlatrain.compiled import context
from xlatrain.compiled.context import step_context
from xlatrain.compiled.rewrite import Rewrite
from xlatrain.compiled.transforms.remat import recomputing

X = torch.linspace(-2, 2, 9)


def exact_gelu(call):
    call.kwargs["approximate"] = "none"
    return call.proceed()


class AddsItsCount:
    calls = 0

    def __call__(self, call):
        self.calls += 1
        return call.proceed() + self.calls


@pytest.fixture
def add_rows(monkeypatch):
    return lambda *rows: monkeypatch.setattr(context, "REWRITES", [*context.REWRITES, *rows])


@pytest.mark.parametrize("capture", [True, False])
def test_a_new_row_reaches_compile_step(add_rows, capture):
    add_rows(Rewrite("exact_gelu", exact_gelu, {F.gelu}))
    step = xlatrain.compile_step(nn.GELU("tanh"), capture=capture, backend="torch")
    torch.testing.assert_close(step(X), F.gelu(X))


@pytest.mark.parametrize(("without", "form"), [((), "none"), (["exact_gelu"], "tanh")])
def test_the_second_run_of_remat_has_the_rewrites_of_the_first(add_rows, without, form):
    add_rows(Rewrite("exact_gelu", exact_gelu, {F.gelu}))
    ours, plain = (X.clone().requires_grad_() for _ in range(2))
    module = nn.Sequential(nn.GELU("tanh"), nn.Tanh())
    with step_context(load_backend("torch"), without=without), recomputing([module]):
        module(ours).sum().backward()
    F.gelu(plain, approximate=form).tanh().sum().backward()
    torch.testing.assert_close(ours.grad, plain.grad)


def test_results_come_back_up_the_table_and_each_step_has_its_own_state(add_rows):
    doubles = Rewrite("doubles", lambda call: 2 * call.proceed(), {torch.sin})
    add_rows(doubles, Rewrite("counts", AddsItsCount, {torch.sin}))
    for _ in range(2):
        with step_context(None):
            found = torch.sin(X), torch.cos(X), torch.sin(X)
        torch.testing.assert_close(found, (2 * (X.sin() + 1), X.cos(), 2 * (X.sin() + 2)))


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"'chunks'.*chunked_loss"):
        step_context(None, without=["chunks"]).__enter__()
