"""From train.csv to submission.csv."""

import csv
import json
import shutil
from pathlib import Path

import hf_cases
import numpy as np
import pytest
import torch
from datafiles import write_competition
from harness import RECIPES, summary, xlatrain

from xlatrain import InputError, Trainer
from xlatrain.reporting.predictions import Labelling, write_table


def table(path):
    with Path(path).open(newline="") as file:
        return list(csv.reader(file))


def test_the_competition_recipe_writes_a_submission():
    truth = write_competition("input", train=60, test=7, size=(8, 8))
    liar = min(truth)
    wrong = "dog" if truth[liar] != "dog" else "cat"
    labels = Path("input/train.csv")
    labels.write_text(labels.read_text().replace(f"{liar},{truth[liar]}", f"{liar},{wrong}"))
    keys = "model=mlp", "data.image_size=8", "data.folds=2", "global_batch_size=6"
    more = "data.erase=0.1", "data.cutmix=0.1", "data.sample_weights=balanced", "capture=true"
    for fold in "01":
        run = f"data.fold={fold}", f"output_dir=fold{fold}"
        xlatrain(RECIPES / "competition.yaml", *keys, *more, "eval.metric=val_loss", *run)
    scores = json.loads(xlatrain("eval", "fold1", "--checkpoint", "best").splitlines()[-1])
    shutil.rmtree("input/train")
    options = "--with", "fold1", "--passes", 2, "--probabilities", "--output", "out.csv"
    printed = xlatrain("predict", "fold0", "input/test", *options)

    for fold in "fold0", "fold1":
        assert f"step {summary(fold)['best_step']} of {Path(fold).absolute()}" in printed

    header, *rows = table("out.csv")
    assert header == ["image", "animal", "cat", "dog", "fox"]
    assert [tuple(row[:2]) for row in rows] == sorted(i for i in truth.items() if i[0][0] == "t")
    assert [sum(map(float, row[2:])) for row in rows] == pytest.approx([1] * 7)
    kept = [np.load(f"fold{fold}/val_outputs.npz") for fold in "01"]
    assert sorted([*kept[0]["ids"], *kept[1]["ids"]]) == sorted(n for n in truth if n[0] != "t")
    right = kept[1]["outputs"].argmax(1) == kept[1]["targets"]
    assert scores["val_accuracy"] == pytest.approx(right.mean())
    run = "fold0" if liar in kept[0]["ids"] else "fold1"
    assert summary(run)["worst"][0]["id"] == liar
    report = Path(run, "report.html").read_text()
    assert f"<b>{wrong}</b> taken for <b>{truth[liar]}</b><br>" in report and "By class" in report


def test_a_file_of_text_is_labelled_as_transformers_labels_it():
    texts, tokenizer = hf_cases.sentences(24, 6, seed=0), hf_cases.tokenizer()
    tokenizer.save_pretrained("tokenizer")
    hf_cases.write_jsonl("train.jsonl", text=texts, label=["no"] * 18 + ["yes"] * 6)
    data = {"name": "text", "root": "train.jsonl", "tokenizer": "tokenizer", "max_length": 8}
    result = Trainer(
        model={"name": "hf_classifier", "args": hf_cases.BERT | {"initializer_range": 0.5}},
        data=data | {"folds": 3, "sample_weights": "balanced"},
        eval={"metrics": "auc"},
        batch_size=8,
        output_dir="run",
    ).fit()
    Path("test.csv").write_text("Id;text\n" + "".join(f"0{i};{texts[i]}\n" for i in range(5)))
    xlatrain("predict", "run", "test.csv", "--probabilities")

    assert summary("run")["by_class"]["count"] == [6, 2]
    logits = result.model(**tokenizer(texts[:5], padding=True, return_tensors="pt")).logits
    _, *rows = table("predictions.csv")
    labels = [[f"0{i}", result.classes[label]] for i, label in enumerate(logits.argmax(1))]
    assert [row[:2] for row in rows] == labels
    assert [float(row[3]) for row in rows] == pytest.approx(logits.softmax(1)[:, 1].tolist(), 1e-3)


@pytest.mark.parametrize(
    ("labelling", "outputs", "wanted"),
    [
        (Labelling("class"), [[0, 1], [1, 0]], "id,label a,1 b,0"),
        (Labelling("classes", ["p", "q"], ["n", "tags"]), [[1, -1], [-1, -1]], "n,tags a,p b,"),
        (Labelling("classes", ["p", "q"], ["n", "p", "q"]), [[1, 1], [-1, 1]], "n,p,q a,1,1 b,0,1"),
        (Labelling("classes", ["ill"], ["n", "ill"]), [[1], [-1]], "n,ill a,1 b,0"),
        (Labelling("classes", ["cat", "dog"]), [1, -1], "id,label a,dog b,cat"),
        (Labelling("number", ["age"], ["n", "age"]), [[0.1], [-2]], "n,age a,0.1 b,-2.0"),
    ],
)
def test_labels_are_written_in_the_form_that_they_were_read(labelling, outputs, wanted):
    values = labelling.values(torch.tensor(outputs))
    write_table(Path("out.csv"), labelling.table(["a", "b"], values, False), pytest.fail)
    assert Path("out.csv").read_text().split() == wanted.split()


def test_text_stays_text_in_a_spreadsheet():
    notices = []
    formulas = ["=1+1", "=a", "@SUM(A1)", "-2+cmd|'/c calc'!A0", " +b", "\ta", "-a\n"]
    harmless = ["-0Xq3_Zk", "+1", "@home", "-1e5", "-é.jpg", "-1", "007", 'a,"b']
    write_table(Path("out.csv"), [formulas, harmless], notices.append)
    assert table("out.csv") == [[f"'{text}" for text in formulas], harmless]
    assert "7 cell(s)" in notices[0]


def test_a_failure_leaves_the_earlier_table():
    Path("out.csv").write_text("earlier")
    with pytest.raises(InputError, match="no probabilities"):
        write_table(Path("out.csv"), Labelling("number").table(["a"], np.ones((1, 1)), True), print)
    assert Path("out.csv").read_text() == "earlier"
