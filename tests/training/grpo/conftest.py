import pytest
from trainer_cases import without_xla


@pytest.fixture(autouse=True)
def _stock_transformers_on_the_cpu(monkeypatch):
    with without_xla(monkeypatch):
        yield
