"""The order of a run's hooks changes nothing that the run stores."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import records, weights
from reference import blobs, small_net

from xlatrain import Trainer

X, Y = blobs(96)


def stored(step):
    """What a run leaves whose hooks are taken forward (1) or backward (-1), less its timings."""

    def data():
        from xlatrain.training import loop

        def reordered(make_hooks, *arguments):
            hooks = make_hooks(*arguments)[::step]
            Path(f"order{step}").write_text(" ".join(type(hook).__name__ for hook in hooks))
            return hooks

        loop.make_hooks = partial(reordered, loop.make_hooks)
        return (X, Y), (X, (Y + 1) % 3)  # The better it learns, the worse it validates.

    run = Path(f"run{step}")
    Trainer(
        model=small_net(),
        data=data,
        optimizer={"name": "sgd", "lr": 0.5},
        schedule={"name": "plateau", "gamma": 0.5, "patience": 0},
        early_stopping={"patience": 3},
        eval={"every_steps": 3, "keep_outputs": True, "metrics": ["f1"]},
        profile=True,
        steps_per_execution=1,
        batch_size=2,
        cores=2,
        output_dir=run,
    ).fit()
    kept = ("step", "lr", "train_", "val_")
    metas = [json.loads(p.read_text())["meta"] for p in sorted(run.glob("*/step-*/manifest.json"))]
    return {
        "order": Path(f"order{step}").read_text().split(),
        "records": [{k: v for k, v in r.items() if k.startswith(kept)} for r in records(run)],
        "checkpoints": [(m["position"], m["confusion"], m["details"]) for m in metas],
        "outputs": {name: a.tolist() for name, a in np.load(run / "val_outputs.npz").items()},
        "weights": weights(run),
    }


def test_hooks_may_run_in_any_order():
    forward, backward = stored(1), stored(-1)

    assert (
        forward.pop("order") == backward.pop("order")[::-1] == ["Log", "Profiler", "OutputWriter"]
    )
    torch.testing.assert_close(forward.pop("weights"), backward.pop("weights"), atol=0, rtol=0)
    assert forward == backward
    # The scores did steer it: the first was the best, the rate dropped, and it stopped early.
    assert forward["outputs"]["step"] == 3
    assert [(r["step"], r["lr"]) for r in forward["records"]] == [
        (3, 0.5),
        (6, 0.5),
        (9, 0.25),
        (12, 0.125),
    ]
    assert [position["step"] for position, *_ in forward["checkpoints"]] == [3, 12]
