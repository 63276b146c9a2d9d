"""Plain PyTorch on the CPU, with no XLA."""

import itertools

import torch
from torch.nn.functional import cross_entropy

from benchmarks.meters import Lap
from benchmarks.peers import WARM_UP_STEPS
from benchmarks.workloads import Workload, sgd


def train(workload: Workload, steps: int, lap: Lap) -> None:
    torch.set_flush_denormal(True)  # As XLA does. Momentum decays into them, and they are slow.
    model = workload.model()
    optimizer, batches = sgd(model), workload.batches()

    def run(count: int) -> None:
        for inputs, labels in itertools.islice(batches, count):
            optimizer.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    run(WARM_UP_STEPS)
    while lap():
        run(steps)
