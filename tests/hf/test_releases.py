"""A release of transformers or peft that xlatrain does not know is refused before it is used."""

import sys
import tomllib
from pathlib import Path

import pytest
import torch
import transformers
from hf_cases import LLAMA, config

from xlatrain import InputError, Trainer
from xlatrain.hf.library import RELEASES, load_tokenizer

COMMAND = 'is installed. Run: pip install "transformers>=5,<6"'


def test_the_releases_are_those_that_the_extra_installs():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {*map("".join, RELEASES.items())} <= {*project["optional-dependencies"]["hf"]}


@pytest.mark.parametrize("version", ["4.57.1", "6.0.0"])
def test_a_tokenizer_is_not_loaded_with_another_release(version, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(InputError, match=f"{version} {COMMAND}"):
        load_tokenizer("absent")


def test_a_users_own_model_of_another_release_is_not_trained():
    def old_model():
        model = transformers.AutoModelForCausalLM.from_config(config(LLAMA))
        sys.modules["transformers"].__version__ = "4.57.1"
        return model

    ids = torch.ones(8, 4, dtype=torch.long)
    data = {"input_ids": ids, "labels": ids}
    with pytest.raises(InputError, match=COMMAND):
        Trainer(model=old_model, data=data, max_steps=1, batch_size=4, backend="torch").fit()
