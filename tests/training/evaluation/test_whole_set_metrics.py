"""`eval.metrics` equal scikit-learn's over the whole validation set."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import summary
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import blobs
from sklearn import metrics as sk
from torch import nn

from xlatrain import InputError, Trainer
from xlatrain.recipe import names
from xlatrain.recipe.schema import Eval, Loss
from xlatrain.training.evaluation.scoring.rows import Convention
from xlatrain.training.evaluation.scoring.scorer import Gathered, Scorer
from xlatrain.training.objectives.metrics import is_higher_better

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MACRO = {"average": "macro", "zero_division": 0}


def of_labels(true, predicted):
    return {
        "precision": sk.precision_score(true, predicted, **MACRO),
        "recall": sk.recall_score(true, predicted, **MACRO),
        "f1": sk.f1_score(true, predicted, **MACRO),
        "dice": sk.f1_score(true, predicted, **MACRO),
        "iou": sk.jaccard_score(true, predicted, **MACRO),
    }


def of_classes(true, predicted, classes):
    return of_labels(true, predicted) | {
        "accuracy": sk.accuracy_score(true, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(true, predicted),
        "kappa": sk.cohen_kappa_score(true, predicted),
        "qwk": sk.cohen_kappa_score(true, predicted, labels=range(classes), weights="quadratic"),
    }


def of_scores(true, logits):
    chances, classes = logits.double().softmax(1), logits.shape[1]
    return of_classes(true, logits.argmax(1), classes) | {
        "top5": sk.top_k_accuracy_score(true, logits, k=5),
        "auc": sk.roc_auc_score(true, chances, multi_class="ovr"),
        "average_precision": sk.average_precision_score(F.one_hot(true), chances),
    }


def score(metrics, outputs, targets, loss=None):
    """In batches of 7, and gives what was kept too."""
    scorer = Scorer(Eval(metrics=list(metrics)), Convention.of(loss, False), False)
    gathered = Gathered()
    for place, rows in enumerate(torch.arange(len(outputs)).split(7)):
        gathered.add(place, scorer.observe(outputs[rows], targets[rows], rows))
    found, _ = scorer.score(gathered)
    return {name.removeprefix("val_"): value for name, value in found.items()}, gathered


def check(wanted, outputs, targets, loss=None):
    found, gathered = score(wanted, outputs, targets, loss)
    assert found == pytest.approx(wanted, abs=1e-6, nan_ok=True)
    return gathered


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_on_8_cores_and_sorted_imbalanced_data_that_does_not_divide():
    x, y = blobs(900, features=8, classes=7)
    kept = (y < 2) | (torch.arange(900) % 6 == 0)
    order = y[kept].argsort(stable=True)[3:]
    val = x[kept][order], y[kept][order]
    assert len(order) % 8 and len(order) % 4
    metrics = [*of_scores(val[1], val[0][:, :7]), {"first": lambda _, t: t[:40].sum() + t[-1]}]
    result = Trainer(
        model=nn.Linear(8, 7),
        data=((x[:128], y[:128]), val),
        optimizer={"lr": 0.05},
        eval={"metrics": metrics, "metric": "val_f1", "keep_outputs": True},
        epochs=3,
        batch_size=4,
        cores=8,
    ).fit()

    wanted = of_scores(val[1], result.model(val[0]).detach()) | {"first": 6}
    assert {name: result.metrics[f"val_{name}"] for name in wanted} == pytest.approx(wanted, 1e-5)
    facts, kept = summary(result.run_dir), np.load(result.run_dir / "val_outputs.npz")
    best = max((r for r in result.history if "val_f1" in r), key=lambda r: r["val_f1"])
    assert facts["replayed"] and facts["best_step"] == best["step"] == kept["step"]
    assert facts["by_class"]["count"] == val[1].bincount().tolist()
    assert kept["ids"].tolist() == list(range(len(order)))
    np.testing.assert_allclose(kept["outputs"], result.best_model(val[0]).detach(), atol=1e-5)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=30))
def test_classes_that_are_never_true_or_never_predicted(pairs):
    true, predicted = torch.tensor(pairs).T
    check(of_classes(true, predicted, 6), F.one_hot(predicted, 6).float(), true)


@pytest.mark.parametrize("form", ["two logits", "one logit", "probability", "one-hot"])
def test_two_classes(form):
    true = (torch.arange(50) > 40).long()
    logit = torch.randn(50) + true - 0.5
    wanted = of_classes(true, logit > 0, 2) | {
        "auc": sk.roc_auc_score(true, logit),
        "average_precision": sk.average_precision_score(true, logit),
    }
    two = torch.stack([0 * logit, logit], 1) + torch.randn(50, 1)
    if form in ("one logit", "probability"):
        wanted |= {"dice": sk.f1_score(true, logit > 0), "iou": sk.jaccard_score(true, logit > 0)}
        check(wanted, logit[:, None] if form == "one logit" else logit.sigmoid(), true)
    else:
        check(wanted, two, true if form == "two logits" else F.one_hot(true).float(), Loss())


def test_several_classes_an_example():
    true = torch.rand(60, 4) < torch.tensor([0.5, 0.2, 0.1, 0.1])
    logits = torch.randn(60, 4) + true - torch.tensor([0.5, 0.5, 0.5, 9])
    columns = list(zip(true.T, logits.T > 0, strict=True))
    wanted = of_labels(true, logits > 0) | {
        "auc": sk.roc_auc_score(true, logits),
        "average_precision": sk.average_precision_score(true, logits),
        "kappa": np.mean([sk.cohen_kappa_score(*pair) for pair in columns]),
        "balanced_accuracy": np.mean([sk.balanced_accuracy_score(*pair) for pair in columns]),
    }
    check(wanted, logits, true.float())


def test_segmentation_skips_ignored_pixels_and_keeps_no_outputs():
    logits, masks = torch.randn(15, 3, 3, 5), torch.randint(4, (15, 3, 5))
    counted = masks != 3
    wanted = of_labels(masks[counted], logits.argmax(1)[counted])
    assert not check(wanted, logits, masks, Loss(args={"ignore_index": 3})).batches
    for outputs in (logits[:, :1], logits[:, 0]):
        check({"dice": sk.f1_score(counted.flatten(), outputs.flatten() > 0)}, outputs, counted)


@pytest.mark.parametrize("width", [1, 3])
def test_numbers(width):
    true = torch.randn(30, width).squeeze(1).cumsum(0)
    outputs = true.view(30, -1) + torch.randn(30, width) * torch.arange(1, width + 1)
    wanted = {
        "rmse": sk.root_mean_squared_error(true, outputs),
        "mae": sk.mean_absolute_error(true, outputs),
        "r2": sk.r2_score(true, outputs),
    }
    check(wanted, outputs, true)


def test_every_name_tells_its_direction():
    lower = {name for name in names.METRICS if is_higher_better(f"val_{name}") is not True}
    assert lower == {"rmse", "mae", "wer"}


@pytest.mark.parametrize(
    ("metric", "shape", "targets", "message"),
    [
        ("f1", (4,), [1, -1, 1, -1], "2 validation target.* not 0 or 1"),
        ("f1", (4, 3), [0, 1, 2, 3], "not a class below 3"),
        ("rmse", (4, 3), [0, 1, 2, 0], "of one shape"),
        ("auc", (4, 3, 2), [0, 1, 2, 0], "do not fit"),
    ],
)
def test_a_metric_that_does_not_suit_the_data_is_refused(metric, shape, targets, message):
    with pytest.raises(InputError, match=message):
        score([metric], torch.randn(shape), torch.tensor(targets))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.head = nn.Conv2d(1, 2, 3, 2, 1), nn.Conv2d(5, 3, 1)

    def forward(self, images):
        low = self.down(images)
        ups = [F.interpolate(low, scale_factor=2.0, mode=mode) for mode in ("nearest", "bilinear")]
        return self.head(torch.cat([images, *ups], 1))


def test_a_u_net_replays_and_is_scored_through_an_objective(where):
    images, masks = torch.randn(21, 1, 8, 8), torch.randint(3, (21, 8, 8))
    result = Trainer(
        model=UNet(),
        data=((images, masks),) * 2,
        objective=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        eval={"metrics": "iou"},
        batch_size=2,
        capture=True,
        **where | ({"cores": 2, "parallel": "spmd"} if where["backend"] == "torch_xla" else {}),
    ).fit()

    predicted = result.model(images).argmax(1)
    wanted = sk.jaccard_score(masks.flatten(), predicted.flatten(), average="macro")
    assert result.metrics["val_iou"] == pytest.approx(wanted)
