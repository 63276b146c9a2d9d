"""Following a note's advice gets the step replayed, and leaves what the loop computes as it was."""

import random
import re
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from devices import on_device
from reference import blobs
from torch import nn, optim

import xlatrain
from xlatrain.backends import load_backend

X, Y = blobs(8)
CASES = {}


def advised(words):
    """A case gives `call(number)`, for its step as first written or with the advice `followed`."""
    return lambda case: CASES.setdefault(case.__name__, (words, case))


class Loop(nn.Linear):
    def __init__(self, device, wrap):
        torch.manual_seed(0)
        super().__init__(6, 3)
        self.register_buffer("count", torch.zeros(()))
        self.to(device)
        self.optimizer = optim.SGD(self.parameters(), 0.1, momentum=0.5)
        self.x, self.y, self.wrap = X.to(device), Y.to(device), wrap

    def backward(self, factor=1.0):
        (loss := F.cross_entropy(self(self.x), self.y) * factor).backward()
        return loss.detach()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def learn(self, factor=1.0):
        loss = self.backward(factor)
        self.update()
        return loss


@advised("pass the outcome instead")
def accumulating(loop, followed):
    def step(i=None, update=None):
        loop.backward()
        if update if followed else (i + 1) % 4 == 0:
            loop.update()

    step = loop.wrap(step)
    return lambda i: step(update=(i + 1) % 4 == 0) if followed else step(i)


@advised("pass compile_step's function a bool")
def accumulating_by_its_own_count(loop, followed):
    calls = {"count": 0}

    def step(update=None):
        loop.backward()
        if not followed:
            calls["count"] += 1
        if update if followed else calls["count"] % 2 == 0:
            loop.update()

    step = loop.wrap(step)
    return lambda i: step(i % 2 == 1) if followed else step()


@advised("pass it as a tensor")
def annealing(loop, followed):
    step = loop.wrap(lambda i: loop.learn(1 / (i + 1)))
    return lambda i: step(torch.tensor(i) if followed else i)


@advised("Step the scheduler, or set the rate, between the calls")
def scheduling(loop, followed):
    scheduler = optim.lr_scheduler.CosineAnnealingLR(loop.optimizer, 8)
    if not followed:
        step = loop.wrap(lambda: (loop.learn(), scheduler.step()))
        return lambda _: step()
    step = loop.wrap(lambda: loop.learn())
    return lambda _: (step(), scheduler.step())


@advised("set the rate, between the calls|do that before the call")
def warming_up(loop, followed):
    def warm_up(i):
        loop.optimizer.param_groups[0]["lr"] = 0.01 * (i + 1)

    if not followed:
        return loop.wrap(lambda i: (warm_up(i), loop.learn()))
    step = loop.wrap(lambda: loop.learn())
    return lambda i: (warm_up(i), step())


@advised("return the tensor")
def logging(loop, followed):
    step = loop.wrap(lambda: loop.learn() if followed else loop.learn().item())
    return lambda _: float(step())


@advised("choose with torch.where")
def branching(loop, followed):
    def step():
        is_large = loop.bias.sum() + loop.weight[0, 0] > 0
        loop.learn(torch.where(is_large, 0.5, 1) if followed else 0.5 if is_large else 1)

    step = loop.wrap(step)
    return lambda _: step()


@advised("use a torch.amp.GradScaler")
def skipping(loop, followed):
    scaler = torch.amp.GradScaler(loop.x.device.type)

    def step(factor):
        loop.optimizer.zero_grad()
        loss = F.cross_entropy(loop(loop.x), loop.y) * factor
        if followed:
            scaler.scale(loss).backward()
            scaler.step(loop.optimizer)
            scaler.update()
        elif not torch.isnan(loss):
            loss.backward()
            loop.optimizer.step()

    step = loop.wrap(step)
    return lambda i: step(torch.tensor(torch.nan if i == 4 else 1.0).to(loop.x.device))


@advised("collect it outside the step")
def collecting(loop, followed):
    losses = []
    step = loop.wrap((lambda: loop.learn()) if followed else lambda: losses.append(loop.learn()))
    return lambda _: losses.append(step()) if followed else step()


@advised("a tensor that you change in place")
def counting(loop, followed):
    loop.calls = 0

    def step():
        if followed:
            loop.count += 1
        else:
            loop.calls += 1
        loop.learn(torch.where(loop.count > 3, 2, 1) if followed else 1 + (loop.calls > 3))

    step = loop.wrap(step)
    return lambda _: step()


@advised("only the first call does before training")
def initializing(loop, followed):
    loop.scale = None

    def scale(x):
        loop.scale = x.std() if loop.scale is None else loop.scale
        return loop.scale

    if followed:
        scale(loop.x)
    step = loop.wrap(lambda x: loop.learn(scale(x)))
    return lambda i: step(loop.x * (i + 1))


@advised("ignore_index")
def selecting(loop, followed):
    def step():
        logits, kept = loop(loop.x), loop.y > 0
        pair = (logits, loop.y.where(kept, -100)) if followed else (logits[kept], loop.y[kept])
        F.cross_entropy(*pair).backward()
        loop.update()

    step = loop.wrap(step)
    return lambda _: step()


@advised("To count values")
def counting_labels(loop, followed):
    count = (lambda y: (y[:, None] == torch.arange(3)).sum(0)) if followed else torch.bincount
    step = loop.wrap(lambda: loop.learn(count(loop.y)[0]))
    return lambda _: step()


@advised("compute it before the step")
def lacking(loop, followed):
    def size(x):
        return torch.linalg.eigvals(x[:2, :2]).abs().sum()

    step = loop.wrap(lambda given: loop.learn(given if followed else size(given)))
    return lambda _: step(size(X) if followed else loop.x)


def drawing(loop, followed, generator=random):
    def step():
        draw = torch.rand((), device=loop.x.device) if followed else generator.random()
        loop.learn(torch.where(draw < 2, 1, 0) if followed else int(draw < 2))

    step = loop.wrap(step)
    return lambda _: step()


CASES["drawing"] = "Draw on the device", drawing
CASES["own generator"] = "Draw on the device", partial(drawing, generator=random.Random(0))


@advised("Pass its value in as a tensor")
def timing(loop, followed):
    step = loop.wrap(lambda now=None: loop.learn() * (now if followed else time.time() % 1))
    return lambda _: step(torch.tensor(time.time() % 1))


@advised("Detach it")
def differentiable(loop, followed):
    step, factor = loop.wrap(lambda f: loop.learn(f)), torch.ones((), requires_grad=True)
    return lambda _: step(factor.detach() if followed else factor)


@advised("Change a copy")
def popping(loop, followed):
    step = loop.wrap(lambda batch: loop.learn((dict(batch) if followed else batch).pop("factor")))
    return lambda _: step({"factor": 2.0})


@advised("Return tensors and numbers")
def returning(loop, followed):
    step = loop.wrap(lambda: (dict if followed else SimpleNamespace)(loss=loop.learn()))
    return lambda _: step()


def run(case, followed, device="cpu", wrap=lambda step: step):
    loop = Loop(device, wrap)
    call = case(loop, followed)
    results = [call(number) for number in range(8)]
    return [r for r in results if isinstance(r, float)], loop.weight.detach().cpu()


@pytest.mark.slow
def test_each_piece_of_advice(backend):
    cases = {name: case for name, case in CASES.items() if (name, backend) != ("lacking", "torch")}

    def outcomes():
        device, notes, found = load_backend(backend).device(), {}, {}
        wrap = partial(xlatrain.compile_step, capture=True, backend=backend)
        for name, (_, case) in cases.items():
            for followed in False, True:
                try:
                    found[name] = run(case, followed, device, wrap)
                except xlatrain.InputError as error:
                    notes[name, followed] = str(error)
        return notes, found

    notes, found = on_device(outcomes)
    expected_words = {(name, False): words for name, (words, _) in cases.items()}
    assert [
        (key, notes.get(key))
        for key in notes | expected_words
        if not re.search(expected_words.get(key, "^$"), notes.get(key, ""))
    ] == []
    expected = {name: run(case, False) for name, (_, case) in cases.items()}
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
