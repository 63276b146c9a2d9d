import os

import pytest

# Nothing that a test starts may ask a cloud's metadata server, or a model hub.
os.environ.update(TPU_SKIP_MDS_QUERY="1", AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    """Runs and data that default to the working folder stay out of the checkout."""
    monkeypatch.chdir(tmp_path)
