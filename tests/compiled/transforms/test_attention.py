"""Each form of attention against PyTorch's on the CPU. The kernel runs in its interpret mode."""

import math
import os
import sys
from contextlib import ExitStack
from functools import partial

import pytest
import reference
import torch
import torch.nn.functional as F
from devices import on_device
from harness import summary
from running import running
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from xlatrain import Trainer
from xlatrain.backends import load_backend
from xlatrain.backends.attention.masks import structure_of
from xlatrain.compiled.asserts import MISREAD_MASK, raise_if_failed
from xlatrain.compiled.context import step_context
from xlatrain.compiled.transforms.attention.choosing import Attention
from xlatrain.errors import InputError

pytest.importorskip("torch_xla")
pytestmark = pytest.mark.xdist_group("attention")

# No multiple of a block. Each kernel takes seconds to write, so the quick cases share one.
LENGTH = 100
UNKNOWN = "a mask whose structure is not known"


def places(like):
    return torch.arange(like.shape[2], device=like.device)


def triangle(like):
    return torch.ones(like.shape[2], like.shape[2], dtype=torch.bool, device=like.device).tril()


def padding(like):
    """On the left of the first row, and on the right of the second."""
    return torch.stack([places(like) > 5, places(like) < 70])


def documents(like):
    """With ids that are negative, and that differ only beyond 32 bits."""
    return torch.stack([places(like) // 40 - 1, places(like) // 33 * 2**32])


def same_document(like):
    return (documents(like)[:, :, None] == documents(like)[:, None, :])[:, None]


def with_a_prefix(like):
    mask = triangle(like)
    mask[:, :10] = True
    return mask


def changed_through_a_view(like):
    mask = triangle(like)
    mask[0].fill_(True)
    return mask


def bias(like, hidden):
    """The first query sees nothing, or, if `hidden` is finite, everything."""
    slopes = 3000 + (places(like)[:, None] - places(like)).abs() / -8
    return torch.where(triangle(like) & (places(like) > 0), slopes, hidden)


KNOWN = {
    "triangle": triangle,
    "of floats": lambda q: q.new_ones(LENGTH, LENGTH).tril().bool().view(1, 1, LENGTH, LENGTH),
    "compared places": lambda q: places(q)[None, :] <= places(q).unsqueeze(1),
    "padding": lambda q: triangle(q) & padding(q)[:, None, None, :],
    "padded queries": lambda q: triangle(q) & padding(q)[:, None, :, None],
    "documents": lambda q: same_document(q).tril(),
    "documents and padding": lambda q: same_document(q) & triangle(q) & padding(q)[:, None, None],
}
# Most of these are one step away from one that the kernel takes.
NOT_KNOWN = {
    "prefix": with_a_prefix,
    "changed through a view": changed_through_a_view,
    "another diagonal": lambda q: torch.ones_like(triangle(q)).tril(1),
    "transposed": lambda q: triangle(q).T,
    "upper": lambda q: places(q)[:, None] <= places(q),
    "by frames": lambda q: (places(q) // 4)[:, None] >= places(q) // 4,
    "shifted places": lambda q: torch.arange(1, LENGTH + 1, device=q.device)[:, None] >= places(q),
    "reordered": lambda q: triangle(q)[places(q).flip(0)],
    "by a number's bits": lambda q: torch.bitwise_and(1, places(q)[:, None] + places(q)).bool(),
    "either": lambda q: triangle(q) | same_document(q),
    "two kinds of document": lambda q: same_document(q) & same_document(q).flip(0).tril(),
    "bias": partial(bias, hidden=-math.inf),
    "finite bias": partial(bias, hidden=torch.finfo(torch.float32).min),
}


def masked(make_mask, query, key, value):
    return F.scaled_dot_product_attention(query, key, value, make_mask(query), enable_gqa=True)


def causal(query, key, value, **options):
    return F.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True, **options
    )


def squared_slope(query, key, value):
    (slope,) = torch.autograd.grad(causal(query, key, value).sin().sum(), key, create_graph=True)
    return slope.square()


BY_KERNEL = {name: partial(masked, make) for name, make in KNOWN.items()} | {
    "is_causal": causal,
    "scale": partial(causal, scale=0.3),
    "second order": squared_slope,
}
BY_MASK = {name: partial(masked, make) for name, make in NOT_KNOWN.items()}


def compare(function, form="splash", dtype=torch.float32, queries=LENGTH, keys=LENGTH, width=64):
    """The largest relative error of the output and the gradients, the notes, and the asserts."""
    backend, notes = load_backend(), []
    torch.manual_seed(0)
    shapes = (2, 4, queries, width), *[(2, 2, keys, width)] * 2
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]

    def run(*tensors):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        output = function(*leaves).float()
        return output, *torch.autograd.grad(output.sin().sum(), leaves)

    with step_context(load_backend(), Attention(form, notes.append)) as step:
        results = run(*backend.upload(inputs))
    results, asserts = backend.download((results, step.asserts))
    with sdpa_kernel(SDPBackend.MATH):  # The CPU's own kernel has no second order.
        pairs = zip(results, run(*(tensor.float() for tensor in inputs)), strict=True)
    errors = [(ours - right).norm() / right.norm() for ours, right in pairs]
    return torch.stack(errors).max().item(), notes, asserts


def behind_its_back(query):
    mask = triangle(query)
    mask.data.fill_(True)
    return mask


def dropped(form):
    """With equal scores and values of 1, each output is the share of keys that were kept."""
    zeros, notes = torch.zeros(2, 2, 64, 8, device="xla"), []
    with step_context(load_backend(), Attention(form, notes.append)):
        output = F.scaled_dot_product_attention(zeros, zeros, zeros + 1, dropout_p=0.25)
    return output.cpu()[..., 0], notes


def in_a_layer(form):
    layer, notes = nn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True).to("xla"), []
    with step_context(load_backend(), Attention(form, notes.append)):
        layer(*[torch.ones(1, 4, 16, device="xla")] * 3, need_weights=False)
    return notes


def quick_cases():
    results = {name: compare(function) for name, function in (BY_KERNEL | BY_MASK).items()}
    for name in "bias", "padding":
        results[name, "bf16"] = compare((BY_KERNEL | BY_MASK)[name], "lean", torch.bfloat16)
    results["misread"] = compare(partial(masked, behind_its_back))
    return results | {"dropout": dropped("splash"), "layer": in_a_layer("splash")}


@pytest.fixture(scope="module")
def results():
    return on_device(quick_cases)


@pytest.mark.parametrize("name", BY_KERNEL)
def test_the_kernel_gives_pytorchs_output_and_gradients(results, name):
    error, notes, asserts = results[name]
    assert notes == [] and not any(asserts.values())
    assert error < 1e-5


@pytest.mark.parametrize("name", BY_MASK)
def test_any_other_mask_is_honoured_without_the_kernel(results, name):
    error, (note,), _ = results[name]
    assert UNKNOWN in note
    assert error < (1e-3 if "bias" in name else 1e-5)  # Next to 3,000, fp32 itself rounds.


@pytest.mark.parametrize("name", ["bias", "padding"])
def test_the_lean_form_loses_no_more_than_bf16s_rounding(results, name):
    error, notes, _ = results[name, "bf16"]
    assert notes == [] and error < 1e-2


def test_a_mask_that_is_not_what_it_seemed_fails_an_assert(results):
    error, _, asserts = results["misread"]
    assert error > 0.1 and asserts[MISREAD_MASK]
    with pytest.raises(InputError, match="attention: lean"):
        raise_if_failed(asserts)


def test_dropout_keeps_its_rate_and_rules_the_kernel_out(results):
    shares, (note,) = results["dropout"]
    assert "it has dropout" in note
    assert shares.mean().item() == pytest.approx(1, abs=0.02)
    assert shares.var().item() == pytest.approx(0.25 / 0.75 / 64, rel=0.3)


def test_the_choice_reaches_into_pytorchs_own_layers(results):
    assert "it has dropout" in results["layer"][0]


def read_transformers_masks():
    from hf_cases import LLAMA, config
    from transformers import masking_utils as library

    sizes = config(LLAMA, sliding_window=3, attention_chunk_size=4, attn_implementation="sdpa")
    embedded = torch.zeros(2, 8, 16, device="xla")
    packed = {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 1, 0], [*range(8)]]).to("xla")}
    padded = {"attention_mask": torch.tensor([[0, 0, *[1] * 6], [*[1] * 5, 0, 0, 0]]).to("xla")}
    makers = {
        "causal": library.create_causal_mask,
        "sliding": library.create_sliding_window_causal_mask,
        "bidirectional": library.create_bidirectional_mask,
        "chunked": library.create_chunked_causal_mask,
        "both ways": library.create_bidirectional_sliding_window_mask,
    }
    found = {}
    for name, make in makers.items():
        for kind, given in ("packed", packed | {"attention_mask": None}), ("padded", padded):
            with step_context(load_backend(), Attention("splash", print)):
                mask = make(config=sizes, inputs_embeds=embedded, cache=None, **given)
            if mask is not None and (structure := structure_of(mask)):
                found[name, kind] = (structure.dense(8, 8, mask.device) == mask).all().item()
    return found


def test_transformers_masks_are_read_rightly_or_not_at_all():
    pytest.importorskip("transformers")
    kinds = ("causal", "sliding", "bidirectional")
    expected = {(name, kind): True for name in kinds for kind in ("packed", "padded")}
    assert on_device(read_transformers_masks) == expected


def across(query, key, value):
    return masked(lambda _: padding(key)[:, None, None], query, key, value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options", "tolerance"),
    [
        (BY_KERNEL["documents and padding"], {"queries": 600, "keys": 600}, 1e-5),
        (BY_KERNEL["documents and padding"], {"dtype": torch.bfloat16, "width": 128}, 1e-2),
        (across, {"queries": 130, "keys": 520, "width": 80}, 1e-5),
        (partial(masked, same_document), {}, 1e-5),
    ],
    ids=["several blocks", "bf16", "cross-attention", "not causal"],
)
def test_other_kernels_match_too(function, options, tolerance):
    error, notes, asserts = on_device(partial(compare, function, **options))
    assert notes == [] and not any(asserts.values())
    assert error < tolerance


def with_another_jax(folder, text):
    """`text` is what the process that writes the kernel finds when it imports jax."""
    (folder / "jax.py").write_text(text)
    sys.path.insert(0, str(folder))
    return compare(causal)


# This loads the real jax in its own place, and may then change it.
REAL_JAX = """
import os, sys
sys.path.remove(os.path.dirname(__file__))
del sys.modules["jax"]
import jax
from jax.experimental.pallas.ops.tpu import splash_attention as library

def lower_for(platform):
    make, lower = library.make_splash_mha_single_device, jax.stages.Traced.lower
    mode, platforms = {"interpret": platform == "cpu"}, {"lowering_platforms": (platform,)}
    library.make_splash_mha_single_device = lambda mask, **given: make(mask, **given | mode)
    jax.stages.Traced.lower = lambda traced, **given: lower(traced, **given | platforms)
"""
FAULTS = {
    "jax cannot be imported": "raise ImportError",
    "jax ended with status 3": "import os; os._exit(3)",
    "does not compile": REAL_JAX + "lower_for('tpu')",
    "differs from plain attention": (
        REAL_JAX + "library.CausalMask = lambda shape, mask=library.CausalMask: mask(shape, 1)"
    ),
}
SLOW_FAULTS = ("differs from plain attention",)
# XLA:CPU corrupts its heap if it refuses a program while other threads still compile its fusions.
SAFE_TO_REFUSE = {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"}


@pytest.mark.parametrize(
    "reason", [pytest.param(r, marks=[pytest.mark.slow] * (r in SLOW_FAULTS)) for r in FAULTS]
)
def test_a_kernel_that_cannot_be_had_or_trusted_gives_way_with_a_note(tmp_path, reason):
    case = with_another_jax, tmp_path, FAULTS[reason]
    error, (note,), _ = on_device(*case, environment=SAFE_TO_REFUSE)
    assert reason in note
    assert error < 1e-5


@pytest.mark.slow
def test_the_trial_and_not_jaxs_version_decides(tmp_path):
    error, notes, _ = on_device(
        with_another_jax, tmp_path, REAL_JAX + "jax.__version_info__ = (9, 0)"
    )
    assert notes == [] and error < 1e-5


# The kernel passes its trial, but what a step calls holds an operation that no compiler knows.
REFUSED_IN_A_STEP = """
def jit(function, real=jax.jit, **options):
    def spoiled(*inputs):
        output, *kept = function(*inputs)
        return jax.ffi.ffi_call("absent", jax.typeof(output))(output), *kept

    is_ours = getattr(function, "__qualname__", "") == "_lower.<locals>.forward"
    return real(spoiled if is_ours else function, **options)

jax.jit = jit
"""


class Attending(nn.Linear):
    def __init__(self, in_training):
        super().__init__(3, 8)
        self.in_training = in_training

    def forward(self, x):
        x = super().forward(x)[:, None]
        return (causal(x, x, x) if self.in_training or not self.training else x).mean((1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("in_training", [True, False], ids=["training", "evaluation"])
def test_a_run_goes_on_when_the_kernel_is_refused_in_a_step(in_training, tmp_path, monkeypatch):
    (folder := tmp_path / "site").mkdir()
    (folder / "jax.py").write_text(REAL_JAX + REFUSED_IN_A_STEP)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("XLA_FLAGS", SAFE_TO_REFUSE["XLA_FLAGS"])
    torch.manual_seed(0)
    model, data = Attending(in_training), (torch.randn(16, 5, 3), torch.arange(16) % 8)
    keys = {"optimizer": {"name": "sgd", "lr": 0.5}, "max_steps": 2, "batch_size": 4, "cores": 2}
    result = Trainer(model=model, data=(data, data), attention="splash", capture=True, **keys).fit()

    expected, _ = reference.train(model, data, 2, 8, partial(torch.optim.SGD, lr=0.5))
    reference.assert_same_weights(result.model, expected)
    loss = reference.cross_entropy(expected.eval(), data).item()
    assert result.metrics["val_loss"] == pytest.approx(loss, abs=1e-5)
    (note,) = summary(result.run_dir)["notes"]
    assert "the step does not compile with it" in note


POD_SCRIPT = """
import sys, torch, torch.nn.functional as F, reference
from xlatrain import Trainer

class Attending(torch.nn.Linear):
    def forward(self, x):
        x = super().forward(x)[:, None]
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).mean((1, 2))

torch.manual_seed(0)
model, data = Attending(3, 8), (torch.randn(16, 5, 3), torch.arange(16) % 8)
result = Trainer(
    model=model, data=data, optimizer={"name": "sgd", "lr": 0.5}, max_steps=2, batch_size=4,
    cores=2, attention="splash", output_dir="run", capture=True,
).fit()
expected, _ = reference.train(model, data, 2, 8, lambda weights: torch.optim.SGD(weights, 0.5))
reference.assert_same_weights(result.model, expected)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raise ImportError", "jax cannot be imported"),
        (REAL_JAX + "lower_for('cpu')" + REFUSED_IN_A_STEP, "the step does not compile"),
    ],
    ids=["absent", "refused"],
)
def test_a_kernel_that_one_host_lacks_is_given_up_by_all(fake_tpu, tmp_path, fault, reason):
    environments = fake_tpu.pod(hosts=2, chips=1)
    with ExitStack() as stack:
        runs = []
        for host, text in enumerate([REAL_JAX + "lower_for('cpu')", fault]):
            (folder := tmp_path / str(host)).mkdir()
            (folder / "jax.py").write_text(text)
            environment = environments[host] | SAFE_TO_REFUSE
            environment["PYTHONPATH"] += f"{os.pathsep}{folder}"
            command = [sys.executable, "-c", POD_SCRIPT]
            runs.append(stack.enter_context(running(command=command, environment=environment)))
        with_kernel, without = (run.ends(0) for run in runs)
    assert reason in without
    assert "another core has refused it" in with_kernel
    assert "trace different steps" not in with_kernel + without
