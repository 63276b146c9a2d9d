"""The longer trials of `doctor --full`: agreement with plain PyTorch, resuming and speed."""

import shutil
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from xlatrain.backends.attention.choice import UNKNOWN_MASK
from xlatrain.compiled.transforms.attention.choosing import FALLS_BACK
from xlatrain.data.loading.sampling import training_indices
from xlatrain.doctor.rig import Rig
from xlatrain.doctor.samples import CLASSES, PaddedEncoder, images, sequences, smooth_net
from xlatrain.doctor.verdicts import Verdict

_SAMPLES = "xlatrain.doctor.samples"
_EPOCHS, _STEPS_PER_EPOCH, _BATCH_SIZE, _SEED = 2, 10, 8, 42
# SGD, because Adam would hide gradients that are summed and not averaged.
_SGD = {"lr": 0.02, "momentum": 0.9}
# Rounding stays far below this, and one core of eight left out goes far above it.
_LIMIT = 1e-3
# A kernel may round to bf16. Padding that is attended to goes far above this.
_ATTENTIONS_LIMIT = 5e-2

_RESUMED_STEPS, _SAVED_STEP = 30, 17
# It has each kind of state: moments, a schedule, BatchNorm's statistics and random draws.
_RESUMED_RECIPE = {
    "model": {"name": "cnn", "args": {"widths": [8], "dropout": 0.3}},
    "data": {"name": "digits", "crop": 0.125},
    "optimizer": {"name": "adamw", "lr": 0.01},
    "schedule": "cosine",
    "max_steps": _RESUMED_STEPS,
    "batch_size": 8,
    "checkpoint": {"every_steps": _SAVED_STEP, "best": False},
}

_TIMED_BATCH_SIZE, _TIMED_STEPS_PER_EPOCH = 32, 100
_REPLAYED_STEPS, _TRACED_STEPS = 1000, 50


def try_agreement(rig: Rig, parallel: str = "replicas") -> Verdict:
    """Check that all cores together train the model that plain PyTorch trains."""
    keys = {"matmul_precision": "highest", "parallel": parallel}
    return _compare(rig, parallel, smooth_net, images, keys, _LIMIT)[0]


def try_attention(rig: Rig) -> Verdict:
    """As `try_agreement`, for attention with padding. A chip uses the runtime's kernel."""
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


def try_resuming(rig: Rig) -> Verdict:
    """Check that a resumed run ends with the bits of one that never stopped."""
    rig.train("resumed", _RESUMED_RECIPE)
    whole = rig.weights("resumed")

    # Leave what a kill would have left. A real one could not be aimed at a step.
    run = rig.folder / "resumed"
    shutil.rmtree(max((run / "checkpoints").glob("step-*")))
    (run / "model.safetensors").unlink()
    start = rig.train("resumed", _RESUMED_RECIPE)["resumed_from_step"]
    if start != _SAVED_STEP:
        return Verdict("error", f"A run saved at step {_SAVED_STEP} resumed from step {start}.")

    resumed = rig.weights("resumed")
    what = f"A run on {rig}, resumed at step {start} of {_RESUMED_STEPS},"
    if changed := [name for name in whole if whole[name].tobytes() != resumed[name].tobytes()]:
        gap = max(abs(whole[name] - resumed[name]).max() for name in changed)
        return Verdict("error", f"{what} differs by up to {gap:.1e}, in {', '.join(changed)}.")
    return Verdict("ok", f"{what} ended with the same bits.")


def try_speed(rig: Rig) -> Verdict:
    """Time a small MLP, replayed and traced. The host's work for a step decides both."""
    batch = _TIMED_BATCH_SIZE * rig.cores
    sizes = {"train": _TIMED_STEPS_PER_EPOCH * batch, "val": batch, "side": 28}
    recipe = {
        "model": {"name": "mlp", "num_classes": CLASSES},
        "data": {"name": f"{_SAMPLES}:images", "args": sizes},
        "optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0.9},
        "batch_size": _TIMED_BATCH_SIZE,
        "eval": {"every_steps": _REPLAYED_STEPS},
    }
    replayed = rig.train("replayed", recipe | {"max_steps": _REPLAYED_STEPS, "capture": True})
    traced = rig.train("traced", recipe | {"max_steps": _TRACED_STEPS, "capture": False})

    faults = [finding["text"] for finding in replayed["findings"]]
    if replayed["examples_per_second"] < traced["examples_per_second"]:
        faults.append("Replaying should be the faster. Is something else using this machine?")
    lines = [
        f"An MLP on {rig}, with {_TIMED_BATCH_SIZE} examples on each.",
        f"Replayed: {_figures(replayed, batch)}",
        f"Traced: {_figures(traced, batch)}",
    ]
    return Verdict("ok", "\n".join(lines)).with_warnings(faults)


def _figures(summary: dict[str, Any], batch: int) -> str:
    speed = summary["examples_per_second"]
    return (
        f"{1000 * batch / speed:.2f} ms a step, {speed:,.0f} examples/s, "
        f"{summary['compiles']} compiles in {summary['seconds'].get('compiling', 0):.1f} s."
    )
