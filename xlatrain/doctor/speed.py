"""How fast a small model trains, replayed and traced. The host's work for a step decides both."""

from typing import Any

from xlatrain.doctor.checks import Verdict
from xlatrain.doctor.running import Rig
from xlatrain.doctor.samples import CLASSES

_BATCH_SIZE, _STEPS_PER_EPOCH = 32, 100
_REPLAYED_STEPS, _TRACED_STEPS = 1000, 50


def try_speed(rig: Rig) -> Verdict:
    batch = _BATCH_SIZE * rig.cores
    sizes = {"train": _STEPS_PER_EPOCH * batch, "val": batch, "side": 28}
    recipe = {
        "model": {"name": "mlp", "num_classes": CLASSES},
        "data": {"name": "xlatrain.doctor.samples:images", "args": sizes},
        "optimizer": {"name": "sgd", "lr": 0.01, "momentum": 0.9},
        "batch_size": _BATCH_SIZE,
        "eval": {"every_steps": _REPLAYED_STEPS},
    }
    replayed = rig.train("replayed", recipe | {"max_steps": _REPLAYED_STEPS, "capture": True})
    traced = rig.train("traced", recipe | {"max_steps": _TRACED_STEPS, "capture": False})

    faults = [finding["text"] for finding in replayed["findings"]]
    if replayed["examples_per_second"] < traced["examples_per_second"]:
        faults.append("Replaying should be the faster. Is something else using this machine?")
    lines = [
        f"An MLP on {rig}, with {_BATCH_SIZE} examples on each.",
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
