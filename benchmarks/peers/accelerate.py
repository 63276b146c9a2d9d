"""Hugging Face Accelerate on the CPU XLA device."""

import itertools
import os

import torch_xla
import torch_xla.core.xla_model as xm
from accelerate import Accelerator
from torch.nn.functional import cross_entropy

from benchmarks.meters import Lap
from benchmarks.peers import WARM_UP_STEPS
from benchmarks.workloads import Workload, sgd


def train(workload: Workload, steps: int, lap: Lap) -> None:
    os.environ["LOCAL_RANK"] = "0"  # As Accelerate's launcher would set it.
    accelerator = Accelerator()
    device, model, batches = accelerator.device, workload.model(), workload.batches()
    assert device.type == "xla"
    model, optimizer = accelerator.prepare(model, sgd(model))

    def run(count: int) -> None:
        for inputs, labels in itertools.islice(batches, count):
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(inputs.to(device)), labels.to(device)))
            optimizer.step()
            torch_xla.sync()
        xm.wait_device_ops()

    run(WARM_UP_STEPS)
    while lap():
        run(steps)
