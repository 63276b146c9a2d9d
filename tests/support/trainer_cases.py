"""Parts of ordinary transformers scripts, and a comparison of two trainers that have trained."""

from contextlib import contextmanager

import datasets
import hf_cases
import pytest
import torch
import transformers
from accelerate.utils import imports
from transformers.utils import import_utils

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# Adam's first steps would blow the rounding of a gradient near 0 up to the size of the rate.
ARGUMENTS = {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "logging_steps": 1, "disable_tqdm": True}
_TIMES = ("runtime", "per_second", "preparation_time", "total_flos")


@contextmanager
def without_xla(monkeypatch):
    """As under USE_TORCH_XLA=0."""

    def forget():
        import_utils.is_torch_xla_available.cache_clear()
        imports.is_torch_xla_available.cache_clear()

    monkeypatch.setattr(import_utils, "USE_TORCH_XLA", "0")
    monkeypatch.setattr(imports, "_torch_xla_available", False)
    forget()
    yield
    forget()


def tokenizer():
    made = hf_cases.tokenizer()
    made.model_input_names = ["input_ids", "attention_mask"]
    return made


def labelled(count, seed):
    texts = hf_cases.sentences(count, longest=12, seed=seed)
    labels = [len(text) % 3 for text in texts]
    return datasets.Dataset.from_dict({**tokenizer()(texts), "label": labels, "text": texts})


def classifier(seed=0, **more):
    torch.manual_seed(seed)
    sizes = NO_DROPOUT | {"num_labels": 3, "initializer_range": 0.3} | more
    config = hf_cases.config(hf_cases.BERT, **sizes)
    return transformers.AutoModelForSequenceClassification.from_config(config)


def accuracy(found):
    return {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()}


def classifying(folder, batch_size, cls=transformers.Trainer, examples=24, given=(), **arguments):
    """`given` are arguments for the trainer itself."""
    arguments = ARGUMENTS | {"per_device_train_batch_size": batch_size} | arguments
    parts = {
        "model": classifier(),
        "args": transformers.TrainingArguments(folder, **arguments),
        "train_dataset": labelled(examples, seed=0),
        "eval_dataset": labelled(20, seed=1),
        "processing_class": tokenizer(),
        "compute_metrics": accuracy,
    }
    return cls(**parts | dict(given))


def scores(line):
    return {name: value for name, value in line.items() if not name.endswith(_TIMES)}


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=5e-5)


def assert_alike(trainer, expected, but=()):
    """Their weights and every line of their logs, but for times and the names in `but`."""
    logs = trainer.state.log_history, expected.state.log_history
    for lines in zip(*logs, strict=True):
        ours, theirs = ({k: v for k, v in scores(line).items() if k not in but} for line in lines)
        assert ours == pytest.approx(theirs, rel=5e-4, abs=2e-5)
    assert_same_weights(trainer.model, expected.model)
