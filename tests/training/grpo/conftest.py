import pytest
from accelerate.utils import imports
from transformers.utils import import_utils


@pytest.fixture(autouse=True)
def _stock_transformers_on_the_cpu(monkeypatch):
    """As under USE_TORCH_XLA=0."""
    monkeypatch.setattr(import_utils, "USE_TORCH_XLA", "0")
    monkeypatch.setattr(imports, "_torch_xla_available", False)
    for _ in range(2):
        import_utils.is_torch_xla_available.cache_clear()
        imports.is_torch_xla_available.cache_clear()
        if not _:
            yield
