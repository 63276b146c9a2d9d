"""Whether all cores together train the model that plain PyTorch trains."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from xlatrain.compiled.transforms.attention.choosing import FALLS_BACK, UNKNOWN_MASK
from xlatrain.data.loading.sampling import training_indices
from xlatrain.doctor.checks import Verdict
from xlatrain.doctor.running import Rig
from xlatrain.doctor.samples import PaddedEncoder, images, sequences, smooth_net

_SAMPLES = "xlatrain.doctor.samples"
_EPOCHS, _STEPS_PER_EPOCH, _BATCH_SIZE, _SEED = 2, 10, 8, 42
# SGD, because Adam would hide gradients that are summed and not averaged.
_SGD = {"lr": 0.02, "momentum": 0.9}
# Rounding stays far below this, and one core of eight left out goes far above it.
_LIMIT = 1e-3
# A kernel may round to bf16. Padding that is attended to goes far above this.
_ATTENTIONS_LIMIT = 5e-2


def try_agreement(rig: Rig, parallel: str = "replicas") -> Verdict:
    keys = {"matmul_precision": "highest", "parallel": parallel}
    return _compare(rig, parallel, smooth_net, images, keys, _LIMIT)[0]


def try_attention(rig: Rig) -> Verdict:
    """With padding, and on a chip through the runtime's kernel."""
    keys = {"attention": "splash" if rig.device == "tpu" else "auto"}
    verdict, notes = _compare(rig, "attention", PaddedEncoder, sequences, keys, _ATTENTIONS_LIMIT)
    # The splash kernel never takes the mask of floats that PyTorch's layer makes.
    return verdict.with_warnings([n for n in notes if FALLS_BACK in n and UNKNOWN_MASK not in n])


def _compare(
    rig: Rig,
    run: str,
    make_model: Callable[[], nn.Module],
    make_data: Callable[..., tuple[TensorDataset, TensorDataset]],
    keys: dict[str, str],
    limit: float,
) -> tuple[Verdict, list[str]]:
    """Train on the rig, with these recipe `keys`, and in plain PyTorch. Also gives the notes."""
    batch = _BATCH_SIZE * rig.cores
    # Validation ends in a short batch, which not every core gets.
    sizes = {"train": _STEPS_PER_EPOCH * batch, "val": batch + 3}
    recipe = {
        "model": f"{_SAMPLES}:{make_model.__name__}",
        "data": {"name": f"{_SAMPLES}:{make_data.__name__}", "args": sizes},
        "optimizer": {"name": "sgd", **_SGD},
        "epochs": _EPOCHS,
        "global_batch_size": batch,
        "seed": _SEED,
    }
    summary = rig.train(run, recipe | keys)

    train, val = make_data(**sizes)
    plain = _train_plainly(make_model(), train, batch)
    plain_loss = F.cross_entropy(plain(val.tensors[0]), val.tensors[1]).item()
    loss_gap = abs(summary["metrics"]["val_loss"] / plain_loss - 1)
    ours, start = rig.weights(run), make_model().state_dict()
    gaps = [
        (torch.tensor(ours[name]) - weight).norm() / (weight - start[name]).norm()
        for name, weight in plain.state_dict().items()
    ]
    weight_gap = torch.stack(gaps).max().item()

    agrees = weight_gap <= limit and loss_gap <= limit
    verdict = Verdict(
        "ok" if agrees else "error",
        f"{summary['steps']} steps on {rig} {'match' if agrees else 'do NOT match'} plain PyTorch."
        f"\nGaps: weights {weight_gap:.1e}, validation loss {loss_gap:.1e}; limit {limit:.0e}.",
    )
    return verdict, summary["notes"]


def _train_plainly(model: nn.Module, examples: TensorDataset, batch: int) -> nn.Module:
    optimizer = torch.optim.SGD(model.parameters(), lr=_SGD["lr"], momentum=_SGD["momentum"])
    for epoch in range(_EPOCHS):
        for rows in training_indices(
            len(examples), epoch, _SEED, ordinal=0, cores=1, accumulate=1, batch_size=batch
        ):
            inputs, labels = examples[rows.flatten()]
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return model
