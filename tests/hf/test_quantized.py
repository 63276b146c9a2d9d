"""LoRA on a base in int8 or nf4, against peft in plain PyTorch on the rounded weights."""

import shutil
from pathlib import Path

import hf_cases
import peft
import pytest
import reference
import torch
import transformers
from grpo_cases import Recorder, closeness, prompts
from harness import records, summary, xlatrain
from rounding import round_layers
from safetensors.torch import load_file

from tests.hf.test_lora import (
    VAL,
    assert_trained_as_by_peft,
    load_base,
    train_with_peft,
    trainer,
)
from xlatrain import Trainer

# The cores divide neither size, and a row's last block is short.
SIZES = hf_cases.LLAMA | {"hidden_size": 36, "intermediate_size": 150, "initializer_range": 0.1}


def save_base(layers=1):
    torch.manual_seed(0)
    sizes = hf_cases.config(SIZES, num_hidden_layers=layers)
    transformers.AutoModelForCausalLM.from_config(sizes).bfloat16().save_pretrained("base")
    hf_cases.tokenizer(ends=False).save_pretrained("base")
    return "base"


def trained_by_peft(dtype):
    model = round_layers(load_base("base"), dtype)
    lora = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", task_type="CAUSAL_LM")
    torch.manual_seed(42)
    return train_with_peft(peft.get_peft_model(model, lora))


def greedy(model, text, count):
    tokens = torch.tensor([hf_cases.ids(text)])
    found = model.generate(input_ids=tokens, max_new_tokens=count, do_sample=False)
    return found[0, tokens.shape[1] :].tolist()


def test_nf4_trains_as_peft_does_and_its_adapter_fits_the_original_base(where, capsys):
    keys = where | {"cores": min(where["cores"], 2), "remat": "*.layers.*", "output_dir": "run"}
    result = trainer(save_base(), "nf4", **keys).fit()
    expected, losses = trained_by_peft("nf4")
    assert_trained_as_by_peft(result, expected, losses)
    trained, everything = expected.get_nb_trainable_parameters()
    assert summary("run")["parameters"] == everything
    assert summary("run")["state_bytes"] < 3 * 4 * trained + 1.2 * (everything - trained)
    assert "frozen, with their linear layers in nf4" in capsys.readouterr().out
    (shard,) = result.run_dir.glob("checkpoints/*6/*.safetensors")
    assert all(".lora_" in name for name in load_file(shard))

    theirs = peft.PeftModel.from_pretrained(load_base("base"), "run")
    reference.assert_same_weights(result.model, theirs, tolerance=0)
    xlatrain("merge", "run", "--output", "merged", "--dtype", "fp32")
    reference.assert_same_weights(load_base("merged"), theirs.merge_and_unload(), tolerance=1e-6)


@pytest.mark.slow
def test_int8_trains_as_peft_does_resumes_and_generates(where):
    keys = where | {"cores": 1, "output_dir": "run", "checkpoint": {"every_steps": 3}}
    trainer(save_base(), "int8", **keys).fit()
    shutil.rmtree("run/checkpoints/step-000000006")
    run = trainer("base", "int8", remat="*.layers.*", remat_keeps="products", **keys)
    expected, losses = trained_by_peft("int8")
    assert_trained_as_by_peft(run.fit(), expected, losses)
    assert summary("run")["resumed_from_step"] == 3
    answers = run.generate(["w3 w9 w4"], max_new_tokens=6, do_sample=False)
    tokens = greedy(expected, "w3 w9 w4", 6)
    assert answers == [hf_cases.tokenizer().decode(tokens, skip_special_tokens=True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "keys"),
    [
        ("nf4", {"parallel": "fsdp", "cores": 8, "remat": True}),
        ("nf4", {"parallel": "fsdp", "cores": 2, "remat": True, "backend": "torch"}),
        ("nf4", {"scan_layers": True, "cores": 1, "remat": True}),
        ("int8", {"scan_layers": True, "parallel": "fsdp", "cores": 4}),
    ],
)
def test_it_is_sharded_and_scanned(dtype, keys, capsys):
    result = trainer(save_base(layers=4), dtype, output_dir="run", **keys).fit()
    expected, losses = trained_by_peft(dtype)
    assert_trained_as_by_peft(result, expected, losses)
    assert "scan_layers" not in capsys.readouterr().out
    trained, everything = expected.get_nb_trainable_parameters()
    whole = 3 * 4 * trained + 1.2 * (everything - trained)
    assert summary("run")["state_bytes"] < 1.3 * whole / keys["cores"]


@pytest.mark.slow
def test_in_bf16_it_is_near_fp32_and_passes_the_check(backend):
    run = trainer(save_base(), "nf4", backend=backend, cores=1, precision="bf16", output_dir="run")
    result, (expected, losses) = run.fit(), trained_by_peft("nf4")
    assert [record["train_loss"] for record in result.history] == pytest.approx(losses, abs=0.01)
    assert result.metrics["val_loss"] == pytest.approx(expected(**VAL).loss.item(), abs=0.01)

    hf_cases.write_jsonl("train.jsonl", text=hf_cases.sentences(40, longest=6, seed=0))
    Path("r.yaml").write_text(
        "model: {name: hf_causal_lm, pretrained: base, lora: true, frozen_dtype: nf4}\n"
        "data: {name: text, root: train.jsonl, max_length: 8}\nbatch_size: 2\n"
    )
    xlatrain("check", "r.yaml", f"backend={backend}", "--steps", "2")


@pytest.mark.slow
def test_grpo_is_as_on_a_base_that_was_rounded_before(backend):
    shutil.copytree(save_base(), "rounded")
    round_layers(load_base("base"), "nf4").save_pretrained("rounded")
    found = []
    for base, dtype in (("base", "nf4"), ("rounded", "fp32")):
        recorder = Recorder()
        Trainer(
            model={"name": "hf_causal_lm", "pretrained": base, "lora": True, "frozen_dtype": dtype},
            data=prompts(12),
            grpo={"reward_funcs": [closeness, recorder], "num_generations": 4, "beta": 0.1}
            | {"max_completion_length": 4},
            optimizer={"lr": 1e-2, "eps": 1e-4},
            **{"global_batch_size": 8, "max_steps": 3, "backend": backend, "cores": 1},
            output_dir=dtype,
        ).fit()
        completions = [call["completion_ids"] for call in recorder.calls]
        adapter = load_file(f"{dtype}/adapter_model.safetensors")
        found.append((completions, adapter, records(dtype)[-1]["train_kl"]))
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)
