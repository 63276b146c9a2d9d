"""A large vocabulary's cross entropy, computed in chunks, is PyTorch's."""

import re

import pytest
import reference
import torch
import torch.nn.functional as F
from devices import on_device
from torch import nn
from torch.overrides import TorchFunctionMode

import xlatrain
from xlatrain.backends import load_backend
from xlatrain.compiled.context import step_context
from xlatrain.compiled.ops.flags import is_tracing
from xlatrain.compiled.transforms.chunked_loss import cross_entropy
from xlatrain.compiled.transforms.remat import recomputing

BATCH, LENGTH, WIDTH, CLASSES = 4, 131, 8, 8200


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view(x.shape) * 1.0)
    backward = staticmethod(lambda _, gradient: -gradient)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.float().view(-1, CLASSES), labels.view(-1), **options)


def with_accuracy(h, w, b, y):
    logits = F.linear(h, w, b)
    return flat(logits, y), logits.argmax(-1), logits.argmax(2, keepdim=True)


def shifted_and_capped(h, w, b, y):
    logits = torch.tanh((h @ w.T + b.detach()[None]) / 3.0) * 3.0
    shifted = logits[..., :-1, :].contiguous().transpose(1, 2)
    loss = F.cross_entropy(shifted, y[:, 1:], label_smoothing=0.1, reduction="sum")
    return loss / 100, shifted.argmax(1)


def by_token(h, w, b, y):
    losses = flat(F.linear(h, w, b), y, reduction="none").view(BATCH, -1)
    return F.logsigmoid(losses.mean(1).diff()).sum(), losses


def by_token_with_a_frozen_head(h, w, b, y):
    return by_token(h, w.detach(), b.detach(), y)


def summed(h, w, b, y):
    return (flat(F.linear(h, w, b), y, reduction="sum"),)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def recomputed(function, keeps_products=False):
    """`function` as a module under `remat`. Outside a step it is plain PyTorch."""

    def case(*given):
        module = Calling(function)
        with recomputing([module] * is_tracing(), keeps_products):
            return module(*given)

    return case


def capped(h, w, b, y):
    return (flat(F.linear(h.sin(), w, b).tanh(), y),)


def with_only_its_loss_recomputed(h, w, b, y):
    return (recomputed(flat)(F.linear(h, w, b), y),)


class ReadsLogits(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function is F.cross_entropy:
            args[0].detach()
        return function(*args, **kwargs or {})


def watched_in_its_first_run(*given):
    with ReadsLogits():
        return recomputed(capped)(*given)


def with_no_label(h, w, b, y):
    return (flat(F.linear(h, w, b), y * 0 + 7, ignore_index=7),)


def changed_in_place(h, w, b, y):
    logits = F.linear(h, w, b)
    view = logits.view(-1, CLASSES)
    logits[..., :100] = -5.0
    return (flat(view, y),)


def with_classes_dropped(h, w, b, y):
    return (F.cross_entropy(F.linear(h, w, b)[..., 1:].flatten(0, 1), y.flatten().clamp(max=99)),)


def with_a_gradient_of_its_own(h, w, b, y):
    return (flat(Reversed.apply(F.linear(h, w, b)), y),)


def with_a_late_hook(h, w, b, y):
    logits = F.linear(h, w, b)
    loss = flat(logits, y)
    logits.register_hook(lambda gradient: 3 * gradient)
    return (loss,)


def with_a_penalty(h, w, b, y):
    loss = flat(F.linear(h, w, b), y)
    return (loss + 100 * torch.autograd.grad(loss, h, create_graph=True)[0].square().sum(),)


CHUNKED = [with_accuracy, shifted_and_capped, by_token, by_token_with_a_frozen_head, with_no_label]
RECOMPUTED = [
    recomputed(capped),
    recomputed(by_token, keeps_products=True),
    with_only_its_loss_recomputed,
    watched_in_its_first_run,
]
WHOLE = [
    changed_in_place,
    with_classes_dropped,
    with_a_gradient_of_its_own,
    with_a_late_hook,
    with_a_penalty,
]


def tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = (BATCH, LENGTH, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    # Eighths, whose products add up exactly, so that ties for the largest logit are PyTorch's.
    h, w, b = (torch.randint(-8, 9, shape, generator=generator) / 8 for shape in shapes)
    labels = torch.randint(CLASSES, (BATCH, LENGTH), generator=generator)
    labels[0, 20:] = -100
    return h, w, b, labels


def differentiated(case, dtype=None):
    def step(*given):
        leaves = [t.clone().requires_grad_() for t in given[:3]]
        with torch.autocast(given[0].device.type, dtype, enabled=bool(dtype)):
            loss, *more = case(*leaves, given[3])
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
        return loss.detach(), [t.detach() for t in more], gradients

    return step


def _compiled(backend, cases, dtype):
    cross_entropy._MOST_CHUNK_BYTES = 2**22  # Three chunks in bf16.
    runtime = load_backend(backend)
    steps = [xlatrain.compile_step(differentiated(c, dtype), backend=backend) for c in cases]
    return runtime.download([step(*runtime.upload(tensors())) for step in steps])


@pytest.mark.parametrize(
    ("cases", "dtype", "tolerance"),
    [
        pytest.param(CHUNKED, None, 2e-5, id="chunked"),
        pytest.param(RECOMPUTED, None, 2e-5, id="remat"),
        pytest.param(WHOLE, None, 2e-5, id="left whole", marks=pytest.mark.slow),
        pytest.param([with_a_gradient_of_its_own, with_a_late_hook], None, 2e-5, id="hooks"),
        pytest.param([summed], torch.bfloat16, 0.03, id="bf16"),
    ],
)
def test_losses_predictions_and_gradients_are_pytorchs(backend, cases, dtype, tolerance):
    for case, ours in zip(cases, on_device(_compiled, backend, cases, dtype), strict=True):
        plain = differentiated(case, dtype)(*tensors())
        torch.testing.assert_close(
            ours,
            plain,
            atol=tolerance,
            rtol=tolerance,
            equal_nan=True,
            msg=lambda text, case=case: f"{case.__name__}: {text}",
        )


def _flops_and_largest_fp32(cases):
    """Of what the results need: the traced graph also holds the logits that nothing reads."""
    backend = load_backend("torch_xla")
    return [_measure(backend, case, dtype) for case, dtype in cases]


def _measure(backend, case, dtype):
    import torch_xla

    given = backend.upload(tensors())

    def step(*given):
        with step_context(backend):
            loss, more, gradients = differentiated(case, dtype)(*given)
        return [loss, *more, *(g for g in gradients if g is not None)]

    text = torch_xla._XLAC._get_xla_tensors_hlo(step(*given))
    rows = re.findall(rf"= f32\[([\d,]+),{CLASSES}\]", text)
    most = max(torch.tensor([int(n) for n in shape.split(",")]).prod().item() for shape in rows)
    return backend.trace(step, *given).count_flops(), most


def test_a_loss_inside_a_recomputed_module_is_chunked():
    cases = [(recomputed(capped), None), (recomputed(capped, keeps_products=True), None)]
    assert max(rows for _, rows in on_device(_flops_and_largest_fp32, cases)) <= BATCH * LENGTH / 2


def _retraced(backend):
    """A step's results, its loss's autograd node, and the gradient of logits that it returns."""
    runtime, nodes = load_backend(backend), []

    def noting(*given):
        nodes.append((results := summed(*given))[0].grad_fn.name())
        return results

    def forward(h, w, b, y):
        logits = F.linear(h.requires_grad_(), w, b)
        return flat(logits, y), logits

    options = {"capture": False, "backend": backend}
    results = xlatrain.compile_step(differentiated(noting), **options)(*runtime.upload(tensors()))
    loss, logits = xlatrain.compile_step(forward, **options)(*runtime.upload(tensors()))
    with torch.autograd.set_multithreading_enabled(False):
        (gradient,) = torch.autograd.grad(loss, logits)
    return runtime.download((results, nodes, gradient))


def test_a_step_that_is_not_replayed_is_chunked_and_can_be_differentiated_afterwards(backend):
    results, nodes, gradient = on_device(_retraced, backend)
    assert nodes == ["_FusedBackward"]
    torch.testing.assert_close(results, differentiated(summed)(*tensors()), atol=2e-4, rtol=2e-5)
    *head, labels = tensors()
    logits = F.linear(*head).requires_grad_()
    torch.testing.assert_close(gradient, torch.autograd.grad(flat(logits, labels), logits)[0])


def test_no_tensor_holds_all_fp32_logits_and_no_product_is_wasted():
    product = 2 * BATCH * LENGTH * WIDTH * CLASSES
    cases = [(with_accuracy, None), (by_token_with_a_frozen_head, None), (by_token, None)]
    found = on_device(_flops_and_largest_fp32, cases)
    # `by_token` computes its logits again, and repeated work counts once.
    assert [flops / product for flops, _ in found] == [3, 2, 3]
    assert max(rows for _, rows in found) <= BATCH * LENGTH / 2


@pytest.mark.parametrize("parallel", ["fsdp", pytest.param("replicas", marks=pytest.mark.slow)])
def test_a_language_model_with_a_tied_head_trains_as_in_plain_pytorch(parallel):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(CLASSES, 16), nn.Linear(16, CLASSES)
            self.head.weight = self.words.weight

        def forward(self, ids):
            return self.head(self.words(ids).tanh() / 4).transpose(1, 2)

    torch.manual_seed(0)
    model, ids = Tied(), torch.randint(CLASSES, (8, 257))
    data = ids[:, :-1], torch.where(ids[:, 1:] % 5 > 0, ids[:, :-1], -100)
    keys = {"cores": 2, "global_batch_size": 4, "max_steps": 3, "log_every": 1}
    sgd = {"name": "sgd", "lr": 5.0, "momentum": 0.0}
    trainer = xlatrain.Trainer(
        model=model, data=(data, data), optimizer=sgd, parallel=parallel, **keys
    )
    result = trainer.fit()

    expected, losses = reference.train(model, data, 3, 4, lambda p: torch.optim.SGD(p, 5.0))
    reference.assert_same_weights(result.model, expected)
    assert [record["train_loss"] for record in result.history] == pytest.approx(losses, abs=1e-4)
    right = (expected(data[0]).argmax(1) == data[1]).sum() / (data[1] >= 0).sum()
    assert result.metrics["val_accuracy"] == pytest.approx(right.item(), abs=1e-3)
