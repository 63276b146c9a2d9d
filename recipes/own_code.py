"""The stream, the collate function, the device transform and the callback of own_code.yaml."""

import math
import random
from collections.abc import Iterator

import torch
from torch.utils.data import IterableDataset

Batch = tuple[torch.Tensor, torch.Tensor]


class Rings(IterableDataset):
    """Points on two rings, without end."""

    def __iter__(self) -> Iterator[dict[str, float]]:
        while True:
            ring, angle = random.randrange(2), random.uniform(0, math.tau)
            yield {
                "x": (ring + 1) * math.cos(angle),
                "y": (ring + 1) * math.sin(angle),
                "ring": ring,
            }


def rings() -> tuple[Rings, Rings]:
    return Rings(), Rings()


def collate(examples: list[dict[str, float]]) -> Batch:
    points = torch.tensor([[example["x"], example["y"]] for example in examples])
    return points, torch.tensor([example["ring"] for example in examples])


def add_radius(batch: Batch, training: bool) -> Batch:
    """Runs on the device, inside the compiled step."""
    points, labels = batch
    if training:
        points = points + 0.1 * torch.randn_like(points)
    return torch.cat([points, points.norm(dim=1, keepdim=True)], dim=1), labels


def good_enough(record: dict[str, float], accuracy: float) -> bool:
    return record.get("val_accuracy", 0) >= accuracy
