"""A script for TRL's GRPOTrainer, against stock TRL on the completions that the cores sampled."""

import copy
from statistics import fmean

import datasets
import hf_cases
import peft
import pytest
import transformers
import trl
from grpo_cases import GROUP, LONGEST, Recorder, Replaying, closeness, prompts, save_base
from trainer_cases import assert_same_weights

import xlatrain
from xlatrain import InputError

SETTINGS = {"max_completion_length": LONGEST, "max_steps": 4, "beta": 0.3, "epsilon": 0.05}
SETTINGS |= {"optim": "sgd", "learning_rate": 0.3, "lr_scheduler_type": "constant"}
COMPARED = (
    "loss",
    "grad_norm",
    "reward",
    "kl",
    "completions/mean_length",
    "clip_ratio/region_mean",
)


def script(model, rewards, **arguments):
    usual = {"bf16": False, "logging_steps": 1, "disable_tqdm": True, "num_generations": GROUP}
    return trl.GRPOTrainer(
        model,
        rewards,
        trl.GRPOConfig("run", **usual | arguments),
        *(datasets.Dataset.from_list(prompts(count)) for count in (16, 3)),
        processing_class=hf_cases.tokenizer(ends=False),
    )


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [True, False])
def test_it_trains_and_evaluates_as_trl_does(patch, cores, adapter, monkeypatch, capsys):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_base())
    if adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "up_proj"]))
    settings = SETTINGS | ({"num_iterations": 2} if adapter else {"loss_type": "grpo"})
    first, recorder = copy.deepcopy(model), Recorder()
    stock = {name: getattr(transformers.Trainer, name) for name in ("train", "evaluate")}
    patch()
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    sizes["per_device_eval_batch_size"] = 16 // cores
    trainer = script(model, [closeness, recorder], **settings, **sizes)
    trainer.train()
    calls, lines = list(recorder.calls), trainer.state.log_history[:-1]
    scores = trainer.evaluate()
    assert "compiled again" not in capsys.readouterr().out

    # The peer runs unpatched.
    for name, method in stock.items():
        monkeypatch.setattr(transformers.Trainer, name, method)
    size = {"per_device_train_batch_size": 4 * cores}
    theirs = Replaying(first, calls, [closeness, Recorder()], **settings, **size)
    theirs.train()

    assert_same_weights(trainer.model, theirs.model)
    for ours, line in zip(lines, theirs.state.log_history[:-1], strict=True):
        expected = {name: line[name] for name in COMPARED if name in line}
        found = {name: ours.get(name, 0) for name in expected}
        assert found == pytest.approx(expected, rel=1e-3, abs=2e-5)
    rewards = [reward for call in recorder.calls[len(calls) :] for reward in closeness(**call)]
    assert len(rewards) == 3 * GROUP and scores["eval_kl"] > 0
    assert scores["eval_reward"] == pytest.approx(fmean(rewards))


def test_what_the_cores_cannot_do_is_refused(patch):
    patch()
    refused = {"loss_type": "cispo", "importance_sampling_level": "sequence"}
    trainer = script(save_base(), closeness, neftune_noise_alpha=5, **refused)
    with pytest.raises(InputError, match=r"(?s)neftune.*importance_sampling_level.*='cispo'"):
        trainer.train()


def test_sharding_is_refused(sharded):
    xlatrain.patch_transformers(**sharded)
    with pytest.raises(InputError, match=r"To shard a model under GRPO, use xlatrain\.Trainer"):
        script(save_base(), closeness).train()
