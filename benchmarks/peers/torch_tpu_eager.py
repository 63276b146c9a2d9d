"""A plain PyTorch loop on TorchTPU, in one of its eager modes."""

import itertools

import torch
from torch.nn.functional import cross_entropy

from benchmarks.meters import Lap
from benchmarks.peers import WARM_UP_STEPS
from benchmarks.workloads import Workload, sgd
from xlatrain.backends import load_backend


def train(workload: Workload, steps: int, lap: Lap, mode: str) -> None:
    device = load_backend("torch_tpu").device()
    torch.tpu.eager_mode = torch.tpu.EagerMode[mode]
    model = workload.model().to(device)
    optimizer, batches = sgd(model), workload.batches()

    def run(count: int) -> None:
        for inputs, labels in itertools.islice(batches, count):
            optimizer.zero_grad()
            cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()
        next(model.parameters()).cpu()
        torch.accelerator.synchronize()

    run(WARM_UP_STEPS)
    run(steps)  # The fusing mode compiles again for a longer run of operations.
    while lap():
        run(steps)
