"""TRL's own `compute_loss` is replayed, with gradient checkpointing, and logs what TRL logs."""

import copy
import math
from collections import defaultdict
from types import SimpleNamespace

import hf_cases
import numpy as np
import pytest
import torch
import transformers
from devices import on_device

import xlatrain
from xlatrain.backends import load_backend
from xlatrain.compiled.context import step_context
from xlatrain.hf.deferred_numbers import as_tensor
from xlatrain.hf.trl_logs import DeferredLogs


def trl_trainer(kind):
    import datasets
    import peft
    import trl

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(hf_cases.config(hf_cases.LLAMA))
    texts = [hf_cases.sentences(4, 5, seed) for seed in range(3)]
    given = {"processing_class": hf_cases.tokenizer(ends=False)}
    given["processing_class"].pad_token = "<pad>"
    keys = {"output_dir": "run", "use_cpu": True, "bf16": False, "report_to": []}
    if kind == "sft":
        data = datasets.Dataset.from_dict({"text": texts[0]})
        trainer = trl.SFTTrainer(model, trl.SFTConfig(**keys), train_dataset=data, **given)
    else:
        columns = {"prompt": [f"{t} " for t in texts[0]], "chosen": texts[1], "rejected": texts[2]}
        given["train_dataset"] = datasets.Dataset.from_dict(columns)
        given["peft_config"] = peft.LoraConfig(init_lora_weights=False)
        trainer = trl.DPOTrainer(
            model, args=trl.DPOConfig(**keys, loss_type=["sigmoid", "sft"]), **given
        )
    trainer.model.cpu().train().gradient_checkpointing_enable()
    return trainer, trainer.data_collator(list(trainer.train_dataset))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_two_cores_log_what_trl_logs_for_their_whole_batch(kind, backend):
    def outcomes():
        trainer, batch = trl_trainer(kind)
        model, device, logs = trainer.model, load_backend(backend).device(), DeferredLogs(trainer)
        # The second batch has nothing to learn, which TRL logs as 0.
        emptied = {"labels": -100} if kind == "sft" else {"completion_mask": 0}
        batches = [batch, batch | {k: torch.full_like(batch[k], v) for k, v in emptied.items()}]
        halves = [[{k: v[core::2] for k, v in b.items()} for core in (0, 1)] for b in batches]

        def learn(inputs):
            model.zero_grad()
            (loss := trainer.compute_loss(model, dict(inputs))).backward()
            return loss.detach(), [w.grad for w in model.parameters() if w.requires_grad]

        def step(inputs):
            with logs.deferring() as terms:
                return learn(inputs), terms

        def logged():
            found = copy.deepcopy(dict(trainer._metrics["train"]))
            trainer._metrics["train"].clear()
            trainer._total_train_tokens = 0
            return found

        learned = learn(halves[0][0])
        logged()
        for whole in batches:
            learn(whole)
        expected = learned, logged()
        model.zero_grad()
        model.to(device)
        step = xlatrain.compile_step(step, modules=[model], capture=True, backend=backend)
        results = load_backend(backend).download([[step(half) for half in b] for b in halves])
        for (_, first), (_, second) in results:
            logs.record("train", {name: float(first[name] + second[name]) for name in first})
        return (results[0][0][0], logged()), expected

    found, expected = on_device(outcomes, environment={"USE_TORCH_XLA": "0"})
    assert expected[1]["entropy"][1] == 0 < expected[1]["num_tokens"][0]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def bare_trainer():
    return SimpleNamespace(_metrics={"train": defaultdict(list)}, accelerator=SimpleNamespace())


def test_a_subclass_may_log_its_own_values():
    trainer = bare_trainer()
    logs = DeferredLogs(trainer)

    def step(x):
        with logs.deferring() as terms:
            trainer._metrics["train"]["item"].append(1 + x.sum().item() / 2)
            trainer._metrics["train"]["tensor"].append(x.max())
        return terms

    step = xlatrain.compile_step(step, capture=True, backend="torch")
    for terms in [step(torch.tensor([1.0, last])) for last in (3.0, 5.0)]:
        logs.record("train", {name: 2 * float(term) for name, term in terms.items()})
    assert trainer._metrics["train"] == {"item": [3, 4], "tensor": [3, 5]}


USES = [
    *(math.exp, round, "{:.2f}".format, lambda n: n > 2, lambda n: 2**n, lambda n: {2.5: 1}[n]),
    *(lambda n: np.mean([n, 1]), lambda n: torch.ones(()) * n, lambda n: isinstance(n, float)),
]


def test_a_deferred_number_acts_as_the_number_in_any_other_use():
    def compute_loss(x, use):
        number = x.log().exp().round(decimals=1).item()
        return as_tensor(number), use(number)

    with step_context(load_backend("torch")), DeferredLogs(object()).deferring():
        found = [compute_loss(torch.tensor(2.5), use) for use in USES]
    assert found == [(2.5, use(2.5)) for use in USES]


@pytest.mark.parametrize("use", [torch.exp, lambda t: t.max(), lambda t: 1 if t.sum() > 0 else 2])
def test_a_gathered_value_may_only_be_logged(use):
    trainer = bare_trainer()
    with pytest.raises(xlatrain.InputError, match="gathers"), DeferredLogs(trainer).deferring():
        use(trainer.accelerator.gather(torch.ones(2)))
