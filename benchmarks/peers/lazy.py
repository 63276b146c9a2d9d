"""The loop of the PyTorch/XLA tutorials, without their `loss.item()`."""

import itertools
from collections.abc import Callable

import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.meters import Lap
from benchmarks.peers import WARM_UP_STEPS
from benchmarks.workloads import Workload, sgd


def train(workload: Workload, steps: int, lap: Lap, wrap: Callable | None = None) -> None:
    device = torch_xla.device()
    model = workload.model().to(device)
    optimizer, batches = sgd(model), workload.batches()

    def train_step(inputs: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        xm.optimizer_step(optimizer)

    step = wrap(train_step, modules=[model], optimizers=[optimizer]) if wrap else train_step

    def run(count: int) -> None:
        for inputs, labels in itertools.islice(batches, count):
            step(inputs.to(device), labels.to(device))
            if not wrap:
                torch_xla.sync()
        xm.wait_device_ops()

    run(WARM_UP_STEPS)
    while lap():
        run(steps)
