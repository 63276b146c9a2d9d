"""Captures many small steps on the back end that is named, and prints each verdict as JSON."""

import contextlib
import functools
import io
import itertools
import json
import random
import sys
import time

import numpy as np
import torch

from xlatrain.backends import load_backend
from xlatrain.compiled.capture.checks import Unsafe, capture
from xlatrain.compiled.capture.python_state import PythonState
from xlatrain.compiled.context import step_context

BACKEND = load_backend(sys.argv[1])
upload = BACKEND.upload
CALLS, SEEN, COUNT = 0, [], torch.zeros(())
GENERATOR, TICKS = random.Random(0), itertools.count(5)


def branch(x):
    if x.sum() > 0:
        return x + 1
    return x


def global_counter(x):
    global CALLS
    CALLS += 1
    return x * (2 if CALLS > 1000 else 3)


def closure_counter():
    calls = 0

    def step(x):
        nonlocal calls
        calls += 1
        return x + 1

    return step


def growing_list(x):
    SEEN.append(1)
    return x + 1


def cpu_tensor_counter(x):
    COUNT.add_(1)
    return x + 1


class Counter:
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return x + 1


class Shared:
    calls = 0

    def __call__(self, x):
        Shared.calls += 1
        return x + 1


class Running:
    mean = 0

    def __call__(self, x):
        self.mean = 0.9 * self.mean + x
        return x + 1


class Initialising:
    ready = False

    def __call__(self, x):
        if not self.ready:
            self.ready = True
            return x * 0
        return x + 1


class Caching:
    def __call__(self, x):
        if not hasattr(self, "ramp"):
            self.ramp = torch.arange(len(x), device=x.device)
        return x + self.ramp


class Anchoring:
    first = None

    def __call__(self, x):
        if self.first is None:
            self.first = x.mean()
        return x - self.first


def reseeding(x):
    first = torch.rand_like(x)
    BACKEND.set_seed(BACKEND.get_seed())
    return first + torch.rand_like(x)


def printing(x):
    with contextlib.redirect_stdout(io.StringIO()):
        print(x)
    return x + 1


def caught_read(x):
    try:
        return x * x.tolist()[0]
    except Exception:
        return x


@functools.cache
def on_device(value, device):
    """No walk over the step's Python state looks into this cache."""
    return torch.full((3,), value, device=device) + 1


class Stashing:
    def __call__(self, x):
        self.extra = x.square()
        return x + self.extra


def special_functions(x):
    with step_context(None):
        return x.lgamma(), x.digamma(), torch.randperm(5, device=x.device)


CASES = {
    "item": lambda x: x * x.sum().item(),
    "branch": branch,
    "to_cpu": lambda x: x.cpu().to(x.device) + 1,
    "boolean_index": lambda x: x[x > 0],
    "python_random": lambda x: x * (random.random() > -1),
    "numpy_random": lambda x: x * (np.random.rand() > -1),
    "cpu_random": lambda x: x * torch.rand(()),
    "private_generator": lambda x: x * (GENERATOR.random() > -1),
    "global_counter": global_counter,
    "closure_counter": closure_counter(),
    "iterator_counter": lambda x: x * (next(TICKS) > -1),
    "attribute_counter": Counter(),
    "class_counter": Shared(),
    "growing_list": growing_list,
    "cpu_tensor_counter": cpu_tensor_counter,
    "running_tensor": Running(),
    "first_call_differs": Initialising(),
    "first_value_kept": Anchoring(),
    "printing": printing,
    "caught_read": caught_read,
    "hidden_total": lambda x: on_device(0.0, x.device).add_(x) * 2,
    "lru_cache": lambda x: x * on_device(1.0, x.device),
    "reseeding": reseeding,
    "clock": lambda x: x * (time.perf_counter() % 1),
    "device_random": lambda x: x * torch.rand_like(x),
    "cached_constant": Caching(),
    "stashed_tensor": Stashing(),
    "in_place": lambda x: x.add_(1),
    "special_functions": special_functions,
}


def state():
    objects = [vars(CASES[name]) for name in ("attribute_counter", "running_tensor")]
    return repr([CALLS, SEEN, COUNT, GENERATOR.getstate(), TICKS, Shared.calls, objects])


def special_error():
    x = torch.tensor([-2.5, -0.3, 0.01, 0.5, 1.0, 3.0, 40.0, 1e4])
    ours = [value.cpu().double() for value in special_functions(upload(x))[:2]]
    exact = x.double().lgamma(), x.double().digamma()
    return max(
        ((a - b).abs() / (1 + b.abs())).max().item() for a, b in zip(ours, exact, strict=True)
    )


if __name__ == "__main__":
    verdicts = {"state_before": state(), "special_error": special_error()}
    for name, step in CASES.items():
        verdict = capture(BACKEND, step, (upload(torch.ones(3)),), PythonState({"step": step}, {}))
        verdicts[name] = vars(verdict) if isinstance(verdict, Unsafe) else "replayed"
    print(json.dumps(verdicts | {"state_after": state()}))
