"""Whether a resumed run ends with the bits of one that never stopped."""

import shutil

from xlatrain.doctor.checks import Verdict
from xlatrain.doctor.running import Rig

_STEPS, _SAVED_STEP = 30, 17
# It has each kind of state: moments, a schedule, BatchNorm's statistics and random draws.
_RECIPE = {
    "model": {"name": "cnn", "args": {"widths": [8], "dropout": 0.3}},
    "data": {"name": "digits", "crop": 0.125},
    "optimizer": {"name": "adamw", "lr": 0.01},
    "schedule": "cosine",
    "max_steps": _STEPS,
    "batch_size": 8,
    "checkpoint": {"every_steps": _SAVED_STEP, "best": False},
}


def try_resuming(rig: Rig) -> Verdict:
    rig.train("resumed", _RECIPE)
    whole = rig.weights("resumed")

    # Leave what a kill would have left. A real one could not be aimed at a step.
    run = rig.folder / "resumed"
    shutil.rmtree(max((run / "checkpoints").glob("step-*")))
    (run / "model.safetensors").unlink()
    start = rig.train("resumed", _RECIPE)["resumed_from_step"]
    if start != _SAVED_STEP:
        return Verdict("error", f"A run saved at step {_SAVED_STEP} resumed from step {start}.")

    resumed = rig.weights("resumed")
    what = f"A run on {rig}, resumed at step {start} of {_STEPS},"
    if changed := [name for name in whole if whole[name].tobytes() != resumed[name].tobytes()]:
        gap = max(abs(whole[name] - resumed[name]).max() for name in changed)
        return Verdict("error", f"{what} differs by up to {gap:.1e}, in {', '.join(changed)}.")
    return Verdict("ok", f"{what} ended with the same bits.")
