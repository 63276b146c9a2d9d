"""fsdp where each core is a process that gathers its weights: TorchTPU and PyTorch's own."""

import json
import os
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import reference
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import summary
from sharded_cases import sentences, transformer, validation_loss
from torch import nn

from xlatrain import Trainer
from xlatrain.compiled.transforms import placement
from xlatrain.errors import RunError
from xlatrain.worker.all_gather import free_address
from xlatrain.worker.job import Hardware

pytestmark = pytest.mark.on_each_backend
needs_torch_tpu = pytest.mark.skipif(not find_spec("torch_tpu"), reason="see `make test-colab`")

# Three cores divide neither the transformer's 67 words nor its width of 32.
FSDP = {"backend": "torch", "parallel": "fsdp", "cores": 3}
MODES = "fsdp", "replicas"
TRAIN, VAL, BATCH = sentences(200), sentences(43, seed=1), 24
BLOBS = reference.blobs(100)
# Adam's usual eps would blow up the rounding in gradients that are zero in theory.
ADAMW = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.01}


def trainer(steps, **keys):
    settings = {"model": transformer(), "data": (TRAIN, VAL), "global_batch_size": BATCH}
    settings["optimizer"] = {"name": "adamw", "clip_norm": 1.0, **ADAMW}
    return Trainer(**settings | keys, max_steps=steps, output_dir="run")


def in_plain_pytorch(steps):
    adamw = partial(torch.optim.AdamW, **ADAMW)
    return reference.train(transformer(), TRAIN, steps, BATCH, adamw, clip=1)


def assert_trained_as_in_plain_pytorch(result, steps):
    expected, losses = in_plain_pytorch(steps)
    reference.assert_same_weights(result.model, expected)
    assert result.history[-1]["train_loss"] == pytest.approx(losses[-1], abs=1e-4)
    assert result.metrics["val_examples"] == 43
    assert result.metrics["val_loss"] == pytest.approx(validation_loss(expected, VAL), abs=1e-4)
    return expected


def test_it_matches_plain_pytorch_on_one_large_batch_and_holds_its_share():
    result = trainer(10, **FSDP, accumulate=2, remat=True, log_every=1, capture=True).fit()
    assert_trained_as_in_plain_pytorch(result, 10)
    facts = summary("run")
    # Weights and Adam's two moments. The vectors, a thirtieth of this model, are whole.
    assert facts["state_bytes"] / (3 * 4 * facts["parameters"]) == pytest.approx(0.36, abs=0.01)


@pytest.mark.slow
def test_a_run_resumes_in_other_modes_on_other_cores_and_predicts():
    trainer(2, **FSDP, checkpoint={"background": False}).fit()
    manifest = json.loads(Path("run/checkpoints/step-000000002/manifest.json").read_text())
    assert manifest["sharded"]["optimizer/words.weight/exp_avg"]["piece_shape"] == [23, 32]
    elsewhere = {"cores": 4, "parallel": "fsdp"} if find_spec("torch_xla") else {"cores": 1}
    trainer(4, **elsewhere).fit()
    assert summary("run")["backend"] != "torch"

    last = trainer(6, **FSDP | {"cores": 2}, log_every=1)
    expected = assert_trained_as_in_plain_pytorch(last.fit(), 6)
    assert summary("run")["resumed_from_step"] == 4
    for count in (5, 43):  # One core has no batch, or one batch is short.
        tokens = VAL[0][:count]
        torch.testing.assert_close(last.predict(tokens), expected(tokens), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_batch_norm_dropout_and_averaged_weights_are_as_under_replicas():
    model = reference.small_net(nn.BatchNorm1d(16), nn.Dropout(0.3))
    model[0].bias.requires_grad_(False)  # BatchNorm leaves it only rounding for a gradient.

    def fit(parallel):
        optimizer = {"name": "adafactor", "lr": 0.05, "ema": {"decay": 0.5}, "lookahead": True}
        keys = FSDP | {"parallel": parallel, "max_steps": 6, "batch_size": 8, "capture": True}
        return Trainer(model=model, data=(BLOBS, BLOBS), optimizer=optimizer, **keys).fit()

    sharded, whole = map(fit, MODES)
    reference.assert_same_weights(sharded.model, whole.model, 1e-5)
    assert sharded.metrics["val_loss"] == pytest.approx(whole.metrics["val_loss"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="PyTorch 2.8 has no Muon")
def test_muon_orthogonalizes_whole_matrices():
    """It iterates in bf16, which blows rounding up. Two cores add alike in any order."""
    model = nn.Sequential(nn.Linear(6, 16, False), nn.Tanh(), nn.Linear(16, 3, False))
    keys = FSDP | {"cores": 2, "optimizer": {"name": "torch.optim:Muon", "lr": 0.05}}
    keys |= {"model": model, "data": BLOBS, "max_steps": 3, "batch_size": 8, "capture": True}
    sharded, whole = (Trainer(**keys | {"parallel": mode}).fit().model for mode in MODES)
    reference.assert_same_weights(sharded, whole, 1e-6)
    assert (sharded[0].weight - model[0].weight).abs().max() > 0.02


def llama_keys():
    """Text in several buckets, and more answers than the cores' batches share evenly."""
    import hf_cases

    hf_cases.causal_model("llama").save_pretrained("base")
    hf_cases.tokenizer(ends=False).save_pretrained("base")
    Path("data").mkdir()
    for split, count in (("train", 16), ("val", 5)):
        texts = {"prompt": hf_cases.sentences(count, 11, 1), "completion": ["w3 w4"] * count}
        hf_cases.write_jsonl(f"data/{split}.jsonl", **texts)
    return {
        "model": {"name": "hf_causal_lm", "pretrained": "base"},
        "data": {"name": "text", "root": "data", "max_length": [8, 16]},
        "eval": {"generate": {"max_new_tokens": 4}},
        "optimizer": {"name": "sgd", "lr": 0.05},
        **{"batch_size": 2, "max_steps": 2, "precision": "bf16", "capture": True},
    }


def assert_same_runs(sharded, whole):
    reference.assert_same_weights(sharded.model, whole.model, 1e-6)
    assert sharded.metrics["val_loss"] == pytest.approx(whole.metrics["val_loss"], abs=0.01)
    assert summary(sharded.run_dir)["val_answers"] == summary(whole.run_dir)["val_answers"]


@pytest.mark.slow
def test_a_language_model_in_bf16_is_as_under_replicas():
    keys = FSDP | llama_keys() | {"cores": 2}
    assert_same_runs(*(Trainer(**keys | {"parallel": mode}).fit() for mode in MODES))


@pytest.mark.slow
def test_a_sample_prompt_that_fails_on_one_core_does_not_end_the_run(capsys):
    import hf_cases

    keys = FSDP | llama_keys() | {"cores": 2, "eval": {"prompts": ["w3 w4", "foreign"]}}
    tokenizer = hf_cases.tokenizer(ends=False)
    tokenizer.add_tokens("foreign")
    tokenizer.save_pretrained("wider")
    keys["data"] |= {"tokenizer": "wider", "max_length": 16}
    result = Trainer(**keys).fit()
    assert summary(result.run_dir)["status"] == "finished"
    assert "could not be answered: A prompt has the token 23" in capsys.readouterr().out


class Branching(nn.Module):
    """It reads its batch on the host, and only some cores' batches use `rare`."""

    def __init__(self):
        super().__init__()
        self.net, self.rare = reference.small_net(), nn.Linear(6, 3, bias=False)

    def forward(self, x):
        is_rare = x[:, :1] > 1.5
        return self.net(x) + (self.rare(x) * is_rare if is_rare.any() else 0)


@pytest.mark.slow
def test_a_step_that_cannot_be_replayed_gathers_the_whole_model(capsys):
    model, keys = Branching(), {"optimizer": {"name": "sgd", "lr": 0.1}, "max_steps": 4}
    result = Trainer(model=model, data=(BLOBS, BLOBS), batch_size=8, **FSDP, **keys).fit()
    expected, _ = reference.train(model, BLOBS, 4, 24, partial(torch.optim.SGD, lr=0.1))
    reference.assert_same_weights(result.model, expected, 1e-6)
    assert result.metrics["val_loss"] == pytest.approx(validation_loss(expected, BLOBS), abs=1e-5)
    assert "gathers the whole model" in capsys.readouterr().out


def is_first_core():
    return dist.is_initialized() and dist.get_rank() == 0


class Peeking(nn.Module):
    """One core reads a value in evaluation. Its layers are used in reverse, and alike in shape."""

    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        if not self.training and is_first_core():
            x.sum().item()
        return self.last(self.first(x).tanh())


class PeekingSGD(torch.optim.SGD):
    def step(self):
        if is_first_core():
            self.param_groups[0]["params"][0].grad.norm().item()
        super().step()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd", PeekingSGD])
def test_what_one_core_cannot_replay_is_retraced_on_all(optimizer):
    model, keys = Peeking(), FSDP | {"cores": 2, "max_steps": 2, "batch_size": 10}
    keys["optimizer"] = {"name": optimizer, "lr": 0.1}
    result = Trainer(model=model, data=(BLOBS, BLOBS), **keys).fit()
    expected, _ = reference.train(model, BLOBS, 2, 20, partial(torch.optim.SGD, lr=0.1))
    reference.assert_same_weights(result.model, expected, 1e-6)
    assert result.metrics["val_loss"] == pytest.approx(validation_loss(expected, BLOBS), abs=1e-5)


@pytest.mark.slow
def test_cores_whose_batches_differ_in_shape_take_turns():
    def collate(rows):
        x, y = torch.utils.data.default_collate(rows)
        return x[:, None].expand(-1, 1 + int(y.sum()) % 3, -1), y

    def objective(model, batch):
        return F.cross_entropy(model(batch[0]).mean(1), batch[1])

    rows, model = list(zip(*BLOBS, strict=True)), reference.small_net()
    data = {"name": lambda: (rows, rows), "collate_fn": collate, "pad_to_buckets": False}
    keys = {"optimizer": {"name": "sgd", "lr": 0.1}, "max_steps": 4, "batch_size": 8}
    result = Trainer(model=model, data=data, objective=objective, **FSDP, **keys).fit()
    expected, _ = reference.train(model, BLOBS, 4, 24, partial(torch.optim.SGD, lr=0.1))
    reference.assert_same_weights(result.model, expected, 1e-6)
    assert result.metrics["val_loss"] == pytest.approx(validation_loss(expected, BLOBS), abs=1e-5)


@pytest.mark.slow
def test_a_weight_that_diverges_in_another_cores_shard_ends_the_run():
    class Spoiling(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].detach()[-1, -1] = torch.inf

    keys = {"optimizer": Spoiling, "max_steps": 1, "batch_size": 8}
    with pytest.raises(RunError, match=r"0\.weight became NaN or infinite"):
        Trainer(model=reference.small_net(), data=BLOBS, **FSDP | {"cores": 2}, **keys).fit()


@pytest.fixture
def in_one_shard(monkeypatch):
    """TorchTPU's CPU plugin joins no processes. This splits each matrix over a group of one.

    It gives a function for the worker to call before it builds the model.
    """
    host, port = free_address("127.0.0.1")
    environment = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "TORCH_TPU_TOPOLOGY": "1,1,1"}
    environment |= {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
    for name, value in (
        environment | {"TORCH_TPU_SLICEBUILDER_ADDRESSES": f"{host}:{port}"}
    ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(Hardware, "with_parallel", lambda own, _: replace(own, is_fsdp=True))

    caller = os.getpid()

    def join():
        if os.getpid() == caller or dist.is_initialized():
            return
        dist.init_process_group("tpu_dist", store=dist.HashStore(), rank=0, world_size=1)
        placement._specs = lambda model, *_: {
            name: (None, "data") for name, weight in model.named_parameters() if weight.ndim == 2
        }

    return join


@needs_torch_tpu
def test_torch_tpu_lowers_the_same_step_with_its_own_collectives(in_one_shard, monkeypatch):
    def data():
        in_one_shard()
        return TRAIN, VAL

    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=hlo --xla_dump_hlo_module_re=xlatrain")
    keys = {"backend": "torch_tpu", "parallel": "fsdp", "cores": 1, "accumulate": 2, "remat": True}
    result = trainer(4, data=data, log_every=1, capture=True, **keys).fit()
    assert_trained_as_in_plain_pytorch(result, 4)
    programs = [file.read_text() for file in Path("hlo").glob("*before_optimizations.txt")]
    (step,) = (text for text in programs if " reduce-scatter(" in text)
    assert all(f" {name}(" in step for name in ("while", "all-gather", "opt-barrier"))
    assert step.count(" reduce-scatter(") == 10


@needs_torch_tpu
@pytest.mark.slow
def test_torch_tpu_gathers_inside_the_loop_that_decodes(in_one_shard):
    def model():
        import transformers

        in_one_shard()
        return transformers.AutoModelForCausalLM.from_pretrained("base")

    keys = llama_keys() | {"model": model, "backend": "torch_tpu", "cores": 1, "precision": "fp32"}
    keys["data"] |= {"tokenizer": "base", "max_length": 16}
    assert_same_runs(*(Trainer(**keys | {"parallel": mode}).fit() for mode in MODES))
