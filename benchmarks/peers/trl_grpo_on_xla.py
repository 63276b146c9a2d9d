"""TRL's `GRPOTrainer` on the CPU XLA device. It compiles for each token of a new length."""

import os

import torch_xla
from trl.trainer import grpo_trainer

from benchmarks.grpo import Task
from benchmarks.meters import Lap
from benchmarks.peers.trl_grpo import train_on


def train(task: Task, steps: int, lap: Lap) -> None:
    os.environ["LOCAL_RANK"] = "0"  # As its launcher would set it.
    # accelerate refuses to gather objects on XLA, and one process has nothing to gather.
    grpo_trainer.gather_object = list
    train_on("xla", task, steps, lap, warm_up=1, wait=lambda: torch_xla.sync(wait=True))
