"""A large model's first optimizer state is found without a full-sized step."""

import pytest
import torch

from xlatrain.errors import InputError
from xlatrain.optim import priming
from xlatrain.recipe.schema import Optimizer


class Anchored(torch.optim.Optimizer):
    """Its state starts from the weights, or from their size."""

    def __init__(self, weights, start):
        super().__init__(weights, {})
        self.start = start

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            anchor = self.state[weight].setdefault("anchor", self.start(weight))
            weight.sub_(weight.grad * anchor)


OPTIMIZERS = {
    "AdamW": (torch.optim.AdamW, True),
    "SGD": (lambda weights: torch.optim.SGD(weights, momentum=0.9), True),
    "NAdam": (torch.optim.NAdam, True),
    "Rprop": (torch.optim.Rprop, None),
    "Adagrad": (lambda weights: torch.optim.Adagrad(weights, initial_accumulator_value=0.1), True),
    "Adafactor": (torch.optim.Adafactor, None),
    "weights": (lambda weights: Anchored(weights, torch.clone), False),
    "size": (lambda ws: Anchored(ws, lambda w: torch.full_like(w, 1 / w.numel())), False),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_is_the_state_that_full_sized_trials_find(name, monkeypatch):
    factory, is_constant = OPTIMIZERS[name]
    section, weights = Optimizer(name=factory), dict(torch.nn.Linear(20, 30).named_parameters())
    expected = priming.initial_state(section, weights)
    monkeypatch.setattr(priming, "_MOST_TRIED_WHOLE", 0)
    found = priming.initial_state(section, weights)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    if is_constant is not None:
        sizes = {tensor.untyped_storage().nbytes() for tensor in found["weight"].values()}
        assert (max(sizes) < 100) == is_constant


class LooksAhead(torch.optim.SGD):
    def step(self, evaluate=None):
        evaluate()
        super().step()


@pytest.mark.parametrize("factory", [torch.optim.LBFGS, LooksAhead])
def test_an_optimizer_that_needs_a_closure_is_refused(factory):
    weights = dict(torch.nn.Linear(2, 3).named_parameters())
    with pytest.raises(InputError, match=f"{factory.__name__} needs a closure.*compile_step"):
        priming.initial_state(Optimizer(name=factory), weights)
