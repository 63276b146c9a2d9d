"""TRL's `GRPOTrainer` in plain PyTorch, in fp32. It neither logs, saves nor recomputes."""

import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.grpo import SPENT, Task, even_tokens
from benchmarks.hf_workloads import TRAINING_ARGUMENTS
from benchmarks.meters import Lap
from benchmarks.peers import WARM_UP_STEPS


def train(task: Task, steps: int, lap: Lap) -> None:
    os.environ["USE_TORCH_XLA"] = "0"
    train_on("cpu", task, steps, lap, WARM_UP_STEPS, wait=lambda: None)


def train_on(
    device: str, task: Task, steps: int, lap: Lap, warm_up: int, wait: Callable[[], None]
) -> None:
    # transformers chooses its device by the environment that it is imported in.
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    def timed(phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter(), method(*arguments)
            SPENT[phase] += (seconds := time.perf_counter() - start)
            SPENT["training"] -= seconds
            return result

        return call

    class Laps(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            wait()
            SPENT["training"] += time.perf_counter() - self.start
            if (done := state.global_step - warm_up) >= 0 and done % steps == 0:
                control.should_training_stop = not lap()

    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            folder,
            per_device_train_batch_size=task.batch_size,
            num_generations=task.num_generations,
            max_completion_length=task.new_tokens,
            bf16=False,
            gradient_checkpointing=False,
            **TRAINING_ARGUMENTS,
        )
        assert arguments.device.type == device
        data, more = Dataset.from_list(task.prompts()), {"processing_class": task.tokenizer()}
        trainer = GRPOTrainer(
            task.model(), even_tokens, arguments, data, callbacks=[Laps()], **more
        )
        trainer._generate = timed("generating", trainer._generate)
        trainer._calculate_rewards = timed("scoring", trainer._calculate_rewards)
        trainer.train()
