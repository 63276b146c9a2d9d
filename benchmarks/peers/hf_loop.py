"""A plain loop over a transformers model: in PyTorch, or on TorchTPU under `torch.compile`."""

import itertools

import torch

from benchmarks.hf_workloads import CLIP_NORM, LR, HfWorkload
from benchmarks.meters import Lap
from xlatrain.backends import load_backend


def train(workload: HfWorkload, steps: int, lap: Lap, on_torch_tpu: bool = False) -> None:
    torch.set_flush_denormal(True)  # As XLA does.
    device = load_backend("torch_tpu").device() if on_torch_tpu else torch.device("cpu")
    model, batches = workload.model().to(device), workload.batches()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LR, weight_decay=0, fused=not on_torch_tpu)
    if on_torch_tpu:
        torch.compiler.reset()  # Or an earlier row's graphs would count towards Dynamo's limit.
        model = torch.compile(model, backend="tpu", dynamic=False)

    def run(count: int) -> None:
        for batch in itertools.islice(batches, count):
            optimizer.zero_grad()
            model(**{name: rows.to(device) for name, rows in batch.items()}).loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, CLIP_NORM)
            optimizer.step()
        weights[-1].cpu()
        if on_torch_tpu:
            torch.accelerator.synchronize()

    run(2)
    while lap():
        run(steps)
