"""transformers' `Trainer` on the CPU XLA device. It neither logs nor saves."""

import os
import tempfile
from typing import Any

import torch_xla
import torch_xla.core.xla_model as xm
from torch.utils.data import StackDataset
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.hf_workloads import TRAINING_ARGUMENTS, HfWorkload
from benchmarks.meters import Lap
from benchmarks.peers import WARM_UP_STEPS


def train(workload: HfWorkload, steps: int, lap: Lap) -> None:
    class Laps(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            timed = state.global_step - WARM_UP_STEPS
            torch_xla.sync()  # As its loader is about to.
            if timed >= 0 and timed % steps == 0:
                xm.wait_device_ops()
                control.should_training_stop = not lap()

    with tempfile.TemporaryDirectory() as folder:
        make_trainer(workload, folder, Laps()).train()


def make_trainer(workload: HfWorkload, folder: str, callback: TrainerCallback) -> Trainer:
    os.environ["LOCAL_RANK"] = "0"  # As its launcher would set it.
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=workload.batch_size,
        **TRAINING_ARGUMENTS,
    )
    assert arguments.device.type == "xla"
    data = StackDataset(**workload.data())
    return Trainer(workload.model(), arguments, train_dataset=data, callbacks=[callback])
