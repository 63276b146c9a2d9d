"""Each common mistake gets a short message with its cause."""

import pytest
import torch
from harness import xlatrain
from reference import blobs, small_net
from torch import nn

from xlatrain import InputError, Trainer

X, Y = blobs(64)


def refusal(**keys):
    with pytest.raises(InputError) as caught:
        Trainer(**{"model": small_net(), "data": (X, Y), **keys}).fit()
    assert "Traceback" not in str(caught.value)
    return str(caught.value)


def test_a_label_outside_the_classes():
    labels = Y.clone()
    labels[17] = 3
    assert "label 3, but the model has 3 classes" in refusal(data=(X, labels), cores=2)


def test_less_data_than_one_global_batch(tmp_path):
    assert "64 examples, fewer than one global batch of 128" in refusal(cores=4)
    assert not list(tmp_path.glob("runs/*"))


def test_examples_of_different_shapes():
    examples = [(torch.zeros(7 if i == 5 else 6), 0) for i in range(32)]
    message = refusal(data=torch.utils.data.Subset(examples, range(32)))
    assert "example 5 is ([7], 'int')" in message


def test_a_parameter_that_the_model_leaves_on_the_cpu():
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x) + unregistered

    unregistered = nn.Parameter(torch.ones(3))
    message = refusal(model=Net(6, 3))
    assert "Keep it in the model" in message
    assert "return super().forward(x) + unregistered" in message


@pytest.mark.parametrize(("device", "cause"), [("cuda", "no CUDA"), ("xla", "too early")])
def test_a_model_moved_by_hand(device, cause):
    message = refusal(model=lambda: nn.Linear(6, 3).to(device))
    assert cause in message
    assert "nn.Linear(6, 3).to(device)" in message


def test_a_weight_changed_through_its_data():
    class Net(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.01, 0.01)
            return super().forward(x)

    assert "changes its parameter weight in place" in refusal(model=Net(6, 3))


def test_a_gradient_hook_that_a_copy_would_lose():
    model = nn.Linear(6, 3)
    model.bias.register_hook(torch.sign)
    assert "bias has a gradient hook" in refusal(model=model)


def test_a_bad_recipe_exits_with_2(tmp_path):
    (tmp_path / "r.yaml").write_text("model: mlp\ndata: digits\nepoch: 3\n")
    printed = xlatrain("r.yaml", status=2)
    assert "r.yaml" in printed and "3" in printed and "'epochs'" in printed
