"""`scan_layers` changes no result, and leaves a program that does not grow with depth."""

import copy
import json
from pathlib import Path

import hf_cases
import pytest
import reference
import torch
import transformers
from harness import summary
from sharded_cases import TENSOR_PARALLEL, sentences, transformer, validation_loss
from torch import nn

from xlatrain import Trainer
from xlatrain.backends.xla.rolling import hlo
from xlatrain.planning.planner import trace
from xlatrain.recipe.loading import load_recipe

TRAIN, VAL = sentences(200), sentences(43, seed=1)
ADAMW = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.01}
SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.9}
slow = pytest.mark.slow


def fit(steps, **keys):
    settings = {"model": transformer(layers=4), "data": (TRAIN, VAL), "scan_layers": True}
    settings |= {"optimizer": {"name": "adamw", "clip_norm": 1.0, **ADAMW}}
    return Trainer(**settings | keys, max_steps=steps, global_batch_size=32).fit()


def in_plain_pytorch(steps):
    model = transformer(layers=4)
    return reference.train(model, TRAIN, steps, 32, lambda p: torch.optim.AdamW(p, **ADAMW), clip=1)


def all_was_rolled(capfd):
    return "scan_layers" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param({"cores": 8, "steps_per_execution": 3}, marks=slow),
        pytest.param({"cores": 2, "accumulate": 2, "remat": True}, marks=slow),
        pytest.param({"cores": 8, "parallel": "spmd", "remat": True}, marks=slow),
        {
            "cores": 4,
            "parallel": "fsdp",
            "mesh": {"model": 2},
            "sharding": TENSOR_PARALLEL,
            "remat": True,
            "remat_keeps": "products",
            "accumulate": 2,
        },
        pytest.param({"cores": 2, "capture": False}, marks=slow),
    ],
    ids=str,
)
def test_each_mode_matches_plain_pytorch(keys, capfd):
    result = fit(6, log_every=1, **keys)
    expected, losses = in_plain_pytorch(6)
    reference.assert_same_weights(result.model, expected)
    assert [record["train_loss"] for record in result.history] == pytest.approx(losses, abs=1e-4)
    assert result.metrics["val_loss"] == pytest.approx(validation_loss(expected, VAL), abs=1e-4)
    assert all_was_rolled(capfd)


@slow
def test_a_run_resumes_across_the_two_forms():
    fit(3, cores=8, parallel="fsdp", output_dir="run")
    manifest = json.loads(Path("run/checkpoints/step-000000003/manifest.json").read_text())
    assert manifest["sharded"]["optimizer/blocks.2.linear1.weight/exp_avg"]["piece_shape"] == [
        8,
        32,
    ]
    fit(6, cores=1, scan_layers=False, output_dir="run")
    result = fit(9, cores=2, output_dir="run")
    assert summary("run")["resumed_from_step"] == 6
    reference.assert_same_weights(result.model, in_plain_pytorch(9)[0])


class Block(nn.Module):
    def __init__(self, index, how):
        super().__init__()
        self.index, self.how = index, how
        self.linear, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)

    def forward(self, x, earlier):
        return self.how(self, x, earlier)


class Deep(nn.Module):
    def __init__(self, how, passes=1):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.passes = nn.Linear(6, 16), nn.Linear(16, 3), passes
        self.blocks = nn.ModuleList(Block(index, how) for index in range(6))
        self.register_buffer("masks", (torch.rand(2, 16) > 0.3).float())

    def forward(self, x):
        states, masks = [self.first(x)], self.masks.unbind()
        for block in [*self.blocks] * self.passes:
            states.append(block(states[-1] * masks[block.index % 2], states))
        return self.last(states[-1] + states[3])


# Layers that have the same parameters, and do not all do the same.
UNLIKE = {
    "by index": lambda b, x, _: x + b.norm(b.linear(x)).tanh() / (b.index + 2),
    "one differs": lambda b, x, _: x + (torch.sin if b.index == 2 else torch.tanh)(b.linear(x)),
    "swapped": lambda b, x, _: x - b.linear(x).tanh() if b.index != 4 else b.linear(x).tanh() - x,
    "one is skipped": lambda b, x, _: x if b.index == 4 else x + b.linear(x).tanh(),
    "two back": lambda b, x, earlier: b.linear(x).tanh() + earlier[max(b.index - 1, 0)],
    "side by side": lambda b, x, earlier: x + b.linear(earlier[0]).tanh(),
    "twice": lambda b, x, _: x + b.linear(x).tanh() / 4,
}


@pytest.mark.parametrize(
    "case", ["by index", *(pytest.param(case, marks=slow) for case in list(UNLIKE)[1:])]
)
def test_layers_that_only_look_alike_match_plain_pytorch(case):
    model, data = Deep(UNLIKE[case], passes=2 if case == "twice" else 1), reference.blobs(64)
    keys = {"optimizer": SGD | {"weight_decay": 0.1}, "max_steps": 4, "batch_size": 16, "cores": 1}
    result = Trainer(model=model, data=data, scan_layers=True, capture=True, **keys).fit()
    expected, _ = reference.train(
        model, data, 4, 16, lambda p: torch.optim.SGD(p, 0.1, 0.9, 0, 0.1)
    )
    reference.assert_same_weights(result.model, expected)


def spread(outputs, targets):
    """A loss that does not add up over batches."""
    return nn.functional.cross_entropy(outputs - outputs.mean(0), targets)


def tower(layers, layer=lambda: nn.Linear(8, 8)):
    torch.manual_seed(0)
    middle = [nn.Sequential(layer(), nn.Tanh()) for _ in range(layers)]
    return nn.Sequential(
        nn.Linear(6, 8), nn.Unflatten(1, (1, 8)), *middle, nn.Flatten(), nn.Linear(8, 3)
    )


@pytest.mark.parametrize(
    ("model", "keys", "is_scanned"),
    [
        (tower(8), {}, True),
        (tower(7), {}, False),
        pytest.param(tower(8), {"cores": 2, "loss": spread}, True, marks=slow),
        pytest.param(tower(8), {"accumulate": 2, "loss": spread}, True, marks=slow),
        pytest.param(tower(8), {"cores": 2, "parallel": "fsdp"}, False, marks=slow),
        pytest.param(tower(8, lambda: nn.Conv1d(1, 1, 3, padding=1)), {}, False, marks=slow),
    ],
    ids=["deep", "shallow", "whole batch", "whole batch in rounds", "fsdp", "convolutions"],
)
def test_by_default_layers_are_scanned_where_it_pays(model, keys, is_scanned, monkeypatch, capfd):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={Path.cwd()}/hlo")
    data, loss = reference.blobs(64), keys.get("loss", nn.functional.cross_entropy)
    result = Trainer(
        model=model, data=data, optimizer=SGD, max_steps=3, global_batch_size=16, **keys
    ).fit()
    expected, _ = reference.train(
        model,
        data,
        3,
        16,
        lambda p: torch.optim.SGD(p, 0.1, 0.9),
        objective=lambda model, batch: loss(model(batch[0]), batch[1]),
    )
    reference.assert_same_weights(result.model, expected)
    programs = "".join(file.read_text() for file in Path("hlo").glob("*before_optimizations.txt"))
    stack = ",".join(map(str, [len(model) - 4, *model[2][0].weight.shape]))
    assert "ENTRY" in programs
    assert (f"f32[{stack}]" in programs) == is_scanned
    assert "scan_layers" not in "".join(capfd.readouterr())


@slow
def test_by_default_a_run_needs_no_protobuf(monkeypatch):
    hidden = "import sys; sys.modules['google.protobuf'] = None\n"
    hidden += "sys.modules['xlatrain.backends.xla.rolling'] = None"  # The tests' forks have it.
    Path("sitecustomize.py").write_text(hidden)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=":")
    model, data = tower(8), reference.blobs(64)
    result = Trainer(model=model, data=data, optimizer=SGD, max_steps=2, batch_size=16).fit()
    expected, _ = reference.train(model, data, 2, 16, lambda p: torch.optim.SGD(p, 0.1, 0.9))
    reference.assert_same_weights(result.model, expected)


@slow
def test_norms_stay_each_layers_own():
    model = transformer(layers=4)
    with torch.no_grad():
        for index, block in enumerate(model.blocks):
            block.linear1.weight *= index + 1
    ours = fit(4, model=copy.deepcopy(model), cores=1, optimizer={"name": "adafactor", "lr": 1e-2})
    expected, _ = reference.train(model, TRAIN, 4, 32, lambda p: torch.optim.Adafactor(p, 1e-2))
    for mine, theirs in zip(ours.model.blocks, expected.blocks, strict=True):
        torch.testing.assert_close(mine.linear1.weight, theirs.linear1.weight, atol=2e-4, rtol=0)


def own_step(model, optimizers, batch):
    loss = reference.cross_entropy(model, batch)
    loss.backward()
    optimizers["all"].step()
    return loss


@slow
def test_a_users_own_step_is_rolled_too(capfd):
    keys = {"model": transformer(layers=4), "data": TRAIN, "cores": 2, "batch_size": 16}
    keys |= {"step": own_step, "optimizers": {"all": SGD}, "max_steps": 4, "scan_layers": True}
    expected, _ = reference.train(
        keys["model"], TRAIN, 4, 32, lambda p: torch.optim.SGD(p, 0.1, 0.9)
    )
    reference.assert_same_weights(Trainer(**keys).fit().model, expected)
    assert all_was_rolled(capfd)


LLAMA = hf_cases.LLAMA | {"num_hidden_layers": 4, "num_key_value_heads": 1}
WITH_DROPOUT = {
    "gpt2": hf_cases.GPT2
    | {
        "n_layer": 4,
        "resid_pdrop": 0.2,
        "attn_pdrop": 0.2,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "t5": hf_cases.T5 | {"num_layers": 5, "dropout_rate": 0.2, "decoder_start_token_id": 0},
    "gemma2": LLAMA | {"model_type": "gemma2", "head_dim": 8, "sliding_window": 3},
    "llama": LLAMA | {"attention_dropout": 0.2},
}


@slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gpt2", {"remat": True}),
        ("t5", {}),
        ("gemma2", {"optimizer": SGD | {"ema": True}}),
        ("llama", {"lora": {"r": 2}, "cores": 2, "parallel": "fsdp"}),
        ("llama", {"precision": "bf16", "cores": 2}),
    ],
    ids=str,
)
def test_hugging_face_models_draw_and_train_as_they_do_unrolled(family, keys, capfd):
    torch.manual_seed(0)
    auto = (
        transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(hf_cases.config(WITH_DROPOUT[family], use_cache=False)).train()
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, 20, (32, 8))]
    keys = {"optimizer": SGD, "cores": 1, "batch_size": 4, "max_steps": 3, "capture": True} | keys
    section = {"lora": keys.pop("lora")} if "lora" in keys else {}
    rolled, unrolled = (
        Trainer(
            model={"name": copy.deepcopy(model), **section}, data=rows, scan_layers=scans, **keys
        ).fit()
        for scans in (True, False)
    )
    reference.assert_same_weights(
        rolled.model, unrolled.model, 5e-3 if "precision" in keys else 1e-5
    )
    assert all_was_rolled(capfd)


def planned_instructions(layers, *overrides):
    """Each instruction of the program that a TPU would be given, in whichever computation."""
    Path("recipe.yaml").write_text(
        f"""
model: {{name: hf_causal_lm, args: {json.dumps(LLAMA | {"num_hidden_layers": layers})}}}
data: {{name: text, root: absent, tokenizer: absent, max_length: 24, pack: true}}
optimizer: {{name: adamw, clip_norm: 1.0}}
precision: bf16
batch_size: 2
max_steps: 10
"""
    )
    pending, found = [hlo.read(trace(load_recipe("recipe.yaml", overrides), 8).source.hlo)], []
    while pending:
        nodes = hlo.in_order([pending.pop().root])
        found += nodes
        pending += [inner for node in nodes for inner in node.called]
    return found


def count(nodes, opcode):
    return sum(node.opcode == opcode for node in nodes)


@slow
@pytest.mark.parametrize("keys", [[], ["parallel=fsdp", "remat=true"], ["model.lora.r=2"]], ids=str)
def test_the_program_does_not_grow_with_depth(keys):
    few, many = (planned_instructions(layers, "scan_layers=true", *keys) for layers in (4, 9))
    for opcode in "dot", "multiply", "dynamic-update-slice", "while":
        assert count(many, opcode) == count(few, opcode) > 0


@slow
def test_remat_that_keeps_products_repeats_only_attentions_scores():
    without, everything, rest = (
        count(planned_instructions(3, *keys), "dot")
        for keys in ([], ["remat=true"], ["remat=true", "remat_keeps=products"])
    )
    # A layer has seven weights and attention's two products. Its last one is never needed again.
    assert (everything - without, rest - without) == (3 * 8, 3 * 1)


def test_another_back_end_stays_unrolled_and_says_so(capfd):
    keys = {"optimizer": SGD, "max_steps": 2, "batch_size": 16, "cores": 1, "scan_layers": True}
    model, data = Deep(UNLIKE["twice"]), reference.blobs(64)
    result = Trainer(model=model, data=data, backend="torch", **keys).fit()
    expected, _ = reference.train(model, data, 2, 16, lambda p: torch.optim.SGD(p, 0.1, 0.9))
    reference.assert_same_weights(result.model, expected)
    assert "scan_layers changes nothing: it needs PyTorch/XLA" in "".join(capfd.readouterr())
