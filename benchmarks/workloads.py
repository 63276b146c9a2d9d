"""The models, data and optimizer that every peer trains."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from xlatrain.data.sources.vision.mnist import read_idx

# Low enough for ResNet-50 to stay finite on noise at batch 2.
LR, MOMENTUM = 1e-4, 0.9
FASHION_MNIST_FILES = ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz")
# The feed row's transforms.
IMAGE_SIZE, CROP, MEAN, STD = 224, 0.125, [0.4914, 0.4822, 0.4465], [0.247, 0.2435, 0.2616]
_CLASSES, _VOCABULARY, _TOKENS = 10, 1000, 32

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Workload:
    architecture: Callable[[], nn.Module]
    data: Callable[[], Any]
    batch_size: int = 32

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.architecture()

    def batches(self) -> Iterator[Batch]:
        """Slices of tensors in memory, for ever: the cheapest loader that a peer could have."""
        inputs, labels = self.data()
        size = self.batch_size
        starts = range(0, len(labels) - size + 1, size)
        return ((inputs[i : i + size], labels[i : i + size]) for i in itertools.cycle(starts))

    def keys(self) -> dict[str, Any]:
        """The recipe's keys for this training, but for the model and the data."""
        optimizer = {"name": "sgd", "lr": LR, "momentum": MOMENTUM}
        return {"optimizer": optimizer, "batch_size": self.batch_size}


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM)


def mlp(folder: Path) -> Workload:
    return Workload(_mlp, partial(_fashion_mnist, folder))


def cnn(folder: Path) -> Workload:
    return Workload(_cnn, partial(_fashion_mnist, folder))


def resnet(depth: int, batch_size: int) -> Workload:
    return Workload(partial(_resnet, depth), _float_images, batch_size)


def transformer() -> Workload:
    return Workload(_Transformer, _sentences)


def feed() -> Workload:
    return Workload(_mean_colour, _byte_images)


def stream(examples: int) -> Workload:
    return Workload(_mean_colour, partial(_ImagesOnDemand, examples))


def _mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(784, 256), nn.ReLU()),
        *(nn.Linear(256, 128), nn.ReLU()),
        nn.Linear(128, _CLASSES),
    )


def _cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, _CLASSES),
    )


def _resnet(depth: int) -> nn.Module:
    from torchvision.models import get_model  # Slow to import, and few rows need it.

    # Without zeros, ResNet-50 can diverge at a tiny batch, and xlatrain would stop the run.
    return get_model(f"resnet{depth}", num_classes=_CLASSES, zero_init_residual=True)


def _mean_colour() -> nn.Module:
    """Next to no work, for the rows that are about data."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, _CLASSES))


class _Transformer(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.words = nn.Embedding(_VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(_TOKENS, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.words(tokens) + self.positions).mean(1))


def _fashion_mnist(folder: Path) -> Batch:
    images, labels = (torch.from_numpy(read_idx(folder / name)) for name in FASHION_MNIST_FILES)
    return images[:, None] / 255, labels.long()


def _noise(values: int, shape: tuple[int, ...], dtype: torch.dtype) -> Batch:
    """Speed does not depend on what the examples show."""
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(0))
    return draw(values, shape, dtype=dtype), draw(_CLASSES, shape[:1])


def _byte_images(count: int = 50_000) -> Batch:
    return _noise(256, (count, 3, 32, 32), torch.uint8)


def _float_images() -> Batch:
    images, labels = _byte_images(4096)
    return images / 255, labels


def _sentences() -> Batch:
    return _noise(_VOCABULARY, (16_384, _TOKENS), torch.int64)


@dataclass
class _ImagesOnDemand(Dataset[tuple[Tensor, int]]):
    """48 KiB each, so that a run that kept them would show it."""

    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.full((3, 64, 64), index / self.count), index % _CLASSES
