"""Prompts and rewards for a tiny model, and TRL's GRPOTrainer on completions that are given."""

import datasets
import hf_cases
import trl

GROUP, LONGEST = 4, 6


def save_base(folder="base", kind="llama"):
    """It often ends an answer, so completions differ in length."""
    model = hf_cases.causal_model(kind)
    model.generation_config.eos_token_id = [hf_cases.END, 3, 4]
    model.save_pretrained(folder)
    hf_cases.tokenizer(ends=False).save_pretrained(folder)
    return folder


def prompts(count, seed=0):
    texts = hf_cases.sentences(count, longest=5, seed=seed)
    return [{"prompt": text, "target": 5 + number % 7} for number, text in enumerate(texts)]


def closeness(completion_ids, target, **_):
    """Roots, so that no reward is its group's mean, which TRL would round to either side."""
    pairs = zip(completion_ids, target, strict=True)
    return [-((abs(ids[0] - wanted) + 0.3) ** 0.5) / 3 for ids, wanted in pairs]


def length(prompts, completions, target):
    """It applies to only some completions."""
    return [None if "w9" in text else len(text.split()) for text in completions]


def length_for_trl(prompts, completions, target, **_):
    return length(prompts, completions, target)


class Recorder:
    """A reward of 0 that keeps what each call was given."""

    def __init__(self):
        self.calls = []

    def __call__(self, **given):
        self.calls.append(given)
        return [0.0] * len(given["prompts"])


class Replaying(trl.GRPOTrainer):
    """Trains on the prompts and the completions of a `Recorder`'s calls."""

    def __init__(self, model, calls, rewards, group=GROUP, **arguments):
        self._completions = iter([call["completion_ids"] for call in calls])
        rows = [
            {"prompt": prompt, "target": target}
            for call in calls
            for prompt, target in list(zip(call["prompts"], call["target"], strict=True))[::group]
        ]
        fixed = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
        fixed |= {"shuffle_dataset": False, "save_strategy": "no", "disable_tqdm": True}
        super().__init__(
            model,
            rewards,
            trl.GRPOConfig("trl", num_generations=group, logging_steps=1, **fixed | arguments),
            datasets.Dataset.from_list(rows),
            processing_class=hf_cases.tokenizer(ends=False),
        )

    def _generate_single_turn(self, *_):
        return next(self._completions), None, None
