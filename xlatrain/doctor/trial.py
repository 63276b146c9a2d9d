"""One real training step on all cores, whose result is right only if the all-reduce is."""

from xlatrain.doctor.checks import Verdict
from xlatrain.doctor.running import Rig
from xlatrain.tpu.runtimes import INTERNALS_MOVED

# A run's own watchdog allows six times this for starting and compiling.
_TIMEOUT_SECONDS = 30


def try_all_reduce(rig: Rig) -> Verdict:
    recipe = {
        "model": {"name": "xlatrain.doctor.tally:Tally", "args": {"cores": rig.cores}},
        "data": {"name": "xlatrain.doctor.tally:examples", "args": {"cores": rig.cores}},
        "objective": "xlatrain.doctor.tally:objective",
        "optimizer": {"name": "sgd", "lr": rig.cores},
        "batch_size": 1,
        "max_steps": 1,
        "timeout": _TIMEOUT_SECONDS,
    }
    printed = rig.train("tally", recipe)["printed"]
    verdict = judge(rig.weights("tally")["weight"].tolist(), str(rig))
    return verdict.with_warnings([line for line in printed if INTERNALS_MOVED in line])


def judge(weights: list[float], where: str) -> Verdict:
    if all(abs(weight - 1) < 1e-4 for weight in weights):
        return Verdict("ok", f"A training step on {where} gave the right answer.")
    text = f"A training step on {where} gave {weights}, where each should be 1. Do not train here."
    return Verdict("error", text)
