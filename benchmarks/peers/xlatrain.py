"""xlatrain, through its public API. Any key that is not given here has its default."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.hf_workloads import HfWorkload
from benchmarks.meters import Lap, cost_of_children
from benchmarks.workloads import Workload
from xlatrain import Trainer

_MORE_LAPS_THAN_NEEDED = 1000


def train(workload: Workload | HfWorkload, steps: int, lap: Lap, **keys: Any) -> None:
    """A record holds its last step's loss, so the device has finished when a callback gets it."""

    stopped = False

    def should_stop(record: dict[str, Any]) -> bool:
        nonlocal stopped
        # The end of an epoch makes a record too, and so does stopping.
        if record["step"] % steps == 0 and not stopped:
            stopped = not lap()
        return stopped

    most = _MORE_LAPS_THAN_NEEDED * steps
    _fit(workload, max_steps=most, log_every=steps, callbacks=[should_stop], **keys)


def compile_seconds(workload: Workload, **keys: Any) -> float:
    return _fit(workload, max_steps=1, **keys)["seconds"]["compiling"]


def peak_mebibytes(workload: Workload, **keys: Any) -> float:
    return cost_of_children(lambda: _fit(workload, **keys)).mebibytes


def _fit(
    workload: Workload | HfWorkload, data: dict[str, Any] | None = None, **keys: Any
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Trainer(
            model=workload.model(),
            data={"name": workload.data, **(data or {})},
            device="cpu",
            output_dir=folder,
            **workload.keys() | keys,
        ).fit()
        return json.loads(Path(folder, "summary.json").read_text())
