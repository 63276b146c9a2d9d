"""Whole GRPO runs of a tiny model: learning, the log, rewards that misbehave, and resuming."""

import html
import signal
import threading
import time
from pathlib import Path

import chat_cases
import datasets
import hf_cases
import pytest
import torch
from grpo_cases import Recorder, closeness, prompts, save_base
from harness import COMMAND, records, summary, weights
from running import newest_checkpoint, running
from runtimes import CORES
from safetensors.torch import save_file

from xlatrain import InputError, RunError, Trainer


def trainer(rewards, grpo=(), **keys):
    model = {"name": "hf_causal_lm", "pretrained": save_base()}
    usual = {"model": model, "data": prompts(12), "global_batch_size": 8, "cores": 1}
    usual |= {"optimizer": {"lr": 1e-2}, "log_every": 1, "output_dir": "run"}
    section = {"reward_funcs": rewards, "num_generations": 4, "max_completion_length": 4}
    return Trainer(grpo=section | dict(grpo), **usual | keys)


def test_a_tiny_model_learns_a_reward_from_chance(backend, capsys):
    lock = threading.Lock()  # No other process could be sent this.

    def says_w7(completions, log_metric, **_):
        with lock:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Only the main thread may.
            log_metric("empty", not completions[0])
            return [text.split()[:1] == ["w7"] for text in completions]

    train, val = (
        [row | {"prompt": f"<b> {row['prompt']}"} for row in prompts(n, n)] for n in (40, 9)
    )
    keys = {"data": (train, val), "max_steps": 30, "global_batch_size": 32, "backend": backend}
    run = trainer(says_w7, cores=min(CORES[backend], 2), eval={"every_steps": 10}, **keys)
    metrics = run.fit().metrics

    lines, found = records("run"), summary("run")
    assert [line["step"] for line in lines if "val_reward" in line] == [0, 10, 20, 30]
    assert lines[0]["val_reward"] < 0.2 and lines[1]["train_reward"] < 0.3
    assert metrics["val_reward"] == metrics["val_reward/says_w7"] > 0.8
    assert metrics["val_examples"] == 9 and "train_empty" in metrics
    assert found["training_compiles"] <= 1 and found["findings"] == []
    assert all(line.get("compiling_share", 0) == 0 for line in lines[3:])
    assert found["seconds"].keys() >= {"generating", "scoring"}
    best, printed = found["completions"]["rows"][0], capsys.readouterr().out
    assert best["reward"] == 1 and best["completion"].startswith("w7")
    assert "Completions for step 1" in printed and "the highest val_reward" in printed
    report = Path("run/report.html").read_text()
    assert html.escape(best["prompt"]) in report and "<b> w" not in report
    assert all(
        name in report for name in ("reward/says_w7", "completion_length", "cut_completions")
    )
    if backend == "torch_xla":
        again = run.evaluate(val)
        assert again["val_reward"] == metrics["val_reward"]


def test_a_faulty_reward_ends_the_run_with_its_steps_saved():
    def fragile(prompts, trainer_state, **_):
        if trainer_state.global_step == 2:
            raise ZeroDivisionError("no such answer")
        return list(range(len(prompts)))

    with pytest.raises(RunError, match=r"(?s)fragile raised.*no such answer.*Prompt: '.*Step 2 is"):
        trainer(fragile, max_steps=5, cores=2).fit()
    assert newest_checkpoint().step == 2 and summary("run")["status"] == "failed"


@pytest.mark.slow
def test_chats_with_slow_and_equal_rewards():
    async def slow(completions, **_):
        time.sleep(12 if len(recorder.calls) == 2 else 0)
        return [1.0] * len(completions)

    rows = [{"prompt": chat_cases.chat(f"Say {n}", system="Be brief"), "n": n} for n in range(4)]
    chat_cases.save_model("chat")
    recorder, model = Recorder(), {"name": "hf_causal_lm", "pretrained": "chat", "lora": True}
    keys = {"model": model, "data": datasets.Dataset.from_list(rows), "max_steps": 3, "timeout": 8}
    run = trainer([recorder, slow], cores=2, **keys)
    run.fit()

    call = recorder.calls[0]
    assert call["prompts"] == [rows[n]["prompt"] for n in call["n"]]
    texts = chat_cases.tokenizer().batch_decode(call["completion_ids"], skip_special_tokens=True)
    assert call["completions"] == [[{"role": "assistant", "content": text}] for text in texts]
    assert any("the rewards were equal" in note for note in summary("run")["notes"])
    assert [line["train_equal_groups"] for line in records("run")] == [1, 1, 1]
    assert len(Trainer.load("run").generate(["Say 1", "Say 2"], max_new_tokens=2)) == 2


REWARDS = """
import os, signal
from grpo_cases import closeness

def reward(trainer_state, **given):
    if trainer_state.global_step == 4 and os.path.exists("kill"):
        os.remove("kill")
        os.kill(os.getpid(), signal.SIGKILL)
    return closeness(**given)
"""
RECIPE = """
model: {name: hf_causal_lm, pretrained: base}
init_from: start.safetensors
data: {name: text, root: prompts.jsonl}
grpo: {reward_funcs: "rewards:reward", num_generations: 4, max_completion_length: 4, beta: 0.5,
  num_iterations: 2}
optimizer: {lr: 1e-2}
global_batch_size: 8
cores: 2
epochs: 2
log_every: 1
checkpoint: {every_steps: 3, background: false}
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights_between_two_steps_of_one_sampling():
    start = {
        name: 1.1 * tensor for name, tensor in hf_cases.causal_model("llama").state_dict().items()
    }
    save_file(start, "start.safetensors")
    save_base()
    chat_cases.write_lines("prompts.jsonl", prompts(7))
    Path("rewards.py").write_text(REWARDS)
    Path("grpo.yaml").write_text(RECIPE)
    Path("kill").touch()
    with running(command=[*COMMAND, "grpo.yaml", "output_dir=run"]) as run:
        run.ends(-signal.SIGKILL)
    assert newest_checkpoint().step == 3
    with running(command=[*COMMAND, "grpo.yaml", "output_dir=whole"]) as run:
        run.ends(0)
    with running(command=[*COMMAND, "grpo.yaml", "output_dir=run"]) as run:
        assert "Resuming from step 3" in run.ends(0)

    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)
    logs = (
        [(r["step"], r["train_reward"], r["train_kl"]) for r in records(f)]
        for f in ("run", "whole")
    )
    assert next(logs) == next(logs)
    assert summary("run")["steps"] == 12

    Path("rewards.py").write_text(REWARDS.replace("return closeness(**given)", "return [0] * 8"))
    with running(command=[*COMMAND, "grpo.yaml", "output_dir=run", "epochs=3"]) as run:
        assert "the code of" in run.ends(2)


def test_a_batch_that_would_split_a_group_is_refused():
    with pytest.raises(InputError, match=r"6 completions .* groups of grpo.num_generations, 4"):
        trainer(closeness, global_batch_size=6).fit()
