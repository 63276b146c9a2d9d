"""Lightning on the CPU XLA device, in its `barebones` mode: no logger, bar or checkpoints."""

from typing import Any

import torch
import torch_xla.core.xla_model as xm
from lightning.fabric.accelerators import XLAAccelerator
from lightning.pytorch import LightningModule, Trainer
from torch.nn.functional import cross_entropy

from benchmarks.meters import Lap
from benchmarks.peers import WARM_UP_STEPS
from benchmarks.workloads import Batch, Workload, sgd


class Classifier(LightningModule):
    def __init__(self, model: torch.nn.Module, steps: int, lap: Lap) -> None:
        super().__init__()
        self.model, self.steps, self.lap = model, steps, lap

    def configure_optimizers(self) -> torch.optim.Optimizer:
        assert self.device.type == "xla"
        return sgd(self.model)

    def training_step(self, batch: Batch) -> torch.Tensor:
        inputs, labels = batch
        return cross_entropy(self.model(inputs), labels)

    def on_train_batch_end(self, *_: Any) -> None:
        warm_steps = self.global_step - WARM_UP_STEPS
        if warm_steps >= 0 and warm_steps % self.steps == 0:
            xm.wait_device_ops()
            self.trainer.should_stop = not self.lap()


def train(workload: Workload, steps: int, lap: Lap) -> None:
    # Lightning knows XLA only as a TPU, and would ask the cloud's metadata server about it.
    XLAAccelerator.auto_device_count = staticmethod(lambda: 1)  # type: ignore[assignment]
    trainer = Trainer(accelerator="tpu", devices=1, max_epochs=1, barebones=True)
    trainer.fit(Classifier(workload.model(), steps, lap), workload.batches())
