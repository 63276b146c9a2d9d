"""On the completions that a run sampled, TRL's GRPOTrainer has the same losses and updates."""

import copy

import peft
import pytest
import torch
import transformers
from grpo_cases import (
    GROUP,
    LONGEST,
    Recorder,
    Replaying,
    closeness,
    length,
    length_for_trl,
    prompts,
    save_base,
)
from harness import records, summary
from runtimes import CORES

from xlatrain import Trainer

BATCH, STEPS, RATE = 16, 4, 0.3
SETTINGS = {
    "dapo": {"beta": 0.3, "num_iterations": 2, "epsilon": 0.05, "epsilon_high": 0.1},
    "grpo": {"beta": 0.2, "temperature": 0.8, "scale_rewards": "batch"},
    "dr_grpo": {"scale_rewards": "none", "mask_truncated_completions": True},
}
NAMES = {
    "train_loss": "loss",
    "train_reward": "reward",
    "train_reward_std": "reward_std",
    "train_reward/closeness": "rewards/closeness/mean",
    "train_reward/length": "rewards/length_for_trl/mean",
    "train_completion_length": "completions/mean_length",
    "train_kl": "kl",
    "train_clip_ratio": "clip_ratio/region_mean",
}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("loss_type", "layout", "kind"),
    [
        ("dapo", "cores", "lora"),
        ("grpo", "one", "llama"),
        ("dr_grpo", "one", "llama"),
        pytest.param("dapo", "one", "mixtral", marks=slow),
        pytest.param("grpo", "cores", "llama", marks=slow),
        pytest.param("dr_grpo", "cores", "llama", marks=slow),
        pytest.param("dapo", "fsdp", "llama", marks=slow),
    ],
)
def test_each_loss_and_its_gradients(backend, loss_type, layout, kind):
    if (layout, backend) in [("fsdp", "torch_tpu"), ("one", "torch")]:
        pytest.skip("The other cases cover this back end.")
    base = save_base(kind="llama" if kind == "lora" else kind)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if kind == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "up_proj"]))
    settings = SETTINGS[loss_type] | {"loss_type": loss_type, "max_completion_length": LONGEST}
    settings["reward_weights"] = [1.0, 0.2, 1.0]
    # On several cores a batch is smaller than a group, which therefore spans cores or rounds.
    keys = {"cores": min(CORES[backend], 4), "accumulate": 2} if layout != "one" else {"cores": 1}
    recorder = Recorder()
    result = Trainer(
        model=model,
        data={"name": prompts(20), "tokenizer": base},
        grpo=settings | {"reward_funcs": [closeness, length, recorder], "num_generations": GROUP},
        optimizer={"name": "sgd", "lr": RATE},
        parallel="fsdp" if layout == "fsdp" else "replicas",
        global_batch_size=BATCH,
        max_steps=STEPS,
        log_every=1,
        backend=backend,
        capture=True,
        output_dir="run",
        **keys,
    ).fit()

    theirs = Replaying(
        copy.deepcopy(model),
        recorder.calls,
        [closeness, length_for_trl, Recorder()],
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        **settings,
    )
    theirs.train()

    lines = records("run")
    for ours, line in zip(lines, theirs.state.log_history[:-1], strict=True):
        expected = {name: line[other] for name, other in NAMES.items() if other in line}
        found = {name: ours.get(name, 0) for name in expected}
        assert found == pytest.approx(expected, rel=1e-3, abs=2e-5)
    before, trained = model.state_dict(), theirs.model.state_dict()
    torch.testing.assert_close(result.model.state_dict(), trained, rtol=0, atol=1e-4)
    assert max((trained[name] - before[name]).abs().max() for name in before) > 5e-3
    assert loss_type != "dapo" or lines[1]["train_clip_ratio"] > 0
    assert 0 < lines[0]["train_cut_completions"] < 1
    assert summary("run")["findings"] == []
