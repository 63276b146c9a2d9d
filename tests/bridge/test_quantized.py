"""A QLoRA script is told the line to write, and then trains as on the rounded weights."""

import peft
import pytest
import torch
import transformers
import trl
from rounding import round_layers

import xlatrain
from tests.bridge.test_trainers import TRL_ARGUMENTS, lora, saved_llama, texts


@pytest.mark.parametrize(("option", "dtype"), [("load_in_4bit", "nf4"), ("load_in_8bit", "int8")])
def test_bitsandbytes_is_refused_with_the_line_to_write(option, dtype):
    xlatrain.patch_transformers(cores=1)
    config = transformers.BitsAndBytesConfig(**{option: True})
    with pytest.raises(xlatrain.InputError) as refusal:
        transformers.AutoModelForCausalLM.from_pretrained(saved_llama(), quantization_config=config)
    assert f'patch_transformers(model={{"frozen_dtype": "{dtype}"}})' in str(refusal.value)


@pytest.mark.slow
def test_that_line_trains_the_adapter_and_leaves_the_scripts_base_as_it_was(patch):
    def trained(folder, model):
        torch.manual_seed(0)
        arguments = trl.SFTConfig(folder, per_device_train_batch_size=4, **TRL_ARGUMENTS)
        rows = {"train_dataset": texts(16, 0, "text"), "eval_dataset": texts(4, 5, "text")}
        model = peft.prepare_model_for_kbit_training(model)
        trainer = trl.SFTTrainer(model, arguments, **rows, peft_config=lora())
        trainer.train()
        return trainer.model

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained("llama")

    saved_llama()
    stock = trained("stock", round_layers(load(), "nf4"))
    patch(cores=1, model={"frozen_dtype": "nf4"})
    ours = trained("patched", load())
    adapters = map(peft.get_peft_model_state_dict, (ours, stock))
    torch.testing.assert_close(*adapters, atol=5e-5, rtol=0)
    torch.testing.assert_close(ours.unload().state_dict(), load().state_dict(), atol=0, rtol=0)
