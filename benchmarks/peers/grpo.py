"""xlatrain's GRPO, through its public API."""

import tempfile
from typing import Any

from benchmarks.grpo import SPENT, Task, even_tokens
from benchmarks.hf_workloads import CLIP_NORM, LR
from benchmarks.meters import Lap
from xlatrain import Trainer


def train(task: Task, steps: int, lap: Lap) -> None:
    latest: dict[str, Any] = {}
    stopped = False

    def should_stop(record: dict[str, Any]) -> bool:
        nonlocal stopped
        latest.update(record)
        if record["step"] % steps == 0 and not stopped:
            seconds = steps * task.batch_size / latest["examples_per_second"]
            shares = {phase: latest[f"{phase}_share"] for phase in ("generating", "scoring")}
            for phase, share in (shares | {"training": 1 - sum(shares.values())}).items():
                SPENT[phase] += share * seconds
            stopped = not lap()
        return stopped

    with tempfile.TemporaryDirectory() as folder:
        Trainer(
            model=task.model(),
            data={"name": task.prompts(), "tokenizer": task.tokenizer()},
            grpo={
                "reward_funcs": even_tokens,
                "num_generations": task.num_generations,
                "max_completion_length": task.new_tokens,
            },
            optimizer={"name": "adamw", "lr": LR, "weight_decay": 0, "clip_norm": CLIP_NORM},
            batch_size=task.batch_size,
            max_steps=1000 * steps,
            log_every=steps,
            callbacks=[should_stop],
            device="cpu",
            output_dir=folder,
        ).fit()
