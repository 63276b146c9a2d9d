"""The lazy peer's loop, with `xlatrain.compile_step` in place of its `sync`."""

import gc
from functools import partial

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import nn

from benchmarks.meters import Lap, added_peak_bytes
from benchmarks.peers import lazy
from benchmarks.workloads import Workload
from xlatrain import compile_step

_LAYERS = 8


def train(workload: Workload, steps: int, lap: Lap, donate: bool = False) -> None:
    lazy.train(workload, steps, lap, partial(compile_step, capture=True, donate=donate))


def copies_of_the_state(width: int, donate: bool) -> float:
    """The peak memory of training with AdamW, compiling included, over the size of its state."""
    _train_layers(8, donate)  # Loads the libraries.
    gc.collect()
    return added_peak_bytes(partial(_train_layers, width, donate)) / (3 * 4 * _LAYERS * width**2)


def _train_layers(width: int, donate: bool) -> None:
    device = torch_xla.device()
    model = nn.Sequential(*(nn.Linear(width, width, False).to(device) for _ in range(_LAYERS)))
    optimizer = torch.optim.AdamW(model.parameters())

    def train_step(inputs: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    step = compile_step(train_step, modules=[model], capture=True, donate=donate)
    for _ in range(4):
        step(torch.randn(2, width))
        xm.wait_device_ops()
