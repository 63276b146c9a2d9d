"""The rows for GRPO, and the task that each peer trains on."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.hf_workloads import llama
from benchmarks.rows import Bar, Row
from benchmarks.turns import Entry, Laps, Sample

# Each peer adds to these the seconds that its own process has spent on each phase.
SPENT = dict.fromkeys(("generating", "scoring", "training"), 0.0)


@dataclass(frozen=True)
class Task:
    """A small Llama is rewarded for even tokens. Prompts differ in length, as real ones do."""

    new_tokens: int
    batch_size: int = 16
    num_generations: int = 8

    def model(self) -> Any:
        model = llama(layers=2).model()
        model.config.use_cache = model.generation_config.use_cache = True
        return model

    def tokenizer(self) -> Any:
        import tokenizers
        import transformers

        words = {f"w{number}": number for number in range(8192)}
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
        core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w2")

    def prompts(self) -> list[dict[str, str]]:
        draw = random.Random(0)
        rows = (draw.choices(range(3000, 8192), k=draw.randint(4, 32)) for _ in range(2048))
        return [{"prompt": " ".join(f"w{number}" for number in row)} for row in rows]


def even_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def seconds_by_phase() -> dict[str, float]:
    return dict(SPENT)


def grpo_rows(quick: bool) -> dict[str, Row]:
    task: Any = Task(new_tokens=2 if quick else 4)
    steps, on_xla = 2 if quick else 20, "TRL on the XLA device"
    title = f"GRPO, a Llama of 2 layers, 16 completions of {task.new_tokens} tokens"

    def entries(clock: Callable[[], Sample]) -> dict[str, Entry]:
        return {
            "xlatrain": Laps("grpo", task, steps, clock),
            "TRL in PyTorch": Laps("trl_grpo", task, steps, clock),
            on_xla: Laps("trl_grpo_on_xla", task, 1, clock),
        }

    bars = [Bar("xlatrain", (on_xla,), 10)]
    return {
        "grpo": Row(title, "steps/s", entries(time.perf_counter), bars, lambda s: 1 / s),
        "grpo-phases": Row(title, "ms a step", entries(seconds_by_phase), [], lambda s: 1000 * s),
    }
