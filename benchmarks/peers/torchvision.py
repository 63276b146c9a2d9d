"""torchvision's usual CIFAR pipeline in a DataLoader. It only loads: no model, and no upload."""

import itertools

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.meters import Lap
from benchmarks.workloads import CROP, IMAGE_SIZE, MEAN, STD, Workload


class Pictures(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.images, self.labels = images.permute(0, 2, 3, 1).contiguous().numpy(), labels.tolist()
        # Cropping and flipping come first, where they are cheapest.
        side = images.shape[-1]
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(side, padding=round(CROP * side)),
                transforms.RandomHorizontalFlip(),
                transforms.Resize(IMAGE_SIZE),
                transforms.ToTensor(),
                transforms.Normalize(MEAN, STD, inplace=True),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def train(workload: Workload, steps: int, lap: Lap) -> None:
    # The row counts CPU time, to which more threads or workers would only add.
    torch.set_num_threads(1)
    loader = DataLoader(Pictures(*workload.data()), workload.batch_size, True, drop_last=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    next(batches)
    while lap():
        for _ in range(steps):
            next(batches)
