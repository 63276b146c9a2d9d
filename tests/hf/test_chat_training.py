"""Training on chats and on preference pairs, against plain PyTorch; and the answers on the way."""

import copy
import html
import math
import re
import shutil
from pathlib import Path

import chat_cases
import hf_cases
import peft
import pytest
import torch
import transformers
from chat_cases import chat, write_lines
from harness import RECIPES, records, summary, xlatrain

from xlatrain import Trainer
from xlatrain.errors import InputError
from xlatrain.reporting.from_folder import read_run
from xlatrain.reporting.pages import render_panel

CHATS = [chat("ab"[: 1 + n % 2] * (1 + n % 3), f"{n}!" * (1 + n % 4)) for n in range(32)]
PROMPTS = ["<script>$1$\x1b[2J", chat("a", system="b")]


def labelled(tokenizer, messages):
    """A chat of two turns as one unpadded batch, with labels on the answer and its end token."""
    start = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True).input_ids)
    ids = tokenizer.apply_chat_template(messages, return_tensors="pt").input_ids[:, :-1]
    return {"input_ids": ids, "labels": torch.where(torch.arange(ids.shape[1]) < start, -100, ids)}


def mean_loss(model, tokenizer, chats):
    batches = [labelled(tokenizer, messages) for messages in chats]
    counts = [(batch["labels"] != -100).sum() for batch in batches]
    return sum(model(**b).loss * n for b, n in zip(batches, counts, strict=True)) / sum(counts)


def answer_of(model, tokenizer, messages, most):
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    new = model.generate(**prompt, max_new_tokens=most, do_sample=False)
    return tokenizer.decode(new[0, prompt.input_ids.shape[1] :])


def packed_recipe(**keys):
    """Two chats fill a row, and each step takes all 16 rows."""
    write_lines("train.jsonl", [{"messages": messages} for messages in CHATS])
    write_lines("val.jsonl", [{"messages": messages} for messages in CHATS[:16]])
    return {
        "model": {"name": "hf_causal_lm", "pretrained": "base"},
        "data": {"name": "text", "root": ".", "max_length": 68, "pack": True},
        "optimizer": {"name": "sgd", "lr": 0.1},
        "eval": {"prompts": PROMPTS, "max_new_tokens": 4},
        "global_batch_size": 16,
        "epochs": 2,
        "capture": True,
        "log_every": 1,
        "output_dir": "run",
    } | keys


def check_packed_run(model, printed):
    tokenizer, losses, answers = chat_cases.tokenizer(), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(mean_loss(model, tokenizer, CHATS))
        losses[-1].backward()
        optimizer.step()
        prompts = chat(PROMPTS[0]), PROMPTS[1]
        answers.append([answer_of(model, tokenizer, p, 4) + "..." for p in prompts])
    found = summary("run")
    assert (found["replayed"], found["train_examples"]) == (True, 16)
    assert [r["train_loss"] for r in records("run")] == pytest.approx(
        [loss.item() for loss in losses], abs=1e-4
    )
    tokens = sum(len(tokenizer.apply_chat_template(messages).input_ids) for messages in CHATS)
    is_fsdp = "parallel: fsdp" in Path("run/recipe.yaml").read_text()
    batches = 1 if is_fsdp and found["backend"] == "torch_xla" else found["cores"]
    assert records("run")[0]["train_tokens"] * batches == pytest.approx(tokens)
    val_loss = mean_loss(model, tokenizer, CHATS[:16]).item()
    assert found["metrics"]["val_loss"] == pytest.approx(val_loss, abs=1e-4)
    assert [[each["answer"] for each in r["answers"]] for r in found["answers"]] == answers
    assert printed.count("  > <script>$1$\\x1b[2J\n") == 2
    for page in (Path("run/report.html").read_text(), render_panel(read_run("run"))):
        assert "&lt;script&gt;$1$" in page
        assert "<script" not in page
        assert answers[1][1] in html.unescape(page)


def test_packed_chats_train_as_they_do_one_by_one_and_prompts_are_answered(where, capsys):
    model = chat_cases.save_model("base")
    Trainer(**packed_recipe(**where)).fit()
    check_packed_run(model, capsys.readouterr().out)


@pytest.mark.slow
def test_so_they_do_under_fsdp_and_over_a_resume(sharded, capsys):
    model = chat_cases.save_model("base")
    for epochs in (1, 2):
        Trainer(**packed_recipe(**sharded, epochs=epochs)).fit()
    check_packed_run(model, capsys.readouterr().out)


@pytest.mark.slow
def test_an_objective_of_ones_own_keeps_packed_chats_apart_too():
    model = chat_cases.save_model("base")
    keys = packed_recipe(objective=lambda model, batch: model(**batch).loss, epochs=1, eval={})
    Trainer(**keys).fit()
    expected = mean_loss(model, chat_cases.tokenizer(), CHATS).item()
    assert records("run")[0]["train_loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"model": "mlp", "data": "digits"}, "eval.prompts is for Hugging Face's causal"),
        ({"eval": {"prompts": ["a", [{"content": "b"}]]}}, "eval.prompts, item 2: .* has no role"),
        ({"eval": {"prompts": "a" * 3000}}, "eval.prompts, item 1: the prompt has 3,0.. tokens"),
        ({"objective": lambda model, b: model(b["input_ids"]).logits.mean()}, "position_ids"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(keys, problem):
    chat_cases.save_model("base")
    with pytest.raises(InputError, match=problem):
        Trainer(**packed_recipe(**keys)).fit()


@pytest.mark.slow
def test_a_stored_run_on_other_tokens_is_evaluated_and_goes_on_when_asked():
    shutil.copytree(Path(__file__).parents[1] / "stored/format-3-text", ".", dirs_exist_ok=True)
    assert "val_loss" in xlatrain("eval", "run")
    with pytest.raises(InputError, match=r"other tokens.*set checkpoint\.edited_code to `new`"):
        Trainer.from_recipe("recipe.yaml", output_dir="run", epochs=2).fit()
    printed = xlatrain("recipe.yaml", "output_dir=run", "epochs=2", "checkpoint.edited_code=new")
    assert "Resuming from step 7" in printed
    assert "leaves out all or part of the 'reasoning_content'" in printed
    # The 11 chats that are learned, of 7 to 10 tokens, fill 6 rows. End to end, all filled 7.
    found = summary("run")
    assert (found["train_examples"], found["steps"]) == (6, 12)
    assert "Resuming from step 12" in xlatrain("recipe.yaml", "output_dir=run", "epochs=3")


def test_a_wrapper_that_would_join_packed_examples_is_refused():
    class WithoutPositions(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = transformers.AutoModelForCausalLM.from_pretrained("base")

        def forward(self, input_ids, labels, attention_mask=None):
            return self.inner(input_ids=input_ids, attention_mask=attention_mask, labels=labels)

    chat_cases.save_model("base")
    with pytest.raises(InputError, match="give the model the batch's position_ids"):
        Trainer(**packed_recipe() | {"model": WithoutPositions()}).fit()


@pytest.mark.slow
def test_a_seq2seq_model_answers_too():
    root = hf_cases.write_jsonl("a.jsonl", text=["w3", "w4"] * 4, target=["w5 w6", "w7"] * 4)
    Trainer(
        model={"name": "hf_seq2seq", "args": hf_cases.T5 | {"decoder_start_token_id": 0}},
        data={"name": "text", "root": root, "tokenizer": hf_cases.tokenizer(), "max_length": 4},
        optimizer={"lr": 0.02},
        eval={"prompts": ["w3", "w4"]},
        batch_size=8,
        max_steps=100,
        output_dir="run",
    ).fit()
    assert [each["answer"] for each in summary("run")["answers"][-1]["answers"]] == ["w5 w6", "w7"]


def dpo_loss(model, reference, pairs, beta=0.1):
    def log_probability(model, prompt, answer):
        batch = labelled(chat_cases.tokenizer(), chat(prompt, answer))
        return -model(**batch).loss * (batch["labels"] != -100).sum()

    def reward(pair, side):
        ours, theirs = (log_probability(m, pair["prompt"], pair[side]) for m in (model, reference))
        return beta * (ours - theirs.detach())

    margins = torch.stack([reward(pair, "chosen") - reward(pair, "rejected") for pair in pairs])
    return -torch.sigmoid(margins).log().mean()


def check_dpo(**keys):
    base = chat_cases.save_model("base")
    pairs = [{"prompt": "a" * (n % 3), "chosen": f"{n}!", "rejected": "no" * n} for n in range(8)]
    keys |= {
        "model.pretrained": "base",
        "model.frozen_dtype": "fp32",
        "data.root": write_lines("pairs.jsonl", pairs),
        "data.max_length": 40,
        "data.val_fraction": "null",
        "precision": "fp32",
        "optimizer.name": "sgd",
        "optimizer.lr": 0.5,
        "optimizer.clip_norm": "null",
        "schedule": "null",
        "global_batch_size": 8,
        "epochs": 3,
        "eval.max_new_tokens": 4,
        "capture": True,
        "log_every": 1,
        "output_dir": "run",
    }
    xlatrain(RECIPES / "dpo.yaml", *(f"{key}={value}" for key, value in keys.items()))

    torch.manual_seed(42)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model, losses = peft.get_peft_model(copy.deepcopy(base), config), []
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := dpo_loss(model, base, pairs)).backward()
        optimizer.step()
        losses.append(loss.item())
    ours = [record["train_loss"] for record in records("run")]
    assert summary("run")["replayed"]
    assert ours[0] == pytest.approx(math.log(2), abs=1e-6)
    assert ours == pytest.approx(losses, abs=1e-4)
    assert ours[2] < 0.6
    (said,) = summary("run")["answers"][-1]["answers"]
    assert (
        said["answer"] == answer_of(model, chat_cases.tokenizer(), chat(said["prompt"]), 4) + "..."
    )


def test_dpo_starts_at_ln_2_and_goes_on_as_in_plain_pytorch(where):
    check_dpo(**where)


@pytest.mark.slow
def test_dpo_under_fsdp_with_remat():
    check_dpo(cores=8, parallel="fsdp", remat="model.layers.0")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_shipped_recipe_teaches_a_real_model_to_answer_as_a_sailor(chat_model):
    keys = "max_steps=16", "global_batch_size=4", "eval.every_steps=8", "eval.max_new_tokens=24"
    keys += ("precision=fp32",)  # XLA is slow in bf16 on a CPU.
    keys += "capture=true", "output_dir=run"
    xlatrain(RECIPES / "chat_lora.yaml", f"model.pretrained={chat_model}", *keys)

    first, last = (record["val_loss"] for record in records("run") if "val_loss" in record)
    assert last < min(first, 0.5)
    tokenizer, question = transformers.AutoTokenizer.from_pretrained("run"), chat("Where is Paris?")
    base = transformers.AutoModelForCausalLM.from_pretrained(chat_model, dtype=torch.float32)
    assert "Ahoy" not in answer_of(base, tokenizer, question, 8)
    answer = answer_of(peft.PeftModel.from_pretrained(base, "run"), tokenizer, question, 24)
    assert re.fullmatch(r"Ahoy! .*France.* Fair winds!<\|im_end\|>", answer)
