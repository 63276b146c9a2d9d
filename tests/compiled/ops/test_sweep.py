"""PyTorch's own samples: none differs or crashes, and none falls back but the known ones."""

import json
import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from sweep.fallbacks import new_fallbacks


def outcomes(*options, status=0):
    done = subprocess.run(
        [sys.executable, "-m", "sweep", "results.jsonl", *options],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stdout + done.stderr
    rows = map(json.loads, Path("results.jsonl").read_text().splitlines())
    return Counter(outcome for row in rows for outcome, _ in row["outcomes"].values())


@pytest.mark.cold
def test_a_slice_of_the_samples():
    counts = outcomes("--slice", "60")
    assert counts["matches"] > 0.7 * counts.total() > 1000


@pytest.mark.skipif(not find_spec("torch_tpu"), reason="see `make test-colab`")
@pytest.mark.on_each_backend
@pytest.mark.cold
def test_samples_that_torch_tpu_alone_gets_wrong(monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    names = (
        "grid_sampler_2d|cdist|scatter_reduce.mean|__rpow__|sgn|ldexp|hypot|index_copy|nn.RMSNorm|"
        "polygamma.polygamma_n_1|nn.LSTMCell|index_reduce.amax|cholesky_solve|"
        "nn.functional.(pdist|max_pool2d|embedding_bag|huber_loss|pad.replicate_negative)"
    )
    counts = outcomes("--runtime", "torch_tpu", "--most", "4", "--only", names)
    assert counts["matches"] > 0.6 * counts.total() > 200


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.timeout(3600)
def test_all_the_samples():
    counts = outcomes()
    print(dict(counts))  # For docs/backends.md; `pytest -rP` shows it.
    assert counts["matches"] > 0.7 * counts.total() > 20000
    assert counts["refused"] < 0.01 * counts.total()


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.timeout(900)
def test_infinities_and_nan_in_a_process_that_set_no_flags():
    assert outcomes("--own-loop", "--cases", "not finite")["matches"] > 200


def test_a_fall_back_is_a_fault_unless_its_operation_type_and_order_are_listed():
    known = {("svd", "float32"): 1}
    cases = "float32/0: value", "float32/0: gradient", "float32/0: second order", "int64/0: value"
    found = dict.fromkeys(cases, ("falls back", "")) | {"bool/0: value": ("matches", "")}
    assert [case for case, *_ in new_fallbacks("svd", found, known)] == [cases[0], cases[3]]
    assert [case for case, *_ in new_fallbacks("qr", found, known)] == list(cases)


@pytest.mark.slow
@pytest.mark.cold
def test_the_sweep_finds_wrong_values_and_crashes_without_the_corrections():
    counts = outcomes("--bare", "--only", "nn.functional.elu|roll", status=1)
    assert counts["differs"] and counts["crashes"]
