"""TorchTPU's attention as on a chip. The CPU plugin lowers its kernel, but cannot compile it."""

import re
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from devices import on_device
from harness import summary
from reference import assert_same_weights, train
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from xlatrain import Trainer, compile_step
from xlatrain.backends import load_backend
from xlatrain.backends.torch_tpu import attention_kernel
from xlatrain.compiled.context import step_context
from xlatrain.compiled.transforms.attention.choosing import Attention

pytestmark = [
    pytest.mark.on_each_backend,
    pytest.mark.skipif(not find_spec("torch_tpu"), reason="see `make test-colab`"),
]

ROWS, HEADS, LENGTH, WIDTH = 3, 2, 10, 8


def on_a_chip():
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])


def fused():
    """A form of TorchTPU's own that the CPU plugin can run."""
    return sdpa_kernel([SDPBackend.OVERRIDEABLE, SDPBackend.MATH])


def no_fault(call):
    return None


def pass_every_trial():
    """So that the compiler first meets the kernel in a whole step."""
    attention_kernel.find_fault = no_fault


class Encoder(nn.Module):
    """A token whose first value is over 0.5 is padding."""

    def __init__(self, kernels=on_a_chip, dropout=0.0, passes_trials=False):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(HEADS * WIDTH, HEADS, 16, dropout, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.kernels, self.passes_trials = kernels, passes_trials

    def forward(self, x):
        if self.passes_trials and not x.is_cpu:
            pass_every_trial()
        with self.kernels():
            return self.layers(x, src_key_padding_mask=x[..., 0] > 0.5).mean(1)


def examples(count=ROWS):
    x = torch.randn(count, LENGTH, HEADS * WIDTH, generator=torch.Generator().manual_seed(1))
    x[:, 0, 0] = 0
    return x, torch.arange(count) % 4


def kernels_masks(function, form="auto"):
    """The last two sizes of the mask that each kernel gets, in a lowered step."""
    backend = load_backend("torch_tpu")
    x = backend.upload(examples()[0])
    function = function.to(x.device) if isinstance(function, nn.Module) else function
    from xlatrain.backends.torch_tpu import compiler as lowering

    def step(x):
        with step_context(backend, Attention(form, print)), on_a_chip():
            return torch.autograd.grad(function(x.requires_grad_()).square().sum(), x)

    graph = backend.trace(step, x)
    if graph.draws:  # It would need a seed to be lowered.
        return re.findall(r"\w+_attention", graph.module.code)
    with torch.no_grad(), lowering._noting_operations():
        inputs = [lowering.placeholder(t.shape, t.dtype) for t in (x, *graph.constants)]
        outputs = graph.module.forward(*(tensor.clone() for tensor in inputs))
        module = lowering.build_mlir([tensor.clone() for tensor in outputs], inputs)
    lines = lowering.serialize_mlir_text(module).splitlines()
    operands = [line.split(" : ")[-1].split("->")[0] for line in lines if "tpu_custom_call" in line]
    return [re.findall(r"(\d+x\d+)xf32", types) for types in operands]


def heads(x):
    return x.unflatten(-1, (HEADS, WIDTH)).transpose(1, 2)


def attend(make_mask, x, **options):
    return F.scaled_dot_product_attention(
        heads(x), heads(x.sin()), heads(x), make_mask(x), **options
    )


MASKS = {
    "keys": lambda x: x[:, None, None, :, 0] < 0.5,
    "queries": lambda x: x[:, None, :, :1] < 0.5,
    "two dimensions": lambda x: x[:1, :, 0] < 0.5,
    "bias": lambda x: x.detach()[:, None, None, :, 1],
    "hidden rows": lambda x: torch.where(x[:, None, :, :LENGTH] > 1, 0, -torch.inf),
}


def lowered_cases():
    pass_every_trial()
    found = {name: kernels_masks(partial(attend, make)) for name, make in MASKS.items()}
    found |= {form: kernels_masks(Encoder(), form) for form in ("auto", "plain", "lean")}
    return found | {"dropout": kernels_masks(Encoder(dropout=0.1).train(), "auto")}


@pytest.fixture(scope="module")
def lowered():
    return on_device(lowered_cases)


@pytest.mark.parametrize("name", ["auto", *MASKS])
def test_each_kernel_gets_a_mask_with_a_row_for_each_query(lowered, name):
    assert len(lowered[name]) == 3  # The output, the queries' gradient, and the other two.
    assert all("128x128" in sizes for sizes in lowered[name])  # A tile is padded to 128.


@pytest.mark.parametrize("name", ["plain", "lean", "dropout"])
def test_the_recipe_or_dropout_leaves_the_kernel_out(lowered, name):
    assert lowered[name] == []


def compared(function, kernels, form="auto"):
    """The largest error of the output and the gradient, the notes, and whether a kernel ran."""
    backend, notes, x = load_backend("torch_tpu"), [], examples()[0]

    def run(x):
        output = function(x.requires_grad_())
        return output.detach(), *torch.autograd.grad(output.sin().sum(), x)

    def step(x):
        with step_context(backend, Attention(form, notes.append)), kernels():
            return run(x)

    graph = backend.trace(step, given := backend.upload(x))
    found = backend.download(backend.compile(graph, given)(given))
    errors = [(ours - right).abs().max() for ours, right in zip(found, run(x), strict=True)]
    return torch.stack(errors).max().item(), notes, "attention" in graph.module.code


def computed_cases():
    cases = {name: partial(attend, make) for name, make in MASKS.items()}
    cases["causal"] = partial(attend, lambda _: None, is_causal=True, scale=1.0)
    found = {name: compared(function, fused) for name, function in cases.items()}
    found["lean"] = compared(cases["causal"], on_a_chip, "lean")
    found["refused"] = compared(cases["keys"], on_a_chip)
    shapes, mask = (torch.Size([2, 2, 70, 8]),) * 3, (torch.Size([2, 1, 1, 70]), torch.bool)
    call = attention_kernel.Call(shapes, torch.float32, mask, False, None, (), "medium")
    return found | {name: attention_kernel.trial(call, kernel) for name, kernel in WRONG.items()}


def masks_only_the_first_query(query, key, value, mask, **options):
    others = torch.arange(query.shape[2], device=query.device)[:, None] > 0
    return F.scaled_dot_product_attention(query, key, value, mask | others, **options)


def halves_the_keys_gradient(query, key, *others, **options):
    return F.scaled_dot_product_attention(query, (key + key.detach()) / 2, *others, **options)


WRONG = {
    "mask": masks_only_the_first_query,
    "gradient": halves_the_keys_gradient,
    "nan": lambda *args, **options: F.scaled_dot_product_attention(*args, **options).log(),
}


@pytest.fixture(scope="module")
def computed():
    return on_device(computed_cases)


@pytest.mark.parametrize("name", ["causal", *MASKS])
def test_a_kernel_that_passes_its_trial_is_used_and_gives_pytorchs_answer(computed, name):
    assert computed[name] == (pytest.approx(0, abs=2e-5), [], True)


def test_the_lean_form_gives_pytorchs_answer(computed):
    assert computed["lean"] == (pytest.approx(0, abs=2e-5), [], False)


def test_a_kernel_that_is_refused_in_its_trial_gives_way_with_a_note(computed):
    error, (note,), has_kernel = computed["refused"]
    assert error < 2e-5 and not has_kernel
    assert "it does not compile" in note and "tpu_custom_call" in note


@pytest.mark.parametrize("name", WRONG)
def test_the_trial_fails_a_wrong_kernel(computed, name):
    assert computed[name] > 0.3


def test_a_run_and_its_predictions_go_on_when_the_whole_step_is_refused(capfd):
    data, sgd = examples(16), {"name": "sgd", "lr": 0.5}
    trainer = Trainer(
        model=Encoder(passes_trials=True), data=data, optimizer=sgd, max_steps=2, batch_size=8,
        capture=True, output_dir="run",
    )  # fmt: skip
    model = trainer.fit().model

    expected, _ = train(Encoder(), data, 2, 8, partial(torch.optim.SGD, lr=0.5))
    assert_same_weights(model, expected, 1e-5)
    (note,) = [note for note in summary("run")["notes"] if "kernel" in note]
    assert "the step does not compile with it" in note
    capfd.readouterr()
    torch.testing.assert_close(trainer.predict(data[0]), expected(data[0]))
    assert "the step does not compile with it" in "".join(capfd.readouterr())


def own_loops():
    """For each step, how far its second call is from plain PyTorch."""
    pass_every_trial()
    device, x = load_backend("torch_tpu").device(), examples()[0]

    def gradient(model, x):
        return torch.autograd.grad(model(x).square().sum(), model.layers.layers[0].linear1.weight)[
            0
        ]

    def second_order(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    def reads_on_the_host(model, x):
        return model(x) * x.max().item()

    def error(function, kernels=on_a_chip, mode=torch.enable_grad):
        model = Encoder(kernels).to(device)
        step = compile_step(partial(function, model), modules=[model])
        with mode():
            found = [step(x.to(device)).cpu() for _ in range(2)][1]
        right = function(Encoder(partial(sdpa_kernel, SDPBackend.MATH)), x)
        return ((found - right).norm() / right.norm()).item()

    errors = [error(gradient), error(second_order, fused), error(reads_on_the_host)]
    torch.backends.cuda.enable_flash_sdp(True)
    return [*errors, error(reads_on_the_host, nullcontext, torch.inference_mode)]


def test_compile_step_goes_on_without_the_kernel(capfd):
    assert on_device(own_loops) == pytest.approx([0] * 4, abs=1e-4)
    assert capfd.readouterr().out.count("the step does not compile with it") == 2
