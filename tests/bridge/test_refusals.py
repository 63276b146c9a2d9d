"""What would not hold on the cores is refused by name, before any core starts."""

import dataclasses

import pytest
import torch
import transformers
import trl
from trainer_cases import classifier, classifying

import xlatrain
from xlatrain.bridge import session
from xlatrain.bridge.arguments import argument_faults
from xlatrain.bridge.trainers import SUPPORTED

CONFIGS = {
    "Trainer": transformers.TrainingArguments,
    "Seq2SeqTrainer": transformers.Seq2SeqTrainingArguments,
    "SFTTrainer": trl.SFTConfig,
    "DPOTrainer": trl.DPOConfig,
    "GRPOTrainer": trl.GRPOConfig,
}


@pytest.fixture(autouse=True)
def _patched_with_no_cores(_stock_transformers_on_the_cpu, monkeypatch):
    monkeypatch.setattr(session, "Cores", lambda *_: pytest.fail("The cores were started."))
    xlatrain.patch_transformers(cores=1)


@pytest.mark.parametrize("trainer", SUPPORTED)
def test_every_field_is_honoured_or_refused(trainer):
    config, fields = CONFIGS[trainer], SUPPORTED[trainer].fields
    assert [field.name for field in dataclasses.fields(config) if field.name not in fields] == []
    assert argument_faults(config("out"), fields) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fp16", True),
        ("torch_compile", True),
        ("auto_find_batch_size", True),
        ("optim", "adamw_bnb_8bit"),
        ("use_liger_kernel", True),
        ("average_tokens_across_devices", False),
        ("accelerator_config", {"split_batches": True}),
        ("train_sampling_strategy", "batch_rebalance"),
        ("ddp_timeout", 5),
    ],
)
def test_an_argument_is_refused_by_name(name, value):
    with pytest.raises(xlatrain.InputError, match=f"  {name}="):
        classifying("out", 4, **{name: value}).train()


def test_a_field_of_a_later_release_is_refused_but_not_the_script_s_own():
    @dataclasses.dataclass
    class Later(transformers.TrainingArguments):
        __module__ = "transformers.training_args"
        is_new: bool = False
        is_on: bool = True

    @dataclasses.dataclass
    class Own(Later):
        alpha: float = 0.5

    assert argument_faults(Own("out", alpha=0.1), SUPPORTED["Trainer"].fields) == []
    trainer = classifying("out", 4, given={"args": Own("out", is_new=True, is_on=False)})
    with pytest.raises(xlatrain.InputError, match=r"(?s)is_new=True.*is_on=False"):
        trainer.evaluate()


def test_code_that_needs_the_gradients_is_refused():
    class Stepping(transformers.Trainer):
        def training_step(self, *arguments):
            return super().training_step(*arguments)

    class Watching(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            pass

    trainer = classifying("out", 4, Stepping, given={"callbacks": [Watching()]})
    with pytest.raises(xlatrain.InputError, match=r"(?s)training_step.*Watching.on_pre_optimizer"):
        trainer.train()


def test_an_optimizer_of_another_model_is_refused():
    optimizer = torch.optim.SGD(classifier().parameters())
    with pytest.raises(xlatrain.InputError, match="a parameter that is not the model's"):
        classifying("out", 4, given={"optimizers": (optimizer, None)}).train()


def test_another_of_trl_s_trainers_is_refused():
    other = type("OtherTrainer", (transformers.Trainer,), {"__module__": "trl.trainer"})
    with pytest.raises(xlatrain.InputError, match="cannot run a OtherTrainer"):
        classifying("out", 4, other).train()


def test_beam_search_is_refused_before_training():
    arguments = transformers.Seq2SeqTrainingArguments(
        "out", predict_with_generate=True, generation_num_beams=4
    )
    config = transformers.T5Config(d_model=8, num_layers=1, vocab_size=24, decoder_start_token_id=0)
    given = {"args": arguments, "model": transformers.T5ForConditionalGeneration(config)}
    with pytest.raises(xlatrain.InputError, match="generation_num_beams"):
        classifying("out", 4, transformers.Seq2SeqTrainer, given=given).train()


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"epochs": 3}, "does not take epochs"), ({"core": 2}, "'cores'"), ({"cores": 0}, "cores")],
)
def test_a_wrong_key_is_refused(keys, message):
    with pytest.raises(xlatrain.InputError, match=message):
        xlatrain.patch_transformers(**keys)
