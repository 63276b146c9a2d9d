"""A run's answers and their scores, against transformers' `generate` and the metrics' libraries."""

import csv
import html
import json
import shutil
from pathlib import Path
from statistics import fmean

import hf_cases
import jiwer
import numpy as np
import peft
import pytest
import sacrebleu
import torch
import transformers
from harness import RECIPES, records, summary, xlatrain
from hf_cases import END, ids, sentences, write_jsonl
from rouge_score.rouge_scorer import RougeScorer

from xlatrain import Trainer
from xlatrain.backends import load_backend
from xlatrain.errors import InputError

METRICS = ["exact_match", "rouge", "bleu", "wer"]
# Too few for each core to get the same number, and one is long enough for a program of its own.
PROMPTS = [*sentences(18, 6, seed=1), "<b> " + "w5 " * 40]
NEW = 6


def answers_of(model, prompts, most=NEW):
    """One at a time, by transformers."""
    is_seq2seq = model.config.is_encoder_decoder
    tokenizer, answers = hf_cases.tokenizer(ends=is_seq2seq), []
    for prompt in prompts:
        given = tokenizer(prompt, return_tensors="pt").input_ids
        mask = torch.ones_like(given)
        (row,) = model.generate(input_ids=given, attention_mask=mask, max_new_tokens=most)
        new = row[0 if is_seq2seq else given.shape[1] :]
        answers.append(tokenizer.decode(new, skip_special_tokens=True))
    return answers


def scores_of(answers, references):
    pairs = list(zip(answers, references, strict=True))
    rouge = [RougeScorer(["rouge1", "rouge2", "rougeL"]).score(r, a) for a, r in pairs]
    scores = {f"val_{kind}": fmean(row[kind].fmeasure for row in rouge) for kind in rouge[0]}
    return scores | {
        "val_rouge": scores["val_rougeL"],
        "val_exact_match": fmean(a == r for a, r in pairs),
        "val_bleu": sacrebleu.corpus_bleu(answers, [references]).score,
        "val_wer": jiwer.wer(references, answers),
    }


def assert_scores(metrics, answers, references):
    expected = scores_of(answers, references)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def llama_recipe(backend="torch_xla", **keys):
    """The references are the untrained model's answers, so training makes the scores worse."""
    model = hf_cases.causal_model("llama")
    model.save_pretrained("base")
    hf_cases.tokenizer(ends=False).save_pretrained("base")
    references = [answer or "w3" for answer in answers_of(model, PROMPTS)]
    Path("data").mkdir()
    write_jsonl("data/train.jsonl", prompt=sentences(16, 4, 2), completion=sentences(16, 3, 3))
    write_jsonl("data/val.jsonl", prompt=PROMPTS, completion=references)

    def own(predictions, references):
        compiles = load_backend(backend).compiles()[0]
        return {"compiles": compiles, "first": len(predictions[0]) - len(references[0])}

    evaluation = {"generate": {"max_new_tokens": NEW}, "metrics": [*METRICS, own]}
    return references, {
        "model": {"name": "hf_causal_lm", "pretrained": "base"},
        "data": {"name": "text", "root": "data", "max_length": 8},
        "optimizer": {"name": "sgd", "lr": 0.02},
        "eval": evaluation | {"metric": "val_wer", "keep_outputs": True},
        "global_batch_size": 16,
        "epochs": 3,
        "backend": backend,
        "output_dir": "run",
    } | keys


def check_llama_run(model, references):
    answers, found = answers_of(model, PROMPTS), summary("run")
    assert_scores(found["metrics"], answers, references)
    assert 0 < found["metrics"]["val_exact_match"] < 1
    assert found["metrics"]["val_first"] == len(answers[0]) - len(references[0])
    rounds = [record for record in records("run") if "val_wer" in record]
    assert len({record["val_wer"] for record in rounds}) > 1
    assert len({record["val_compiles"] for record in rounds}) == 1
    best = min(rounds, key=lambda record: record["val_wer"])
    assert found["best_step"] == best["step"]
    with np.load("run/val_outputs.npz") as kept:
        assert_scores(best, kept["predictions"].tolist(), kept["references"].tolist())
    first = {"prompt": PROMPTS[0], "answer": answers[0], "reference": references[0]}
    assert found["val_answers"][0] == first
    assert f">{answers[0]}</td>" in html.unescape(Path("run/report.html").read_text())
    return answers


def test_scores_equal_the_libraries_and_the_command_answers_without_the_data(where):
    references, recipe = llama_recipe(**where)
    Trainer(**recipe).fit()
    answers = check_llama_run(transformers.AutoModelForCausalLM.from_pretrained("run"), references)

    shutil.rmtree("data")
    with Path("in.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["ID", "Prompt"], *([f"={n}", p] for n, p in enumerate(PROMPTS))]
        )
    options = "--output", "out.csv", "--checkpoint", "last", "--max-new-tokens", NEW
    xlatrain("generate", "run", "in.csv", "cores=1", *options)
    with Path("out.csv").open(newline="") as file:
        rows = [list(row.values()) for row in csv.DictReader(file)]
    assert rows == [[f"'={n}", *pair] for n, pair in enumerate(zip(PROMPTS, answers, strict=True))]


@pytest.mark.slow
def test_so_they_do_under_fsdp_with_an_averaged_adapter(sharded):
    references, recipe = llama_recipe(**sharded)
    recipe["model"] |= {"lora": True, "frozen_dtype": "fp32"}
    recipe["optimizer"] |= {"lr": 0.05, "ema": {"decay": 0.5}}
    Trainer(**recipe).fit()
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    check_llama_run(peft.PeftModel.from_pretrained(base, "run"), references)


@pytest.mark.slow
def test_samples_follow_the_seed_on_any_cores_and_bad_input_is_refused():
    _, recipe = llama_recipe(eval={}, epochs=1)
    Trainer(**recipe).fit()

    def sample(batch_size, **keys):
        settings = {"max_new_tokens": NEW, "temperature": 2, "batch_size": batch_size}
        return Trainer.load("run", **keys).generate(PROMPTS[:3], num_return_sequences=2, **settings)

    drawn = sample(4, cores=1)
    assert [len(set(answers)) for answers in drawn] == [2, 2, 2]
    assert drawn == sample(1, cores=2) != sample(4, cores=1, seed=1)
    Path("in.jsonl").write_text('{"prompt": "w3"}\n\n{"prompt": ""}\n')
    assert "line 3: the prompt is empty" in xlatrain("generate", "run", "in.jsonl", status=2)
    assert not Path("answers.jsonl").exists()
    section = {"generate": {"args": {"num_beams": 2}}}
    with pytest.raises(InputError, match="does not support num_beams"):
        Trainer(**recipe | {"eval": section, "output_dir": "other"}).fit()


def save_t5(**sizes):
    torch.manual_seed(0)
    config = hf_cases.config(hf_cases.T5, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained("base")
    hf_cases.tokenizer().save_pretrained("base")


@pytest.mark.slow
def test_the_t5_recipe_reports_rouge_and_so_does_eval():
    save_t5()
    texts, targets = sentences(13, 7, seed=1), [f"w7 w8 {s}" for s in sentences(13, 5, seed=2)]
    write_jsonl("train.jsonl", text=texts[:8], target=targets[:8])
    write_jsonl("val.jsonl", text=texts[8:], target=targets[8:])
    keys = "model.pretrained=base", "data.root=.", "data.max_length=4", "data.max_target_length=4"
    keys += "global_batch_size=8", "epochs=30", "eval.every_steps=30", "optimizer.name=adam"
    keys += "optimizer.lr=0.02", f"eval.generate.max_new_tokens={NEW}"
    xlatrain(RECIPES / "t5_small.yaml", *keys, "output_dir=run")
    cut = [" ".join(text.split()[:3]) for text in texts[8:]]
    answers = answers_of(transformers.AutoModelForSeq2SeqLM.from_pretrained("run"), cut)
    expected = scores_of(answers, targets[8:])["val_rouge"]
    assert summary("run")["metrics"]["val_rouge"] == pytest.approx(expected)
    assert expected > 0
    printed = xlatrain("eval", "run", "cores=2", f"eval.metrics=[{','.join(METRICS)}]")
    assert_scores(json.loads(printed.splitlines()[-1]), answers, targets[8:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{}, {"backend": "torch", "parallel": "fsdp"}], ids=["plain", "fsdp"]
)
def test_a_data_set_with_a_collator_gets_token_ids_as_transformers_gives_them(keys):
    save_t5(initializer_factor=3.0)
    texts, targets = sentences(11, 7, seed=1), sentences(11, 5, seed=2)
    rows = [
        {"input_ids": [*ids(text), END], "labels": [*ids(target), END]}
        for text, target in zip(texts, targets, strict=True)
    ]
    tokenizer = hf_cases.tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer, padding="max_length", max_length=8)
    trainer = Trainer(
        model={"name": "hf_seq2seq", "pretrained": "base"},
        data={"name": (rows, rows), "collate_fn": collate},
        eval={"generate": {"max_new_tokens": NEW, "return_tensors": True}, "keep_outputs": True},
        batch_size=4,
        cores=2,
        output_dir="run",
        **keys,
    )
    model, batch = trainer.fit().model, collate(rows)
    labels = batch.pop("labels")
    expected = model.generate(**batch, max_new_tokens=NEW).tolist()
    with np.load("run/val_outputs.npz") as kept:
        assert kept["predictions"].tolist() == expected
        assert kept["references"].tolist() == labels.tolist()
    unlabelled = [{"input_ids": row["input_ids"]} for row in rows]
    assert (
        trainer.generate(unlabelled, max_new_tokens=NEW, return_tensors=True).tolist() == expected
    )
    assert trainer.generate(texts[0], max_new_tokens=NEW) == answers_of(model, texts[:1])[0]


@pytest.mark.slow
def test_whisper_is_scored_by_its_word_error_rate():
    torch.manual_seed(0)
    sizes = hf_cases.BART | {"model_type": "whisper", "num_mel_bins": 4, "init_std": 0.5}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "bos_token_id": END}
    sizes |= {"max_source_positions": 4, "max_target_positions": 16, "decoder_start_token_id": 2}
    config = hf_cases.config(sizes, begin_suppress_tokens=None, suppress_tokens=None)
    clips, labels = torch.randn(6, 4, 8), torch.randint(3, 20, (6, 3))
    labels[0, 1:] = -100
    rows = [{"input_features": c, "labels": row} for c, row in zip(clips, labels, strict=True)]
    tokenizer = hf_cases.tokenizer()
    result = Trainer(
        model=transformers.WhisperForConditionalGeneration(config),
        data={"name": (rows, rows), "tokenizer": tokenizer},
        eval={"generate": {"max_new_tokens": NEW}, "metrics": "wer"},
        batch_size=6,
        output_dir="run",
    ).fit()
    tokens = result.model.generate(clips, max_new_tokens=NEW)
    answers, references = (
        tokenizer.batch_decode(each, skip_special_tokens=True) for each in (tokens, labels.clamp(0))
    )
    assert [each["answer"] for each in summary("run")["val_answers"]] == answers
    assert result.metrics["val_wer"] == pytest.approx(jiwer.wer(references, answers))


@pytest.mark.slow
def test_a_run_that_recorded_no_prompt_format_answers_its_own_validation_file():
    shutil.copytree(Path(__file__).parents[1] / "stored/format-3-text", ".", dirs_exist_ok=True)
    printed = xlatrain("generate", "run", "chats/val.jsonl", "cores=1", "--max-new-tokens", 2)
    rows = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    chats = [
        json.loads(line)["messages"] for line in Path("chats/val.jsonl").read_text().splitlines()
    ]
    assert [row["prompt"] for row in rows] == [chat[-2]["content"] for chat in chats]
    assert "Wrote 4 answers" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"scan_layers": True, "precision": "bf16"},
        {
            "cores": 4,
            "parallel": "spmd",
            "mesh": {"model": 2},
            "sharding": {"*_proj.weight": ["model", None]},
        },
    ],
)
def test_prompts_are_answered_however_the_weights_are_held(keys):
    _, recipe = llama_recipe(epochs=1, eval={"prompts": PROMPTS[:3], "max_new_tokens": 2}, **keys)
    recipe["model"] = {"name": "hf_causal_lm", "config": "base", "args": {"num_hidden_layers": 3}}
    model = Trainer(**recipe).fit().model
    found = [each["answer"].removesuffix("...") for each in summary("run")["answers"][0]["answers"]]
    assert found == answers_of(model, PROMPTS[:3], 2)


@pytest.mark.slow
def test_a_model_that_writes_its_references_scores_1_and_follows_a_generation_config():
    save_t5()
    saved = json.loads(Path("base/tokenizer.json").read_text().replace('"w4"', '","'))
    Path("base/tokenizer.json").write_text(json.dumps(saved))
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        "base", clean_up_tokenization_spaces=True
    )
    tokenizer.save_pretrained("base")
    assert tokenizer.decode(ids("w3 w4 w5")) == "w3, w5"  # As T5's own does.
    for name in ("train.jsonl", "val.jsonl"):
        write_jsonl(name, text=["w7"] * 2, target=["w3 , w5"] * 2)
    trainer = Trainer(
        model={"name": "hf_seq2seq", "pretrained": "base"},
        data={"name": "text", "root": ".", "max_length": 8},
        optimizer={"name": "adam", "lr": 0.02},
        eval={"generate": {"max_new_tokens": NEW}, "metrics": ["exact_match"], "every_steps": 40},
        batch_size=2,
        max_steps=40,
        backend="torch",
        cores=1,
    )
    assert trainer.fit().metrics["val_exact_match"] == 1
    config = transformers.GenerationConfig(max_new_tokens=2)
    assert trainer.generate("w7", generation_config=config) == "w3 ,"
    config.update(do_sample=True, num_return_sequences=2)
    with pytest.raises(InputError, match="num_return_sequences among other settings"):
        trainer.generate("w7", generation_config=config)
