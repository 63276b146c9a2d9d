"""GRPO's recipe, data, reward calls and advantages, none of which needs a device."""

import csv
import json
import math
import pickle
import signal
import statistics
import sys
from functools import partial
from pathlib import Path

import chat_cases
import hf_cases
import numpy as np
import pytest
import torch
from grpo_cases import closeness
from hypothesis import given, settings
from hypothesis import strategies as st

from xlatrain.data.sources.text.prompt_sets import load_prompts
from xlatrain.errors import InputError
from xlatrain.launching.supervisor import Interrupted
from xlatrain.recipe.loading import make_recipe
from xlatrain.rewards import Rewards
from xlatrain.training.grpo.advantages import advantages_of, as_groups
from xlatrain.worker.events import Sampled

COLUMNS = {"prompts": ["a", "a", "b", "b"], "completions": ["w", "x", "y", "z"]}


def recipe(grpo=closeness, **keys):
    return make_recipe(**{"model": chat_cases.LLAMA_MODEL, "data": "text", "grpo": grpo} | keys)


def rewarded(*functions):
    rewards = Rewards(recipe(list(functions)).grpo)
    try:
        return rewards(Sampled(pickle.dumps(COLUMNS), 2, 0), 10)
    finally:
        rewards.close()


def test_the_defaults_are_trls():
    import trl

    ours, fields = recipe(), trl.GRPOConfig.__dataclass_fields__
    for name, value in ours.grpo.model_dump(exclude={"reward_funcs"}).items():
        assert (value or None) == (fields[name].default or None), name
    assert (ours.loss, ours.eval.metric) == (None, "val_reward")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"grpo": {"reward_funcs": []}}, "at least one"),
        ({"grpo": "length"}, "module:attribute"),
        ({"grpo": {"reward_funcs": closeness, "reward_weights": [1, 2]}}, "one for each of the 1"),
        ({"grpo": {"reward_funcs": closeness, "num_generations": 1}}, "from 2"),
        ({"objective": closeness}, "not both"),
        ({"data": "digits"}, "needs prompts"),
        ({"data": {"name": "text", "max_length": 64}}, "no effect with grpo"),
        ({"steps_per_execution": 4}, "one at a time"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        recipe(**keys)


def test_prompts_are_tokenised_as_trl_does_and_keep_their_columns():
    tokenizer, chat = chat_cases.tokenizer(), chat_cases.chat("Hi", system="Be brief")

    def load(rows):
        keys = recipe(data={"name": rows, "tokenizer": tokenizer})
        return load_prompts(keys.data, keys.model, 0, print).train

    chatted, plain, _ = load([{"prompt": chat, "a": 1}, {"prompt": "Hi", "b": 2}, {"prompt": "."}])
    assert (
        chatted["ids"] == tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    )
    assert plain["ids"] == tokenizer("Hi").input_ids
    assert (chatted["columns"], plain["columns"]) == ({"a": 1, "b": None}, {"a": None, "b": 2})
    for row, message in [
        ({"question": "Hi"}, "no field 'prompt'"),
        ({"prompt": " "}, "empty"),
        ({"prompt": "Hi", "image": "cat.png"}, "picture"),
        ({"prompt": "long" * 600}, "2,401 tokens"),
    ]:
        with pytest.raises(InputError, match=message):
            load([row])


def test_a_chat_in_a_csv_reaches_the_rewards_as_messages():
    chat = chat_cases.chat("Hi")
    with Path("prompts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "answer"], [json.dumps(chat), "4"]])
    data = {"name": "text", "root": "prompts.csv", "tokenizer": chat_cases.tokenizer()}
    keys = recipe(data=data)
    (example,) = load_prompts(keys.data, keys.model, 0, print).train
    assert (example["prompt"], example["columns"]) == (chat, {"answer": "4"})


def test_a_reward_may_have_a_config_but_may_not_be_a_model():
    class Judge:
        config = "strict"

        def __call__(self, completions):
            return map(len, completions)

    assert rewarded(Judge()).rewards == {"Judge": [1, 1, 1, 1]}
    with pytest.raises(InputError, match="LlamaForCausalLM is no reward function"):
        rewarded(hf_cases.causal_model("llama"))


@pytest.mark.timeout(60)
def test_an_async_reward_that_exits_is_a_fault_and_no_hang():
    async def runs_code(prompts):
        return [sys.exit() if prompt == "b" else 0 for prompt in prompts]

    fault = rewarded(runs_code).fault
    assert fault.startswith("The reward runs_code raised SystemExit") and "Prompt: 'b'" in fault


def test_rewards_come_in_the_forms_that_people_write():
    async def waiting(completions, **_):
        return [None, 1, 2, 3]

    def scaled(prompts, completions, by):
        return np.arange(4) * by

    found = rewarded(
        waiting, partial(scaled, by=2), partial(scaled, by=3), lambda **_: torch.ones(4)
    )
    assert found.rewards == {
        "waiting": [None, 1, 2, 3],
        "scaled": [0, 2, 4, 6],
        "scaled_2": [0, 3, 6, 9],
        "lambda": [1, 1, 1, 1],
    }


@pytest.mark.parametrize(
    ("function", "parts"),
    [
        (lambda prompts: [{"a": 1}[p] for p in prompts], ["raised KeyError", "Prompt: 'b'"]),
        (lambda prompts: [1 for p in prompts if p == "a"], ["2 rewards for 4", "Prompt: 'b'"]),
        (lambda **_: [0, 0, 0, math.nan], ["returned nan", "Prompt: 'b'", "Completion: 'z'"]),
        (lambda **_: [0, "1", 0, 0], ["returned '1'", "Prompt: 'a'", "Completion: 'x'"]),
        (lambda **_: None, ["returned None, and not a list", "Prompt: 'a'"]),
        (lambda prompts: ({"a": 1}[p] for p in prompts), ["raised KeyError", "Prompt: 'b'"]),
        (lambda prompts: [p == "a" or sys.exit() for p in prompts], ["SystemExit", "Prompt: 'b'"]),
        (lambda prompts: [0, 0], ["2 rewards for 4", "No group fails by itself"]),
        (lambda prompts, answer: [], ["'answer'"]),
    ],
)
def test_a_fault_names_the_reward_and_the_prompt(function, parts):
    fault = rewarded(function).fault
    assert fault.startswith("The reward lambda ")
    assert [part for part in parts if part not in fault] == []


def test_a_second_ctrl_c_ends_a_reward():
    noted = []
    before = signal.signal(signal.SIGINT, lambda number, _: noted.append(number))
    try:
        with pytest.raises(Interrupted):
            rewarded(lambda **_: [signal.raise_signal(signal.SIGINT) for _ in range(4)])
    finally:
        signal.signal(signal.SIGINT, before)
    assert noted == [signal.SIGINT]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.none() | st.sampled_from([0.1, -2.0, 1e6]), min_size=3, max_size=3))
def test_advantages_are_the_standard_scores_of_the_rewards_that_apply(group):
    scored, expected = [reward for reward in group if reward is not None], [0.0] * 3
    if len(set(scored)) > 1:
        mean, deviation = statistics.fmean(scored), statistics.stdev(scored) + 1e-4
        expected = [0 if reward is None else (reward - mean) / deviation for reward in group]
    found = advantages_of(as_groups([*group, 1, 2, 3], 3), "group")[0].tolist()
    assert found == pytest.approx(expected, rel=1e-5, abs=0)
