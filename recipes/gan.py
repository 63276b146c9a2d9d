"""The networks and the step of gan.yaml: a conditional GAN over small pictures."""

import torch
import torch.nn.functional as F
from torch import nn


class Conditional(nn.Module):
    """A perceptron over a flat input and an embedding of its class."""

    def __init__(self, inputs: int, outputs: int, classes: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(classes, 16)
        self.layers = nn.Sequential(
            *(nn.Linear(inputs + 16, width), nn.LeakyReLU(0.2)),
            *(nn.Linear(width, width), nn.LeakyReLU(0.2)),
            nn.Linear(width, outputs),
        )

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat([x.flatten(1), self.embed(labels)], 1))


class Gan(nn.Module):
    """`g` draws pictures, and `d` tells them from real ones. Called on labels, it draws those."""

    def __init__(
        self, num_classes: int, pixels: int = 64, noise: int = 16, width: int = 128
    ) -> None:
        super().__init__()
        self.noise = noise
        self.g = Conditional(noise, pixels, num_classes, width)
        self.d = Conditional(pixels, 1, num_classes, width)

    def forward(self, labels: torch.Tensor) -> torch.Tensor:
        return self.g(torch.randn(len(labels), self.noise, device=labels.device), labels).sigmoid()


def step(
    model: Gan, optimizers: dict[str, torch.optim.Optimizer], batch: tuple[torch.Tensor, ...]
) -> dict[str, torch.Tensor]:
    """Update the discriminator, and then the generator against the updated one."""
    real, labels = batch
    fake = model(labels)

    critic = F.softplus(-model.d(real, labels)) + F.softplus(model.d(fake.detach(), labels))
    optimizers["d"].zero_grad()
    critic.mean().backward()
    optimizers["d"].step()

    loss = F.softplus(-model.d(fake, labels)).mean()
    optimizers["g"].zero_grad()
    loss.backward()
    optimizers["g"].step()
    return {"loss": loss, "critic": critic.mean()}
