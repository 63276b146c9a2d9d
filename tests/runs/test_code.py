"""An edit that changes what the code computes is seen, and any other is not."""

import json
import runpy
import sys
from itertools import count
from pathlib import Path

import datasets
import pytest
import torch
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from xlatrain.data.fingerprint import data_code
from xlatrain.data.sources.load import load_data
from xlatrain.recipe.schema import Data
from xlatrain.runs.code.fingerprint import code_fingerprint, edits
from xlatrain.runs.code.functions import normal_form

SCRIPT = """
import functools, logging, math, time, types
import torch, torch.nn.functional as F
from torch import nn

ALPHA, CORES, DEVICE, STARTED = 0.999, 8, "xla", time.time()
WEIGHTS = torch.linspace(1, 2, 100)
SETTINGS = {"gamma": 2.0, "epochs": 3}
TERMS = {"ce": 1.0, "aux": 0.3}
ARGS = types.SimpleNamespace(margin=0.2, epochs=3)
SEEN = [time.time()]
criterion = nn.HuberLoss(delta=1.0, reduction="mean")

class CFG:
    beta, epochs = 0.5, 3

@functools.lru_cache
def scale(width): return math.sqrt(width) if width > 1 else scale(width + 1)

@torch.no_grad()
def target_of(t): return t.clamp(max=10)

class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x
    @staticmethod
    def backward(ctx, g): return -g

class Base(nn.Module):
    def forward(self, x): return x + 1

class Block(Base):
    def __init__(self):
        super().__init__()
        self.act, self.cfg, self.last, self.mode = lambda x: x * 3, CFG(), torch.rand(2), "sum"
        self.register_buffer("running", torch.rand(2))
        self.register_buffer("fixed", torch.ones(2), persistent=False)
    @property
    def gain(self): return self.cfg.beta
    def mix(self, a, b): return a - b if self.mode == "sum" else a
    def sample(self, x): return x.argmax()
    def forward(self, x):
        self.last = x = super().forward(x)
        return self.mix(self.act(x), self.running * self.fixed) * self.gain

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 2), Block())
    def forward(self, x):
        x = self.body(x.to(DEVICE))
        x = Reverse.apply(x)
        if self.training and x.sum().item() > 1e6:
            x = x / scale(4)
        return x

def make(power):
    def loss(output, target, floor=1e-6):
        error = (output - target_of(target)).abs() ** power
        SEEN.append(error)
        total = sum(weight * error for name, weight in TERMS.items()) / CORES
        total = total + criterion(output, target) * SETTINGS["gamma"] + ARGS.margin + floor
        return (ALPHA * total * WEIGHTS).mean()
    return loss

model, loss = Net(), make(2)
"""
FILES = count()


def fingerprint(script, has_source=True):
    path = Path(f"script{next(FILES)}.py").absolute()
    path.write_text(script)
    made = {"__name__": "__main__"}
    exec(compile(script, str(path) if has_source else "<stdin>", "exec"), made)
    return code_fingerprint({"model": made["model"], "loss": made["loss"]}, [made["model"]])


def changes(saved, now, excused=()):
    return edits(json.loads(json.dumps(saved, allow_nan=False)), now, excused)


def edited(old, new):
    assert old in SCRIPT
    return SCRIPT.replace(old, new)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (".mean()", ".sum()", "the code of loss"),
        ("output - target_of(target)", "target_of(target) - output", "the code of loss"),
        ("(output - t", "(output.detach() - t", "the code of loss"),
        (".abs() ** power", ".abs() * power", "the code of loss"),
        ("make(2)", "make(3)", "power: 2 -> 3"),
        ("floor=1e-6", "floor=1e-7", "a constant in loss: 1e-06 -> 1e-07"),
        ("0.999,", "0.9999,", "ALPHA: 0.999 -> 0.9999"),
        ("(1, 2, 100)", "(2, 1, 100)", "WEIGHTS"),
        ('"gamma": 2.0', '"gamma": 1.0', "SETTINGS.gamma: 2 -> 1"),
        ('"aux": 0.3', '"aux": 0.4', "TERMS['aux']: 0.3 -> 0.4"),
        ('"aux": 0.3', '"aux": 0.3, "kl": 1', "TERMS: 2 items -> 3 items"),
        ("margin=0.2", "margin=0.1", "ARGS.margin: 0.2 -> 0.1"),
        ('"mean")', '"sum")', "criterion.reduction: mean -> sum"),
        ("nn.HuberLoss(delta", "nn.SmoothL1Loss(beta", "criterion: HuberLoss -> SmoothL1Loss"),
        ("max=10", "max=20", "a constant in target_of: 10 -> 20"),
        ("@torch.no_grad()\n", "", "target_of"),
        ("math.sqrt", "math.log", "the code of scale"),
        ("scale(4)", "scale(5)", "a constant in Net.forward: 4 -> 5"),
        ("return -g", "return g", "the code of Reverse.backward"),
        ("x + 1", "x - 1", "the code of Base.forward"),
        ("x * 3", "x / 3", "the code of <lambda>"),
        ("a - b", "b - a", "the code of Block.mix"),
        ("epochs = 0.5", "epochs = 0.6", "model.body.1.cfg.beta: 0.5 -> 0.6"),
        ('(2), "sum"', '(2), "first"', "model.body.1.mode: sum -> first"),
        ("torch.ones(2)", "torch.zeros(2)", "model.body.1.fixed: 1, 1 -> 0, 0"),
        (
            "make(2)\n",
            "make(2)\nmodel.body[0].register_forward_hook(lambda m, i, o: -o)",
            "the number of hooks on modules: 0 -> 1",
        ),
    ],
)
def test_an_edit_is_named(old, new, named):
    script = edited(old, new)
    assert changes(fingerprint(SCRIPT), fingerprint(script)) == [named]
    assert changes(fingerprint(SCRIPT, False), fingerprint(script, False))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        SEEN.append", "        # A comment.\n\n        SEEN.append"),
        ("floor=1e-6):\n", 'floor: float = 1e-6) -> torch.Tensor:\n        """Docs."""\n'),
        ("error", "gap"),
        ("output", "logits"),
        ("ALPHA", "DECAY"),
        ("target_of", "clamped"),
        ("ALPHA * total", "0.999 * total"),
        (
            "x = self.body(x.to(DEVICE))\n        x = Reverse.apply(x)",
            "h = self.body(x.to(DEVICE))\n        x = Reverse.apply(h)",
        ),
        (
            "return (ALPHA * total * WEIGHTS).mean()",
            "value = ALPHA * total * WEIGHTS\n        print(value)\n        return value.mean()",
        ),
        (
            "    return x\n\ndef",
            "    if STARTED: logging.info(f'{STARTED}')\n        return x\n\ndef",
        ),
        (
            "        SEEN.append",
            "        if error.isnan().any(): raise ValueError\n        SEEN.append",
        ),
        ('"epochs": 3', '"epochs": 9'),
        ("epochs=3", "epochs=9"),
        ("0.5, 3", "0.5, 9"),
        ("x.argmax()", "x.argmin()"),
        ('"xla"', 'torch.device("cpu")'),
    ],
)
def test_what_computes_the_same_is_no_edit(old, new):
    assert not changes(fingerprint(SCRIPT), fingerprint(edited(old, new)))


def test_a_setting_that_is_moved_to_the_device_is_no_state():
    moving = edited("self.last = x =", "self.fixed = self.fixed.to(x.device); self.last = x =")
    assert changes(fingerprint(moving), fingerprint(moving.replace("torch.ones", "torch.zeros")))


def test_what_a_loss_inherits_from_a_library_is_compared():
    class Doubled(torch.nn.CrossEntropyLoss):
        def forward(self, output, target):
            return 2 * super().forward(output, target)

    first, second = (
        code_fingerprint({"loss": Doubled(torch.tensor([1.0, w]))}, []) for w in (2, 3)
    )
    assert changes(first, second) == ["loss.weight: 1, 2 -> 1, 3"]


def test_a_variable_may_follow_the_number_of_cores():
    saved, now = fingerprint(SCRIPT), fingerprint(edited("0.999, 8", "0.999, 1"))
    assert changes(saved, now) == ["CORES: 8 -> 1"]
    assert not changes(saved, now, [(8, 1)])


def test_code_without_its_source_is_compared_by_its_instructions(monkeypatch):
    saved = fingerprint(SCRIPT, has_source=False)
    assert not changes(saved, fingerprint("# A comment.\n" + edited("error", "gap"), False))
    assert not changes(saved, fingerprint(SCRIPT))
    assert changes(saved, fingerprint(edited(".mean()", ".sum()"))) == ["the code of loss"]
    monkeypatch.setattr(sys, "version_info", (3, 99))
    assert not changes(saved, fingerprint(SCRIPT, has_source=False))


def test_a_file_that_has_changed_since_it_was_loaded_is_not_believed():
    (path := Path("stale.py").absolute()).write_text("def loss(a, b): return a - b")
    loss = runpy.run_path(str(path))["loss"]
    path.write_text("def loss(a, b): return b - a")
    assert normal_form(loss.__code__)[0] is None


def test_a_fingerprint_that_another_python_and_torch_stored_holds():
    """Never regenerate it: another normal form would refuse every run that users have kept."""
    saved = json.loads((Path(__file__).parents[1] / "stored" / "code.json").read_text())
    assert not changes(saved, now := fingerprint(SCRIPT))
    assert now.keys() == saved.keys()
    assert changes(saved, fingerprint(edited("a - b", "b - a")))


def test_a_helper_that_is_imported_inside_a_function_is_followed(monkeypatch):
    def with_helper(body):
        Path("late_helpers.py").write_text(f"def gap(a, b): return {body}")
        monkeypatch.delitem(sys.modules, "late_helpers", raising=False)
        inner = "    from late_helpers import gap\n    return gap(a, b)"
        return fingerprint(f"import torch\nmodel = torch.nn.ReLU()\ndef loss(a, b):\n{inner}")

    monkeypatch.syspath_prepend(Path.cwd())
    assert changes(with_helper("a - b"), with_helper("abs(a - b)")) == ["the code of gap"]


def test_text_is_not_stored():
    script = SCRIPT.replace('(2), "sum"', '(2), "hf_Secret123"')
    assert "Secret" not in json.dumps(fingerprint(script))


EXPRESSIONS = st.recursive(
    st.sampled_from(["{0}", "{1}", "2", "0.5"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
        | inner.map("abs({})".format)
    ),
    max_leaves=4,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(EXPRESSIONS, EXPRESSIONS)
def test_functions_have_one_fingerprint_only_if_they_give_one_value(
    tmp_path_factory, first, second
):
    def made(expression, *names):
        path = tmp_path_factory.mktemp("code") / "loss.py"
        path.write_text(f"def loss({', '.join(names)}): return {expression.format(*names)}")
        loss = runpy.run_path(str(path))["loss"]
        return loss(1.37, -0.61), code_fingerprint({"loss": loss}, [])

    (value, saved), (other, now) = made(first, "a", "b"), made(second, "b", "a")
    assert changes(saved, now) or value == other
    assert not changes(saved, made(first, "output", "target")[1])


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, fold):
        self.fold = fold

    def __iter__(self):
        return (row for row in range(9) if row % 3 != self.fold)


def filtered(fold):
    rows = datasets.Dataset.from_dict({"id": range(9)}).to_iterable_dataset()
    return rows.filter(lambda row: row["id"] % 3 != fold)


def filtered_by_keyword(fold):
    rows = datasets.Dataset.from_dict({"id": range(9)}).to_iterable_dataset()
    return rows.filter(lambda row, held: row["id"] % 3 != held, fn_kwargs={"held": fold})


def selected(fold):
    return webdataset.WebDataset("a.tar", shardshuffle=False).select(lambda s: s["cls"] != fold)


def sharded(fold):
    return lambda shard, shards: Rows(fold)


@pytest.mark.parametrize("stream", [Rows, filtered, filtered_by_keyword, selected, sharded])
def test_folds_of_a_stream_that_differ_only_by_a_filter_differ(stream):
    sections = (Data(name=stream(fold)) for fold in (0, 0, 1))
    first, again, second = (code_fingerprint(data_code(load_data(s, 0), s), []) for s in sections)
    assert not changes(first, again)
    assert changes(first, second)[0].endswith(": 0 -> 1")
