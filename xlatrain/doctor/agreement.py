"""Whether all cores together train the model that plain PyTorch trains."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from xlatrain.data.feed.sampling import training_indices
from xlatrain.doctor.checks import Verdict
from xlatrain.doctor.running import Rig
from xlatrain.doctor.samples import images, smooth_net

_EPOCHS, _STEPS_PER_EPOCH, _BATCH_SIZE, _SEED = 2, 10, 8, 42
# SGD, because Adam would hide gradients that are summed and not averaged.
_SGD = {"lr": 0.02, "momentum": 0.9}
# Rounding stays far below this, and one core of eight left out goes far above it.
_LIMIT = 1e-3


def try_agreement(rig: Rig, parallel: str = "replicas") -> Verdict:
    batch = _BATCH_SIZE * rig.cores
    # Validation ends in a short batch, which not every core gets.
    sizes = {"train": _STEPS_PER_EPOCH * batch, "val": batch + 3, "side": 8}
    recipe = {
        "model": "xlatrain.doctor.samples:smooth_net",
        "data": {"name": "xlatrain.doctor.samples:images", "args": sizes},
        "optimizer": {"name": "sgd", **_SGD},
        "epochs": _EPOCHS,
        "global_batch_size": batch,
        "seed": _SEED,
        "matmul_precision": "highest",
        "parallel": parallel,
    }
    summary = rig.train(parallel, recipe)

    train, val = images(**sizes)
    plain = _train_plainly(train, batch)
    plain_loss = F.cross_entropy(plain(val.tensors[0]), val.tensors[1]).item()
    loss_gap = abs(summary["metrics"]["val_loss"] / plain_loss - 1)
    ours, start = rig.weights(parallel), smooth_net().state_dict()
    gaps = [
        (torch.tensor(ours[name]) - weight).norm() / (weight - start[name]).norm()
        for name, weight in plain.state_dict().items()
    ]
    weight_gap = torch.stack(gaps).max().item()

    agrees = weight_gap <= _LIMIT and loss_gap <= _LIMIT
    return Verdict(
        "ok" if agrees else "error",
        f"{summary['steps']} steps on {rig} {'match' if agrees else 'do NOT match'} plain PyTorch."
        f"\nGaps: weights {weight_gap:.1e}, validation loss {loss_gap:.1e}; limit {_LIMIT:.0e}.",
    )


def _train_plainly(examples: TensorDataset, batch: int) -> nn.Module:
    model = smooth_net()
    optimizer = torch.optim.SGD(model.parameters(), lr=_SGD["lr"], momentum=_SGD["momentum"])
    for epoch in range(_EPOCHS):
        for rows in training_indices(
            len(examples), epoch, _SEED, ordinal=0, cores=1, accumulate=1, batch_size=batch
        ):
            pixels, labels = examples[rows.flatten()]
            optimizer.zero_grad()
            F.cross_entropy(model(pixels), labels).backward()
            optimizer.step()
    return model
