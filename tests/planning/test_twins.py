"""The benchmark's JAX twins are the same models as PyTorch's, and their programs are valid."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from devices import on_device

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
LLAMA = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def _benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def with_jax(function, *arguments):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    return on_device(function, *arguments, environment=settings)


def both(model, expected, loss, batch, arrange=dict, buffers=None):
    """The loss and each gradient: the twin's, and PyTorch's."""
    import jax

    weights = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    batch = {name: rows.numpy() for name, rows in batch.items()}

    def of_weights(weights):
        return loss(arrange(weights), buffers or {}, batch, jax.random.key(0))[0]

    value, gradients = jax.jit(jax.value_and_grad(of_weights))(weights)
    found = {name: torch.tensor(g.tolist()) for name, g in (gradients | {"loss": value}).items()}
    expected.backward()
    return found, {n: w.grad for n, w in model.named_parameters()} | {"loss": expected.detach()}


def llama(form):
    from transformers import LlamaConfig, LlamaForCausalLM

    from benchmarks.twins.llama import Llama, stacked

    torch.manual_seed(0)
    config = LlamaConfig(**LLAMA, initializer_range=0.2, tie_word_embeddings=not form)
    model, ids = LlamaForCausalLM(config), torch.randint(96, (2, 256))
    twin = Llama(config, dtype="float32", block=128, interprets=True, **form)
    expected = model(ids, labels=ids).loss
    return both(model, expected, twin, {"input_ids": ids}, stacked if twin.scans else dict)


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    from benchmarks.twins.t5 import T5

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
    config = T5Config(**sizes, num_heads=4, dropout_rate=0.0, decoder_start_token_id=0)
    batch = {"input_ids": torch.randint(96, (2, 160)), "labels": torch.randint(96, (2, 40))}
    batch["attention_mask"] = torch.arange(160) < torch.tensor([[160], [90]])
    batch["labels"][1, 30:] = -100
    model = T5ForConditionalGeneration(config)
    return both(model, model(**batch).loss, T5(config, "float32"), batch)


def resnet():
    from functools import partial

    from torchvision.models.resnet import Bottleneck, ResNet

    from benchmarks.twins import resnet

    torch.manual_seed(0)
    model = ResNet(Bottleneck, [2, 1, 1, 1], num_classes=5, width_per_group=4)
    buffers = {name: buffer.numpy().copy() for name, buffer in model.named_buffers()}
    images, labels = torch.randint(256, (4, 64, 64, 3), dtype=torch.uint8), torch.arange(4)
    expected = torch.nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2) / 255), labels)
    loss, batch = partial(resnet.loss, dtype="float32"), {"images": images, "labels": labels}
    return both(model, expected, loss, batch, resnet.channels_last, buffers)


@pytest.mark.parametrize(
    "case",
    [
        (llama, {}),
        (llama, {"scans": False, "loss_chunks": 1, "embeds_by_product": True}),
        (t5,),
        (resnet,),
    ],
    ids=["llama", "llama as published", "t5", "resnet"],
)
def test_a_twin_has_pytorchs_loss_and_gradients(case):
    found, expected = with_jax(*case)
    assert found.keys() == expected.keys()
    assert found["loss"].item() == pytest.approx(expected["loss"].item(), rel=1e-5)
    # In so small a ResNet, one ReLU that rounding tips over moves the gradients by several percent.
    tolerance = 0.1 if case[0] is resnet else 0.01
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() < tolerance * gradient.norm(), name


def one_core(name):
    """The first two losses and the change of the weights: the twin's, and PyTorch's."""
    import peft

    from benchmarks import hf_workloads
    from benchmarks.twins import one_core

    workload = getattr(hf_workloads, "llama" if name == "lora" else name)(layers=1)
    model, batch = workload.model().eval(), next(workload.batches())
    model.config.dropout_rate = 0.0
    if name == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(lora_alpha=24, init_lora_weights=False))
    trained = {one_core.plain_name(n): w for n, w in model.named_parameters() if w.requires_grad}
    start = {name: weight.detach().clone() for name, weight in trained.items()}
    state = one_core.first_state({name: weight.numpy().copy() for name, weight in start.items()})
    inputs = one_core.weights_of(model, trained=False), {n: t.numpy() for n, t in batch.items()}
    step = one_core.make_step(one_core.loss_of(model, "float32"))
    optimizer = torch.optim.AdamW(trained.values(), hf_workloads.LR, weight_decay=0)
    found, expected = {}, {}
    for number in range(2):
        state, loss = step(state, *inputs)
        optimizer.zero_grad()
        (theirs := model(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), hf_workloads.CLIP_NORM)
        optimizer.step()
        found[number], expected[number] = torch.tensor(float(loss)), theirs.detach()
    weights, (_, (adam, _)), _ = state
    for name, weight in trained.items():
        if not name.endswith("k_proj.bias"):  # Softmax ignores it, so its gradient is rounding.
            found[name] = torch.tensor(weights[name].tolist()) - start[name]
            expected[name] = weight.detach() - start[name]
            found[name, "gradients"] = torch.tensor(adam.mu[name].tolist())
            expected[name, "gradients"] = optimizer.state[weight]["exp_avg"]
    return found, expected


@pytest.mark.parametrize("name", ["llama", "lora", "t5", "vit"])
def test_a_twin_on_one_core_trains_as_pytorch_does(name):
    found, expected = with_jax(one_core, name)
    for key, right in expected.items():
        tolerance = 1e-5 if right.ndim == 0 else 0.01
        assert (found[key] - right).norm() < tolerance * right.norm(), key


def compile_llama_for_8_cpu_cores(parallel):
    import jax
    import numpy as np
    from jax._src.lib import xla_client

    from benchmarks.chip import programs
    from benchmarks.chip.rows import recipe_of
    from xlatrain.tpu.compiler import as_mlir

    sizes = (f"model.args.{name}={size}" for name, size in LLAMA.items())
    recipe = recipe_of("benchmarks/chip/llama.yaml", *sizes, "data.max_length=128", parallel)
    source, options = programs.llama(recipe, 8, interprets=True), xla_client.CompileOptions()
    options.num_partitions = 8
    options.device_assignment = xla_client.DeviceAssignment.create(np.arange(8)[None])
    options.executable_build_options.use_spmd_partitioning = True
    options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
    places = xla_client.DeviceList(tuple(jax.devices()))
    executable = places[0].client.compile_and_load(as_mlir(source), places, options)
    return executable.hlo_modules()[0].to_string(), source.donated


@pytest.mark.parametrize(
    ("parallel", "table"), [("replicas", "f32[96,64]"), ("fsdp", "f32[12,64]")]
)
def test_a_twins_program_splits_the_batch_and_updates_its_state_in_place(parallel, table):
    listing, donated = with_jax(compile_llama_for_8_cpu_cores, f"parallel={parallel}")
    header = listing.partition("\n")[0]
    assert "s32[4,128]" in header
    assert header.count(table) == 6  # With Adam's two moments, in and out.
    assert len(re.findall("may-alias", header)) == len(donated)
    assert " all-reduce(" in listing


def test_the_benchmark_traces_without_the_compiler():
    command = [sys.executable, "-m", "benchmarks.chip", "--no-compile", "resnet", "maxtext"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    resnet, maxtext = (line.split(" | ") for line in done.stdout.splitlines()[2:4])
    # torchvision gives 4.09 billion multiply-adds an image, and the backward pass is twice that.
    assert float(resnet[5]) == pytest.approx(128 * 3 * 2 * 4.09e9 / 1e12, rel=0.02)
    assert maxtext[2:4] == ["-", "3,443"]
