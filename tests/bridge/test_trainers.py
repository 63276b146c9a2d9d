"""Each script runs as it is on the CPU, and then patched, with its batch shared among the cores."""

import copy
import re
import sys
from collections import defaultdict
from functools import partial
from importlib import import_module
from pathlib import Path

import datasets
import hf_cases
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from harness import summary
from trainer_cases import (
    ARGUMENTS,
    assert_alike,
    assert_same_weights,
    classifier,
    classifying,
    labelled,
    scores,
    tokenizer,
)

import xlatrain

SETTINGS = """
import transformers

FACTOR = 1.0

def scaled(loss):
    return FACTOR * loss

class Loss(transformers.Trainer):
    power, last = 1.0, 0.0

    def compute_loss(self, model, inputs, **_):
        loss = scaled(model(**inputs).loss) ** self.power * getattr(model.config, "extra", 1)
        self.last = loss.detach()
        return loss
"""


def trained_twice(script, patch, cores):
    """`script(folder, batch_size)` gives a trainer. Gives the patched one, and the stock one."""
    stock = script("stock", 4 * cores)
    stock.train()
    patch()
    patched = script("patched", 4)
    patched.train()
    return patched, stock


def assert_replayed():
    assert summary("patched/_xlatrain")["replayed"]


def restarts(capsys):
    return re.findall("The script has changed (.*), so", capsys.readouterr().out)


def test_a_classifier_stops_early_and_loads_its_best_checkpoint(patch, cores, capsys):
    def script(folder, batch_size):
        stopping = transformers.EarlyStoppingCallback(2, early_stopping_threshold=10)
        return classifying(
            folder,
            batch_size,
            examples=32,
            given={"callbacks": [stopping]},
            gradient_accumulation_steps=2,
            num_train_epochs=5,
            warmup_steps=2,
            weight_decay=0.5,
            lr_scheduler_type="cosine",
            eval_strategy="epoch",
            save_strategy="epoch",
            load_best_model_at_end=True,
            include_num_input_tokens_seen="non_padding",
        )

    patched, stock = trained_twice(script, patch, cores)
    assert patched.state.epoch == 3
    assert restarts(capsys) == []
    assert_alike(patched, stock)
    assert_replayed()
    assert summary("patched/_xlatrain")["cores"] == cores
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    last = f"checkpoint-{stock.state.global_step}"
    assert_same_weights(load(f"patched/{last}"), load(f"stock/{last}"))
    ours, theirs = (torch.load(f"{f}/{last}/optimizer.pt")["state"] for f in ("patched", "stock"))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
    patched.save_model("final")
    assert_same_weights(load("final"), stock.model)


def test_predictions_keep_their_order_and_their_shape(patch):
    def predict():
        torch.manual_seed(0)
        config = hf_cases.config(hf_cases.BERT, num_labels=3)
        rows = labelled(19, seed=2).map(lambda row: {"label": [i % 3 for i in row["input_ids"]]})
        trainer = transformers.Trainer(
            transformers.AutoModelForTokenClassification.from_config(config),
            transformers.TrainingArguments("out", per_device_eval_batch_size=4),
            transformers.DataCollatorForTokenClassification(tokenizer()),
        )
        return trainer.predict(rows.remove_columns("text").rename_column("label", "labels"))

    expected = predict()
    patch()
    found = predict()
    np.testing.assert_allclose(found.predictions, expected.predictions, atol=1e-5)
    np.testing.assert_array_equal(found.label_ids, expected.label_ids)
    assert scores(found.metrics) == pytest.approx(scores(expected.metrics), rel=1e-5)


def test_a_subclass_with_its_own_loss_optimizer_and_callback(patch, cores):
    class Weighted(transformers.Trainer):
        def __init__(self, **parts):
            super().__init__(**parts)
            self.class_weights = torch.tensor([1.0, 5.0, 0.2])

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            cooled = outputs.logits / (1 + self.state.global_step)
            loss = F.cross_entropy(cooled, labels, weight=self.class_weights.to(labels.device))
            return (loss, outputs) if return_outputs else loss

    class Shrink(transformers.TrainerCallback):
        """Reads the trained weights, and changes them."""

        def on_epoch_end(self, args, state, control, model, **_):
            model.classifier.weight.data.mul_(0.5)

    def script(folder, batch_size):
        model = classifier()
        groups = [{"params": model.bert.parameters()}, {"params": model.classifier.parameters()}]
        groups[1]["lr"] = 0.3
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        given = {"model": model, "optimizers": (optimizer, schedule), "callbacks": [Shrink()]}
        # The last step of an epoch has three examples, so one core has none.
        length = {"num_train_epochs": 2, "gradient_accumulation_steps": 2}
        return classifying(folder, batch_size, Weighted, 19, given, **length)

    assert_alike(*trained_twice(script, patch, cores))
    assert_replayed()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["contrastive", "own labels", "own labels on one core"])
def test_a_loss_that_cannot_be_weighed_by_the_batch_s_labels(patch, cores, kind):
    """Each equals the stock script, when that divides the step's examples as the manual says."""

    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            labels, logits = inputs.pop("labels"), model(**inputs).logits
            if kind == "contrastive":
                return (logits @ logits.T).logsumexp(1).mean()
            return F.cross_entropy(logits, labels.where(labels == 1, 7), ignore_index=7)

    def script(folder, batch_size, rounds):
        # The batches of 4 have 4, 1, 1 and 2 labels of class 1.
        labels = [1, 1, 1, 1, 0, 2, 1, 2, 0, 1, 2, 2, 1, 0, 1, 2] * 3
        rows = labelled(48, seed=0).remove_columns("label").add_column("label", labels)
        more = {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": rounds}
        trainer = classifying(folder, batch_size, Own, given={"train_dataset": rows}, **more)
        trainer.args.max_steps, trainer.loss_is_scaled_for_ga = 2, False
        return trainer

    cores = 1 if "one core" in kind else cores
    is_one_batch = kind == "own labels" and cores > 1
    stock = script("stock", 8 * cores, 1) if is_one_batch else script("stock", 4, 2 * cores)
    stock.train()
    patch(cores=cores)
    patched = script("patched", 4, 2)
    patched.train()
    assert_alike(patched, stock)
    assert_replayed()


@pytest.mark.slow
def test_a_loss_that_gathers_is_refused(patch, cores):
    class Gathering(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(**inputs).logits
            return (logits @ self.accelerator.gather(logits).T).logsumexp(1).mean()

    if cores == 1:
        pytest.skip("One core has all the examples.")
    patch()
    with pytest.raises(xlatrain.InputError, match="gathers or reduces"):
        classifying("patched", 4, Gathering).train()


@pytest.mark.slow
def test_the_cores_see_whatever_a_callback_changes(patch, capsys, monkeypatch, request):
    Path("settings.py").write_text(SETTINGS)
    monkeypatch.syspath_prepend(Path.cwd())
    settings = import_module("settings")
    request.addfinalizer(partial(sys.modules.pop, "settings"))

    def script(folder, batch_size):
        # Not as the cores import them.
        settings.FACTOR, settings.Loss.power, factor = 2.0, 1.5, 1.0

        class Own(settings.Loss):
            def compute_loss(self, model, inputs, **more):
                return factor * super().compute_loss(model, inputs, **more)

        class Change(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, model, **_):
                nonlocal factor
                if state.global_step == 2:
                    model.config.extra = 3.0
                elif state.global_step == 3:
                    settings.FACTOR = 0.5
                elif state.global_step == 4:
                    factor = 4.0

        # Adam would hide the loss's scale, and blow up the rounding of these large gradients.
        more = {"max_steps": 5, "save_steps": 1, "max_grad_norm": 0, "optim": "sgd"}
        collator = transformers.DataCollatorWithPadding(tokenizer(), "max_length", 16)
        given = {"callbacks": [Change()], "data_collator": collator}
        return classifying(folder, batch_size, Own, given=given, **more)

    patched, stock = trained_twice(script, partial(patch, cores=1), cores=1)
    assert_alike(patched, stock)
    paths = ["trainer.model.config.extra", "settings.FACTOR", "compute_loss's factor"]
    assert [path[-len(end) :] for path, end in zip(restarts(capsys), paths, strict=True)] == paths
    with pytest.raises(xlatrain.InputError, match="last is set inside a compiled step"):
        float(patched.last)


@pytest.mark.slow
def test_a_subclass_with_a_teacher_that_logs_and_is_changed_by_a_callback(patch, cores):
    class Distilling(transformers.Trainer):
        def __init__(self, **parts):
            super().__init__(**parts)
            self.teacher, self.factors = classifier(seed=1).eval(), {"gap": 1.0}

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            with torch.no_grad():
                wanted = self.teacher(**inputs).logits
            gap = F.mse_loss(outputs.logits, wanted)
            self.log({"gap": gap.item()})
            return outputs.loss + self.factors["gap"] * gap

    def script(folder, batch_size):
        class Anneal(transformers.TrainerCallback):
            def on_epoch_end(self, *_, **__):
                trainer.factors["gap"] /= 4

        given = {"callbacks": [Anneal()]}
        trainer = classifying(folder, batch_size, Distilling, 16, given, num_train_epochs=2)
        return trainer

    patched, stock = trained_twice(script, patch, cores)
    assert_same_weights(patched.model, stock.model)
    ours, theirs = ([x["gap"] for x in t.state.log_history if "gap" in x] for t in (patched, stock))
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert_replayed()


@pytest.mark.slow
def test_a_trainer_s_own_state_is_shared_with_the_script(patch, capsys):
    class Keeping(transformers.Trainer):
        def __init__(self, **parts):
            super().__init__(**parts)
            self.factors, self.seen = {"loss": 1.0}, defaultdict(list)
            self.running, self.total = torch.ones(()), 0.0

        def compute_loss(self, model, inputs, **_):
            loss = model(**inputs).loss
            self.seen["raw"].append(loss.item())
            self.total += loss.detach()
            self.running = (self.running + loss.detach()) / 2
            return self.factors["loss"] * loss / self.running

        def log(self, logs, *more):
            if "loss" in logs:
                logs |= {"raw": np.mean(self.seen["raw"]), "total": float(self.total)}
                self.seen.clear()
                self.total = 0.0
            super().log(logs, *more)

    def script(folder, batch_size):
        class Anneal(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == 4:
                    trainer.factors["loss"] /= 4

        given = {"callbacks": [Anneal()]}
        trainer = classifying(folder, batch_size, Keeping, 24, given, max_steps=6, logging_steps=2)
        return trainer

    patched, stock = trained_twice(script, partial(patch, cores=1), cores=1)
    assert_alike(patched, stock)
    torch.testing.assert_close(patched.running, stock.running, rtol=1e-4, atol=0)
    assert restarts(capsys) == []


@pytest.mark.slow
def test_a_callback_uses_the_loaders_and_reads_resets_and_replaces_the_optimizer(patch, capsys):
    class Counting(transformers.DataCollatorWithPadding):
        calls = 0

        def __call__(self, examples):
            self.calls += 1
            return super().__call__(examples)

    def script(folder, batch_size):
        class Meddle(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, optimizer, **_):
                if state.global_step == 1:
                    trainer.saved = copy.deepcopy(optimizer.state_dict()["state"])
                elif state.global_step == 2:
                    optimizer.state.clear()
                elif state.global_step == 3:
                    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.2)
                    trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 1)

            def on_evaluate(self, *_, train_dataloader, eval_dataloader, **__):
                trainer.first = [
                    next(iter(x))["labels"] for x in (train_dataloader, eval_dataloader)
                ]

        given = {"callbacks": [Meddle()], "data_collator": Counting(tokenizer())}
        more = {"max_steps": 5, "eval_strategy": "epoch", "per_device_eval_batch_size": 20}
        trainer = classifying(folder, batch_size, given=given, **more)
        return trainer

    patched, stock = trained_twice(script, partial(patch, cores=1), cores=1)
    assert_alike(patched, stock)
    assert restarts(capsys) == ["the optimizer's state", "the optimizer"]
    torch.testing.assert_close(patched.saved, stock.saved, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(patched.first, stock.first)
    assert patched.data_collator.calls == stock.data_collator.calls


@pytest.mark.slow
def test_transformers_own_adapter_is_evaluated_and_then_trained_twice(patch, cores):
    def rows(count, seed):
        return datasets.Dataset.from_dict(dict(tokenizer()(hf_cases.sentences(count, 8, seed))))

    def run(folder, batch_size):
        model = hf_cases.causal_model("llama")
        model.add_adapter(lora())
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=batch_size, max_steps=2, **ARGUMENTS
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            transformers.DataCollatorForLanguageModeling(tokenizer(), False, pad_to_multiple_of=16),
            rows(16, 0),
            {"one": rows(8, 1), "other": rows(11, 2)},
            compute_metrics=lambda found: {"sum": found.predictions.sum()},
            preprocess_logits_for_metrics=lambda logits, _: logits[:, 0].amax(-1),
        )
        before = trainer.evaluate()
        trainer.train()
        trainer.train()
        return trainer, scores(before)

    stock, expected = run("stock", 4 * cores)
    patch()
    patched, found = run("patched", 4)
    assert found == pytest.approx(expected, rel=1e-4)
    assert_alike(patched, stock)
    assert Path("patched/checkpoint-2/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_each_call_draws_anew_unless_the_script_sets_a_seed(patch):
    class Drawing(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            drawn = torch.rand(4, device=inputs["labels"].device)
            loss = 0 * model.classifier.bias.sum() + drawn.mean()
            return (loss, {"logits": drawn}) if return_outputs else loss

        def get_train_dataloader(self):
            """One that leaves the script's generator alone."""
            rows = [{"labels": 0}] * 4
            return torch.utils.data.DataLoader(rows, 4, generator=torch.Generator())

    patch(cores=1)
    given = {"compute_metrics": None, "data_collator": transformers.default_data_collator}
    trainer = classifying(
        "patched", 4, Drawing, given=given, max_steps=1, per_device_eval_batch_size=4
    )
    first, second = (trainer.train().training_loss for _ in range(2))
    transformers.set_seed(trainer.args.seed)
    assert trainer.train().training_loss == first != second
    drawn = [trainer.predict([{"labels": 0}] * 8).predictions for _ in range(2)]
    assert len(np.unique(drawn)) == 16


@pytest.mark.slow
def test_seq2seq_generates_its_predictions(patch, cores, capsys):
    class Doubling(transformers.Seq2SeqTrainer):
        def compute_loss(self, model, inputs, **more):
            return 2 * super().compute_loss(model, inputs, **more)

    def pairs(count, seed):
        sources, targets = (hf_cases.sentences(count, longest, seed) for longest in (12, 6))
        return datasets.Dataset.from_dict(dict(tokenizer()(sources, text_target=targets)))

    def tokens(found):
        assert len(np.unique(found.predictions, axis=0)) > 1
        weights = np.arange(found.predictions.size).reshape(found.predictions.shape) % 7
        return {"sum": (found.predictions * weights).sum(), "labels": found.label_ids.sum()}

    def script(folder, batch_size):
        torch.manual_seed(0)
        config = hf_cases.config(hf_cases.T5, decoder_start_token_id=0, pad_token_id=0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config)
        model.accepts_loss_kwargs = (
            False  # So the smoothed loss is a mean over each batch's labels.
        )
        # Or a random model would only repeat its first token.
        model.generation_config.update(suppress_tokens=[0], repetition_penalty=10.0)
        arguments = transformers.Seq2SeqTrainingArguments(
            folder,
            per_device_train_batch_size=batch_size,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            eval_strategy="epoch",
            predict_with_generate=True,
            generation_max_length=8,
            label_smoothing_factor=0.1,
            **ARGUMENTS,
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer(), model)
        return Doubling(
            model,
            arguments,
            collator,
            pairs(40, 0),
            pairs(10, 1),
            tokenizer(),
            compute_metrics=tokens,
            preprocess_logits_for_metrics=lambda generated, _: generated + 1,
        )

    assert_alike(*trained_twice(script, patch, cores))
    assert restarts(capsys) == []
    assert_replayed()


@pytest.mark.slow
def test_a_stream_with_smoothing_adafactor_and_a_plateau_schedule(patch, cores):
    def script(folder, batch_size):
        model = classifier()
        # Its gradient is only rounding, which Adafactor would scale up to a whole step.
        model.bert.encoder.layer[0].attention.self.key.bias.requires_grad_(False)
        return classifying(
            folder,
            batch_size,
            given={"model": model, "train_dataset": labelled(24, seed=0).to_iterable_dataset()},
            max_steps=4,
            label_smoothing_factor=0.1,
            optim="adafactor",
            lr_scheduler_type="reduce_lr_on_plateau",
            lr_scheduler_kwargs={"patience": 0, "threshold": 0.9},
            eval_strategy="steps",
            eval_steps=1,
            accelerator_config={"dispatch_batches": False},
        )

    patched, stock = trained_twice(script, patch, cores)
    assert patched.optimizer.param_groups[0]["lr"] < 1e-3
    assert_alike(patched, stock, but=["epoch"])


@pytest.mark.slow
def test_neftune_s_noise_is_scaled_by_the_collator_s_length(patch, capsys):
    class Measuring(transformers.Trainer):
        def compute_loss(self, model, inputs, **more):
            embed, mask = model.get_input_embeddings(), inputs["attention_mask"]
            noise = embed(inputs["input_ids"]) - embed.weight[inputs["input_ids"]]
            power = (noise.square().sum(-1) * mask).sum() / mask.sum()
            self.log({"alpha": (3 * power * mask.any(0).sum()).sqrt().item()})
            return super().compute_loss(model, inputs, **more)

    patch()
    trainer = classifying("patched", 4, Measuring, 48, neftune_noise_alpha=5, num_train_epochs=1)
    trainer.train()
    alphas = [line["alpha"] for line in trainer.state.log_history[:-1]]
    assert alphas == pytest.approx([5] * len(alphas), rel=0.08)
    assert "Batches are padded" in capsys.readouterr().out
    assert_replayed()


def saved_llama():
    hf_cases.causal_model("llama").save_pretrained("llama")
    tokenizer().save_pretrained("llama")
    return "llama"


def texts(count, seed, *names):
    columns = {name: hf_cases.sentences(count, 6, seed + i) for i, name in enumerate(names)}
    return datasets.Dataset.from_dict({k: [f"{t} " for t in v] for k, v in columns.items()})


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


TRL_ARGUMENTS = ARGUMENTS | {"bf16": False, "num_train_epochs": 1, "eval_strategy": "epoch"}
TRL_ARGUMENTS |= {"per_device_eval_batch_size": 4}


@pytest.mark.parametrize(
    "more",
    [
        {},
        pytest.param({"gradient_accumulation_steps": 2, "lora": True}, marks=pytest.mark.slow),
        pytest.param({"packing": True, "max_length": 16}, marks=pytest.mark.slow),
    ],
    ids=["plain", "lora", "packed"],
)
def test_sft(patch, cores, more, capsys):
    model, more = saved_llama(), dict(more)
    adapter = more.pop("lora", False)

    def script(folder, batch_size):
        return trl.SFTTrainer(
            model,
            trl.SFTConfig(folder, per_device_train_batch_size=batch_size, **TRL_ARGUMENTS | more),
            train_dataset=texts(32, 0, "prompt", "completion"),
            eval_dataset=texts(8, 5, "prompt", "completion"),
            peft_config=lora() if adapter else None,
        )

    patched, stock = trained_twice(script, patch, cores)
    # Under accumulation these two are means over a step's tokens, and not over its rounds.
    assert_alike(patched, stock, but=("entropy", "mean_token_accuracy") if adapter else ())
    assert_replayed()
    assert restarts(capsys) == []
    saved = f"patched/checkpoint-{stock.state.global_step}"
    loaded = transformers.AutoModelForCausalLM.from_pretrained(saved)
    ids = torch.tensor([[3, 4, 5]])
    torch.testing.assert_close(loaded(ids).logits, stock.model(ids).logits, rtol=0, atol=2e-4)


@pytest.mark.slow
def test_sft_in_its_default_bf16_with_noise_on_a_model_that_is_stored_so(patch):
    patch(cores=1)
    model, untrained = (hf_cases.causal_model("llama").bfloat16() for _ in range(2))
    config = trl.SFTConfig("patched", max_steps=3, neftune_noise_alpha=0.01, **ARGUMENTS)
    data = texts(8, 0, "text")
    trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer())
    trainer.train()
    first, _, last = (line["loss"] for line in trainer.state.log_history[:3])
    assert last < first
    assert trainer.model.dtype == torch.bfloat16
    assert not trainer.model.lm_head.weight.equal(untrained.lm_head.weight)
    assert "precision: bf16" in Path("patched/_xlatrain/recipe.yaml").read_text()
    assert_replayed()


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [False, True], ids=["synced reference", "lora"])
def test_dpo(patch, cores, adapter, capsys):
    model = saved_llama()
    more = {} if adapter else {"sync_ref_model": True, "ref_model_sync_steps": 2}

    def script(folder, batch_size):
        return trl.DPOTrainer(
            model,
            args=trl.DPOConfig(
                folder, per_device_train_batch_size=batch_size, **TRL_ARGUMENTS | more
            ),
            train_dataset=texts(32, 0, "prompt", "chosen", "rejected"),
            eval_dataset=texts(8, 5, "prompt", "chosen", "rejected"),
            peft_config=lora() if adapter else None,
        )

    # While the model is its reference, rounding decides which answer it prefers.
    assert_alike(*trained_twice(script, patch, cores), but=["rewards/accuracies"])
    assert restarts(capsys) == []
    assert_replayed()


@pytest.mark.slow
def test_fsdp_shards_the_script_s_model(sharded):
    def script(folder, batch_size):
        return classifying(folder, batch_size, examples=19, max_steps=4, eval_strategy="epoch")

    def patch():
        xlatrain.patch_transformers(**sharded | {"cores": 2})

    assert_alike(*trained_twice(script, patch, cores=2))
