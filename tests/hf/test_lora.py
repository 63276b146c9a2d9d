"""LoRA against peft in plain PyTorch, and what its runs store."""

import copy
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import hf_cases
import peft
import pytest
import reference
import torch
import transformers
from harness import summary, xlatrain
from hf_cases import config
from safetensors.torch import load_file

from xlatrain import Trainer
from xlatrain.errors import InputError
from xlatrain.models.building import build_model
from xlatrain.models.files import start_from
from xlatrain.recipe.schema import Model

LORA = {"r": 4, "alpha": 12}
STEPS, BATCH = 6, 16
SIZES = hf_cases.LLAMA | {"hidden_size": 32, "intermediate_size": 1024, "initializer_range": 0.1}


def save_base(folder, seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config(SIZES))
    model.to(dtype).save_pretrained(folder)
    hf_cases.tokenizer().save_pretrained(folder)
    return str(folder)


def load_base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def examples(count, seed):
    """Rows with unlike numbers of labels, so that the cores' losses have unlike weights."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, 23, (count, 6), generator=generator)
    is_label = torch.rand(count, 6, generator=generator) < 0.6
    return {"input_ids": tokens, "labels": torch.where(is_label, tokens, -100)}


TRAIN, VAL = examples(48, seed=1), examples(16, seed=2)


def trainer(base, held="auto", **keys):
    settings = {
        "model": {"name": "hf_causal_lm", "pretrained": base, "lora": LORA, "frozen_dtype": held},
        "data": (TRAIN, VAL),
        "optimizer": {"name": "adamw", "lr": 1e-2, "eps": 1e-4},
        "global_batch_size": BATCH,
        "max_steps": STEPS,
        "capture": True,
        "log_every": 1,
    }
    return Trainer(**settings | keys)


def adapted_by_peft(base):
    model = load_base(base)
    lora = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", task_type="CAUSAL_LM")
    torch.manual_seed(42)
    return peft.get_peft_model(model, lora)


def train_with_peft(model, steps=STEPS):
    def loss(model, batch):
        return model(input_ids=batch[0], labels=batch[1]).loss

    adamw = partial(torch.optim.AdamW, lr=1e-2, eps=1e-4)
    trained, losses = reference.train(model, [*TRAIN.values()], steps, BATCH, adamw, objective=loss)
    return trained.eval(), losses


def assert_trained_as_by_peft(result, expected, losses):
    assert summary(result.run_dir)["replayed"]
    assert [record["train_loss"] for record in result.history] == pytest.approx(losses, abs=1e-4)
    adapter = load_file(result.run_dir / "adapter_model.safetensors")
    theirs = peft.get_peft_model_state_dict(expected, save_embedding_layers=False)
    torch.testing.assert_close(adapter, theirs, atol=1e-4, rtol=0)
    assert result.metrics["val_loss"] == pytest.approx(expected(**VAL).loss.item(), abs=1e-4)


@pytest.fixture(scope="module")
def run(where, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    base = save_base(folder / "base")
    keys = where | {"output_dir": folder / "run", "checkpoint": {"every_steps": 3}}
    keys["held"] = "bf16"  # As on a TPU.
    result = trainer(base, **keys).fit()
    expected, losses = train_with_peft(adapted_by_peft(base))
    return SimpleNamespace(base=base, keys=keys, result=result, expected=expected, losses=losses)


@pytest.mark.xdist_group("lora")
class TestARun:
    def test_its_losses_and_adapter_are_pefts(self, run):
        assert_trained_as_by_peft(run.result, run.expected, run.losses)
        reference.assert_same_weights(run.result.model, run.expected)

    def test_peft_alone_loads_its_folder(self, run):
        folder = str(run.result.run_dir)
        for model in (
            peft.PeftModel.from_pretrained(load_base(run.base), folder),
            peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        ):
            ours, theirs = model(**VAL).logits, run.expected(**VAL).logits
            torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)

    def test_a_core_holds_the_base_in_bf16_and_no_optimizer_state_for_it(self, run):
        facts = summary(run.result.run_dir)
        trained, everything = run.expected.get_nb_trainable_parameters()
        assert (facts["trained_parameters"], facts["parameters"]) == (trained, everything)
        needed = 2 * (everything - trained) + 3 * 4 * trained
        assert needed <= facts["state_bytes"] < 1.01 * needed

    def test_a_checkpoint_holds_only_the_adapter_and_its_optimizer(self, run):
        (shard,) = (run.result.run_dir / "checkpoints/step-000000003").glob("*.safetensors")
        assert all(".lora_" in name for name in load_file(shard))
        assert not (run.result.run_dir / "model.safetensors").exists()

    def test_it_resumes_on_its_base_in_another_folder_and_on_no_other(self, run):
        shutil.copytree(run.result.run_dir, "run")
        shutil.rmtree("run/checkpoints/step-000000006")
        keys = run.keys | {"output_dir": "run"}
        other = load_base(run.base)
        other.model.norm.weight.data[0] += 1e-4
        other.save_pretrained("other")
        with pytest.raises(InputError, match="adapter for another base model"):
            trainer("other", **keys).fit()
        result = trainer(shutil.copytree(run.base, "moved"), **keys).fit()
        assert summary("run")["resumed_from_step"] == 3
        reference.assert_same_weights(result.model, run.result.model, tolerance=0)

    @pytest.mark.parametrize("place", ["", "checkpoints/step-000000006"])
    @pytest.mark.parametrize("alpha", [12, None])
    def test_starting_from_it_gives_its_outputs_or_a_note_on_alpha(self, run, place, alpha):
        section = Model(name="hf_causal_lm", pretrained=run.base, lora=LORA | {"alpha": alpha})
        model, notes = build_model(section, None, None).eval(), []
        start_from(model, str(run.result.run_dir / place), notes.append, new_head=True)
        is_same = torch.allclose(model(**VAL).logits, run.expected(**VAL).logits, atol=1e-3)
        assert is_same == (alpha == 12) == (not notes)
        assert all("alpha / r = 3, and now has 2" in note for note in notes)

    def test_a_loaded_checkpoint_predicts_for_a_batch_that_has_labels(self, run):
        outputs = Trainer.load(run.result.run_dir, checkpoint=3).predict(VAL)
        earlier, _ = train_with_peft(adapted_by_peft(run.base), steps=3)
        torch.testing.assert_close(outputs, {"logits": earlier(**VAL).logits}, atol=1e-3, rtol=0)

    def test_merging_writes_a_whole_model_in_bf16_shards(self, run):
        xlatrain("merge", run.result.run_dir, "--output", "merged", "--shard-size", "100KB")
        assert len(list(Path("merged").glob("model-*.safetensors"))) > 1
        assert transformers.AutoTokenizer.from_pretrained("merged").encode("w7") == [
            7,
            hf_cases.END,
        ]
        ours = transformers.AutoModelForCausalLM.from_pretrained("merged")
        theirs = copy.deepcopy(run.result.best_model).merge_and_unload().bfloat16()
        assert ours.dtype == torch.bfloat16
        reference.assert_same_weights(ours, theirs, tolerance=0)


def test_under_fsdp_it_is_pefts_too_and_resumes(sharded):
    base = save_base("base", dtype=torch.float32)
    keys = sharded | {"remat": "model.layers.*", "output_dir": "run"}
    trainer(base, max_steps=3, checkpoint={"background": False}, **keys).fit()
    result = trainer(base, **keys).fit()
    expected, losses = train_with_peft(adapted_by_peft(base))
    assert_trained_as_by_peft(result, expected, losses)
    trained, everything = expected.get_nb_trainable_parameters()
    assert summary("run")["state_bytes"] < 4 * (everything + 2 * trained) / (
        sharded["cores"] * 7 / 8
    )
