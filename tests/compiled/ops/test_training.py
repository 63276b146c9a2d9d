"""Through the trainer: a step of corrected operations is replayed, and trains as PyTorch does."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from xlatrain import Trainer


def test_a_step_of_corrected_operations_ends_with_pytorchs_weights(backend):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Sequential(
                nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ELU(), nn.MaxPool2d(2), nn.Flatten()
            )
            self.head = nn.Parameter(torch.randn(12, 3, dtype=torch.cfloat) / 4)

        def train(self, mode=True):
            super().train(mode).features[1].eval()
            return self

        def forward(self, x):
            found = self.features(F.interpolate(x, scale_factor=1.3, mode="bilinear"))
            return (torch.complex(found, found.flip(1)) @ self.head).abs()

    def objective(model, batch):
        x = batch[0].detach().requires_grad_()
        scores = model(x)
        if scores.device.type == "xla":
            import torch_xla

            torch_xla.sync()
        (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        losses = map(F.cross_entropy, scores, batch[1] // 3600 % 3)
        return sum(losses) / len(scores) + slope.square().mean()

    torch.manual_seed(0)
    model, data = Net().train(), (torch.randn(4, 2, 5, 5), 1700002790 + 1800 * torch.arange(4))
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        objective(plain, data).backward()
        optimizer.step()
    settings = {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 4, "max_steps": 5}
    settings |= {"backend": backend, "capture": True}
    result = Trainer(model=model, data=data, objective=objective, **settings).fit()
    torch.testing.assert_close(result.model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
