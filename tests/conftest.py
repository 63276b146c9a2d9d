import gc
import os
from importlib.util import find_spec

import pytest
import warm
from runtimes import CORES, installed_backends

# Nothing that a test starts may ask a cloud's metadata server, or a model hub.
os.environ.update(TPU_SKIP_MDS_QUERY="1", AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1")
# The models are tiny, so OpenMP's threads would only spin.
os.environ.update(OMP_NUM_THREADS="1")
os.environ.update(TORCH_DEVICE_BACKEND_AUTOLOAD="0")  # Only a core may load TorchTPU.
warm.install()

# `make test` runs these on PyTorch's own back end too. `make test-all` runs all the rest on it.
_ALWAYS_ON_TORCH = ("tests/backends/", "tests/compiled/", "tests/training/")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The objects of imported libraries are never garbage, and searching them is slow."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    """Runs and data that default to the working folder stay out of the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _away_from_the_users_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _cold_if_marked(request, monkeypatch):
    if request.node.get_closest_marker("cold"):
        monkeypatch.setenv(warm.COLD, "1")


@pytest.fixture(scope="session")
def fake_tpu(tmp_path_factory):
    from chips import FakeTPU  # It imports torch, which must see the settings above.

    return FakeTPU(tmp_path_factory.mktemp("fake_tpu"))


@pytest.fixture(scope="module", params=installed_backends())
def backend(request):
    """Runs a test on each back end that this environment has."""
    return request.param


@pytest.fixture(scope="module")
def where(backend):
    """A recipe's keys for each back end in turn, on as many cores as its tests take."""
    return {"backend": backend, "cores": CORES[backend]}


@pytest.fixture(scope="module")
def sharded(where):
    """As `where`, under fsdp."""
    if where["cores"] == 1:
        pytest.skip("One core has nothing to shard.")
    return where | {"parallel": "fsdp"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("needs_libtpu") and not find_spec("libtpu"):
            item.add_marker(pytest.mark.skip(reason="libtpu, the TPU compiler, is not installed"))
        if "backend" in item.fixturenames:
            item.add_marker("on_each_backend")
            is_on_torch = item.callspec.params["backend"] == "torch"
            if is_on_torch and not item.nodeid.startswith(_ALWAYS_ON_TORCH):
                item.add_marker("slow")
