"""TorchTPU's own `SingleTraceTrainer`, with its fastest compiler and its state donated."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.meters import Lap
from benchmarks.peers import WARM_UP_STEPS
from benchmarks.workloads import LR, MOMENTUM, Workload
from xlatrain.backends import load_backend


def train(workload: Workload, steps: int, lap: Lap) -> None:
    device = load_backend("torch_tpu").device()
    batches = ((inputs.to(device), labels.to(device)) for inputs, labels in workload.batches())
    optimizers = torch.tpu.optimizers
    sgd = optimizers.Sgd(lr=LR, momentum=MOMENTUM)
    trainer = optimizers.SingleTraceTrainer(workload.model().to(device), sgd, _compile, _loss)
    step = trainer.make_compiled_train_step(next(batches))

    def run(count: int) -> None:
        for batch in itertools.islice(batches, count):
            loss = step(batch)
        loss.item()

    run(WARM_UP_STEPS)
    while lap():
        run(steps)


def _loss(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor], _: Any) -> torch.Tensor:
    return cross_entropy(model(batch[0]), batch[1])


def _compile(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
    from torch_tpu._internal.compile.compiler import StaticCompiler

    return StaticCompiler()(graph, inputs, donated_inputs=range(len(inputs) - 2))
