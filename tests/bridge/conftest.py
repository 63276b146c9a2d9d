import sys
from functools import partial

import pytest
import transformers
from runtimes import CORES
from trainer_cases import without_xla

import xlatrain
from xlatrain.bridge import patching

_PATCHED = {
    transformers.TrainingArguments: ["__post_init__"],
    transformers.Trainer: ["_build_accelerator_args", "train", "evaluate", "evaluation_loop"],
    sys.modules["transformers.trainer"]: ["skip_first_batches", "get_last_checkpoint"],
    transformers.quantizers.auto.Bnb4BitHfQuantizer: ["validate_environment"],
    transformers.quantizers.auto.Bnb8BitHfQuantizer: ["validate_environment"],
}


@pytest.fixture(autouse=True)
def _stock_transformers_on_the_cpu(monkeypatch):
    """As under USE_TORCH_XLA=0. Whatever a test patches is put back."""
    for owner, names in _PATCHED.items():
        for name in names:
            monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(patching, "preload_with", lambda _: None)  # It would outlive the test.
    with without_xla(monkeypatch):
        yield


@pytest.fixture
def cores(backend):
    return min(CORES[backend], 2)


@pytest.fixture
def patch(backend, cores):
    return partial(xlatrain.patch_transformers, backend=backend, cores=cores)
